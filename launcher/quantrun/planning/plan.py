"""Checking a job against its model, data and output folder, and filling in what it leaves open."""

from dataclasses import dataclass
from pathlib import Path

from quantrun.algorithms import Candidate
from quantrun.data.records import data_path, read_texts
from quantrun.errors import Refusal
from quantrun.job import Job, OutputSection
from quantrun.output import OutputFolder
from quantrun.planning.candidates import resolve_quantization
from quantrun.planning.layout import check_split, check_tp, has_stage_counts
from quantrun.planning.targets import Target, check_options_have_effect, plan_targets
from quantrun.sources.architecture import Architecture
from quantrun.sources.source import Source, find_model, open_source

DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class Plan:
    # With absolute paths, the hub commit and every default that can change the result.
    job: Job
    source: Source
    candidates: tuple[Candidate, ...]
    targets: tuple[Target, ...]
    seq_len: int
    # Choices made for the user, who should hear of them.
    notes: tuple[str, ...]
    warnings: tuple[str, ...]

    @property
    def output(self) -> OutputFolder:
        return OutputFolder.of(self.job)

    @property
    def needs_data(self) -> bool:
        return any(candidate.needs_data for candidate in self.candidates)


def make_plan(job: Job) -> Plan:
    try:
        return _plan(job)
    except OSError as error:
        raise Refusal(f"cannot use {error.filename!s:.300}: {error.strerror}.") from None


def _plan(job: Job) -> Plan:
    """Refuses in order of cost: a hub model's weights are fetched last."""
    model = find_model(job.model)
    check_split(job.parallel, None if job.quantization.propagate else job.engine.window, model.architecture)
    if job.quantization.propagate and (job.engine.window not in (None, 1) or has_stage_counts(job.parallel)):
        raise Refusal("quantization.propagate takes one layer at a time. Leave out engine.window and the stage counts.")
    check_tp(job.output.inference_tp, model.architecture, "--inference-tp")
    quantization = resolve_quantization(job.quantization, model.architecture, job.output.inference_tp)
    candidates = quantization.candidates
    targets = plan_targets(job.output, candidates, model, in_subfolders=len(candidates) > 1)
    check_options_have_effect(job.output, targets.checkpoints, OutputSection.model_fields)
    seq_len = _seq_len(job.data.seq_len, model.architecture)
    notes, inputs = [*quantization.notes, *targets.notes], [model.folder]
    if any(candidate.needs_data for candidate in candidates):
        inputs.append(data_path(job.data))
        next(read_texts(job.data, seq_len))
    elif job.data.source:
        notes.append(f"Nothing in this job is calibrated, so {job.data.source} is not read.")
    if job.quantization.propagate and job.parallel.pp > 1:
        notes.append("With propagate, one layer runs at a time, so the pipeline's ranks serve as replicas.")
    output = OutputFolder.of(job)
    output.check(job.output.overwrite)
    output.check_spares(inputs, [target.name for target in targets.checkpoints])
    spill_dir = _absolute(job.engine.spill_dir)
    if spill_dir and not Path(spill_dir).is_dir():
        raise Refusal(f"engine.spill_dir is {spill_dir}, which is not a folder.")
    source = open_source(job.model, model)

    resolved = job.changed(
        model={
            "source": job.model.source if source.commit else _absolute(job.model.source),
            "revision": source.commit,
            "cache_dir": _absolute(job.model.cache_dir),
            "dtype": source.dtype,
        },
        quantization=quantization.settled,
        data={"source": _absolute(job.data.source), "seq_len": seq_len},
        engine={"spill_dir": spill_dir},
        output={"dir": str(output.root)},
    )
    warnings = (*quantization.warnings, *targets.warnings, *filter(None, [source.warning]))
    return Plan(resolved, source, candidates, targets.checkpoints, seq_len, tuple(notes), warnings)


def _absolute(path: str | None) -> str | None:
    return str(Path(path).expanduser().absolute()) if path else None


def _seq_len(requested: int | None, architecture: Architecture) -> int:
    limit = architecture.max_positions
    if requested and limit and requested > limit:
        raise Refusal(f"--seq-len {requested} exceeds the model's {limit} positions. Use {limit} or less.")
    return requested or min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
