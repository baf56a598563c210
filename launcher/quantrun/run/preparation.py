"""Rank 0's work before the first weight is loaded: the last refusals, then claiming the output folder."""

from contextlib import ExitStack
from dataclasses import asdict, dataclass
from typing import Any

from quantrun.atomic import write_text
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
    samples = _samples(plan)
    compute_dtype: str = job.engine.compute_dtype
    if compute_dtype == "auto":
        # 16-bit matrix products are many times slower on CPUs without native support.
        compute_dtype = plan.source.dtype if device_type == "cuda" else "float32"
    window = _window(plan, layout, compute_dtype, free_bytes)
    windows = plan_windows(plan.source.architecture.layers, window, job.parallel)
    _claim_output(plan, samples, held)
    warnings = [plan.source.warning] if plan.source.warning else []
    if len(samples.sequences) < job.data.samples:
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
    if job.engine.window:
        return job.engine.window
    if has_stage_counts(job.parallel):
        return architecture.layers
    batch_tokens = min(job.data.batch_size, job.data.samples) * plan.seq_len
    need = memory_need(architecture, layout.tp, batch_tokens, DTYPES[compute_dtype][2], plan.recipe.needs_gram)
    return choose_window(need, free_bytes, architecture.layers, layout)


def _claim_output(plan: Plan, samples: Samples, held: ExitStack) -> None:
    output, overwrite = plan.output, plan.job.output.overwrite
    held.enter_context(output.locked())
    # Another job may have finished here since the plan looked.
    output.check(overwrite)
    identity: dict[str, Any] = {
        "model": plan.source.fingerprint(),
        "dtype": plan.source.dtype,
        "samples": samples.digest,
        "recipes": {plan.job.quantization.algorithm: asdict(plan.recipe)},
    }
    journal = Journal(output.journal)
    if overwrite:
        output.set_results_aside()
    else:
        journal.check_continues(identity)
    journal.start(identity, keep_entries=not overwrite)
    output.logs.mkdir(exist_ok=True)
    # Repeating the run from this file must not inherit the permission to overwrite.
    write_text(output.job_file, job_to_yaml(plan.job.changed(output={"overwrite": False})))
