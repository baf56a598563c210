"""Rank 0's work before the first weight is loaded: the last refusals, then claiming the output folder."""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from quantrun.algorithms import Candidate
from quantrun.data.held_out import job_samples
from quantrun.data.locations import is_local, sources_of_job
from quantrun.data.samples import Samples
from quantrun.data.stored import store_samples, stored_samples
from quantrun.data.tokenizer import check_token_ids, load_preprocessor
from quantrun.engine.generic_checks import try_generic_path
from quantrun.engine.model import check_tensors, empty_model
from quantrun.errors import Refusal
from quantrun.job import Job
from quantrun.job_file import job_to_yaml
from quantrun.journal import Journal
from quantrun.planning.forecast import disk_warnings
from quantrun.planning.plan import Plan, make_plan
from quantrun.planning.proposal import Proposal, propose
from quantrun.planning.workload import Machine, Workload
from quantrun.run.changes import describe_changes
from quantrun.run_folder import RunFolder
from quantrun.sources.source import Source


@dataclass(frozen=True)
class Prepared:
    """What all ranks work from."""

    plan: Plan
    proposal: Proposal
    samples: Samples
    compute_dtype: str
    folder: RunFolder
    warnings: tuple[str, ...]


def prepare(job: Job, machine: Machine, ranks: int, free_bytes: int, held: ExitStack) -> Prepared:
    """`free_bytes` is the least that any rank's device has. The folder stays locked until `held` closes."""
    plan = make_plan(job)
    samples, of_model = checked_samples(plan)
    warnings = [*plan.warnings, *of_model, *disk_warnings(plan)]
    workload = Workload.of(plan, machine.gpus > 0, len(samples.sequences))
    proposal = propose(job, workload, machine, ranks, free_bytes)
    given, output = RunFolder.of_launcher(), plan.output
    held.enter_context(output.locked(given))
    warnings += _claim_output(plan, samples, workload.compute_dtype)
    is_shared = given and given.path.parent == output.runs
    folder = output.begin_run(given.path.name if given and is_shared else _new_name())
    folder.reserve_room()
    # A job that is continued then needs the hub no more.
    is_streamed = not all(is_local(str(settings.source)) for settings in sources_of_job(plan.job))
    if is_streamed and (samples.sequences or samples.held_out):
        store_samples(output.samples, plan.job, samples)
    warnings += samples.warnings
    return Prepared(plan, proposal, samples, workload.compute_dtype, folder, tuple(warnings))


def checked_samples(plan: Plan) -> tuple[Samples, list[str]]:
    """With the refusals and warnings for which transformers is needed."""
    warnings = check_model(plan.source, plan.candidates, plan.evaluated_samples > 0)
    return _samples(plan), warnings


def check_model(source: Source, candidates: Sequence[Candidate], evaluates: bool) -> list[str]:
    """Returns warnings."""
    if source.architecture.family.is_generic:
        return try_generic_path(source, candidates, evaluates)
    check_tensors(source, empty_model(source))
    return []


def _samples(plan: Plan) -> Samples:
    if not plan.needs_data and not plan.evaluated_samples:
        return Samples([])
    samples = stored_samples(plan.output.samples, plan.job, plan.needs_data) or job_samples(
        plan.job, plan.seq_len, load_preprocessor(plan.source, plan.job.model.trust_remote_code), plan.needs_data
    )
    check_token_ids(samples, plan.source)
    return samples


def _new_name() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def _claim_output(plan: Plan, samples: Samples, compute_dtype: str) -> list[str]:
    """Returns warnings."""
    output, overwrite = plan.output, plan.job.output.overwrite
    checkpoints = [target.name for target in plan.targets]
    # Another job may have finished here since the plan looked.
    output.check(overwrite)
    output.check_replaceable(checkpoints if overwrite else ())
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
            what = describe_changes(differences, plan.job, output)
            raise Refusal(f"{output.root} holds unfinished work of a job that differs in its {what}. {advice}")
        if taken := [name for name in checkpoints if output.holds(name) and name not in output.superseded]:
            raise Refusal(f"{output.place(taken[0])} exists, and this job did not make it. {advice}")
    output.claim(checkpoints, starts_again=overwrite and not continues)
    computed_in = journal.start(identity, compute_dtype, plan.source.tokenizer_digest(), keep_entries=continues)
    # Repeating the run from this file must not inherit the permission to overwrite, and must finish the job.
    output.save_job(job_to_yaml(plan.job.changed(output={"overwrite": False, "export": True})))

    warnings = []
    if len(computed_in) > 1:
        warnings.append(f"the layers of this job were calibrated by runs in {' and '.join(computed_in)}.")
    if earlier := output.superseded:
        warnings.append(
            f"{', '.join(earlier)} of an earlier job will be removed once this one's checkpoints are whole."
        )
    return warnings
