"""Rank 0's work before the first weight is loaded: the last refusals, then claiming the output folder."""

from contextlib import ExitStack
from dataclasses import dataclass

from quantrun.data.samples import Samples, choose_samples
from quantrun.data.tokenizer import load_tokenizer
from quantrun.engine.model import check_tensors, empty_model
from quantrun.errors import Refusal
from quantrun.job import Job
from quantrun.job_file import job_to_yaml
from quantrun.journal import Journal
from quantrun.planning.layout import Layout, Window, has_stage_counts, layout_for_ranks, plan_windows
from quantrun.planning.memory import choose_window, memory_need
from quantrun.planning.plan import Plan, make_plan
from quantrun.sources.headers import DTYPES


@dataclass(frozen=True)
class Prepared:
    """What all ranks work from."""

    plan: Plan
    layout: Layout
    windows: list[Window]
    samples: Samples
    compute_dtype: str
    warnings: tuple[str, ...]


def prepare(job: Job, ranks: int, device_type: str, free_bytes: int, held: ExitStack) -> Prepared:
    """`free_bytes` is the least that any rank's device has. The folder stays locked until `held` closes."""
    layout = layout_for_ranks(job.parallel, ranks)
    plan = make_plan(job)
    check_tensors(plan.source, empty_model(plan.source))
    samples = _samples(plan) if plan.needs_data else Samples([])
    if job.quantization.propagate:
        layout = Layout(layout.tp, 1, layout.pp * layout.dp)
    compute_dtype: str = job.engine.compute_dtype
    if compute_dtype == "auto":
        # 16-bit matrix products are many times slower on CPUs without native support.
        compute_dtype = plan.source.dtype if device_type == "cuda" else "float32"
    window = _window(plan, layout, compute_dtype, free_bytes)
    windows = plan_windows(plan.source.architecture.layers, window, job.parallel.model_copy(update={"pp": layout.pp}))
    warnings = [*plan.warnings, *_claim_output(plan, samples, compute_dtype, held)]
    if plan.needs_data and len(samples.sequences) < job.data.samples:
        warnings.append(
            f"{job.data.source} gives only {len(samples.sequences)} of the {job.data.samples} samples asked for."
        )
    return Prepared(plan, layout, windows, samples, compute_dtype, tuple(warnings))


def _samples(plan: Plan) -> Samples:
    tokenizer = load_tokenizer(plan.source, plan.job.model.trust_remote_code)
    samples = choose_samples(plan.job.data, plan.seq_len, tokenizer)
    largest, vocabulary = max(map(max, samples.sequences)), plan.source.architecture.vocabulary
    if largest >= vocabulary:
        raise Refusal(
            f"the tokenizer in {plan.source.folder} gives the token id {largest}, but the model has only "
            f"{vocabulary} embeddings. Use the tokenizer that belongs to the model."
        )
    return samples


def _window(plan: Plan, layout: Layout, compute_dtype: str, free_bytes: int) -> int:
    job, architecture = plan.job, plan.source.architecture
    if job.engine.window or not plan.needs_data:
        return job.engine.window or architecture.layers
    batch_tokens = min(job.data.batch_size, job.data.samples) * plan.seq_len
    with_gram = any(candidate.needs_gram for candidate in plan.candidates)
    need = memory_need(architecture, layout.tp, batch_tokens, DTYPES[compute_dtype][2], with_gram)
    fitting = choose_window(need, free_bytes, architecture.layers, layout)
    if job.quantization.propagate:
        return 1
    if not has_stage_counts(job.parallel):
        return fitting
    (whole,) = plan_windows(architecture.layers, architecture.layers, job.parallel)
    if need.fixed + need.per_layer * max(map(len, whole.stages)) > free_bytes:
        raise Refusal(
            "with stage counts all layers are loaded at once, and they do not fit in memory. "
            f"Leave the counts out, or give them for a window that fits, such as engine.window={fitting}."
        )
    return architecture.layers


def _claim_output(plan: Plan, samples: Samples, compute_dtype: str, held: ExitStack) -> list[str]:
    """Returns warnings."""
    output, overwrite = plan.output, plan.job.output.overwrite
    checkpoints = [target.name for target in plan.targets]
    held.enter_context(output.locked())
    # Another job may have finished here since the plan looked.
    output.check(overwrite)
    identity = {
        "model": plan.source.fingerprint(),
        "dtype": plan.source.dtype,
        "samples": samples.digest,
        "recipes": {candidate.name: candidate.describe() for candidate in plan.candidates},
        "propagate": plan.job.quantization.propagate,
    }
    journal = Journal(output.journal)
    differences = journal.differences(identity)
    # Also with --overwrite: a stopped job is run again with the flags that it had.
    continues = differences == [] and not output.report.exists()
    if not overwrite and not continues:
        advice = "Choose another output folder, or pass --overwrite to start again."
        if differences:
            what = " and ".join(differences)
            raise Refusal(f"{output.root} holds unfinished work of a job that differs in its {what}. {advice}")
        if taken := [name for name in checkpoints if (output.root / name).exists()]:
            raise Refusal(f"{output.root / taken[0]} exists, and this job did not make it. {advice}")
    output.claim(checkpoints, set_aside=overwrite and not continues)
    computed_in = journal.start(identity, compute_dtype, keep_entries=continues)
    # Repeating the run from this file must not inherit the permission to overwrite.
    output.save_job(job_to_yaml(plan.job.changed(output={"overwrite": False})))

    warnings = []
    if len(computed_in) > 1:
        warnings.append(f"the layers of this job were calibrated by runs in {' and '.join(computed_in)}.")
    if output.replaced.exists():
        warnings.append(f"earlier results wait in {output.replaced}, and are deleted when this job finishes.")
    return warnings
