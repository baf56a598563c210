"""Checking a job against its model, data and output folder, and filling in what it leaves open."""

from dataclasses import asdict, dataclass
from pathlib import Path

from quantrun.algorithms import Recipe
from quantrun.data.records import data_path, read_texts
from quantrun.errors import Refusal
from quantrun.job import Job
from quantrun.output import OutputFolder
from quantrun.planning.layout import check_split
from quantrun.planning.recipe import resolve_recipe
from quantrun.sources.architecture import Architecture
from quantrun.sources.source import Source, find_model, open_source

DEFAULT_SEQ_LEN = 512


@dataclass(frozen=True)
class Plan:
    # With absolute paths, the hub commit and every default that can change the result.
    job: Job
    source: Source
    recipe: Recipe
    seq_len: int
    # Choices made for the user, who should hear of them.
    notes: tuple[str, ...]

    @property
    def output(self) -> OutputFolder:
        return OutputFolder.of(self.job)


def make_plan(job: Job) -> Plan:
    """Refuses in order of cost: a hub model's weights are fetched last."""
    model = find_model(job.model)
    check_split(job.parallel, job.engine.window, model.architecture)
    recipe = resolve_recipe(job.quantization, model.architecture)
    seq_len = _seq_len(job.data.seq_len, model.architecture)
    data = data_path(job.data)
    next(read_texts(job.data, seq_len))
    output = OutputFolder.of(job)
    output.check(job.output.overwrite, inputs=[model.folder, data])
    spill_dir = _absolute(job.engine.spill_dir)
    if spill_dir and not Path(spill_dir).is_dir():
        raise Refusal(f"engine.spill_dir is {spill_dir}, which is not a folder.")
    source = open_source(job.model, model)

    group_size = recipe.scheme.weights.group_size
    notes = []
    if group_size and job.quantization.group_size is None:
        notes.append(f"Using group size {group_size}, the largest of 128, 64 and 32 that fits every layer.")
    resolved = job.changed(
        model={
            "source": job.model.source if source.commit else _absolute(job.model.source),
            "revision": source.commit,
            "cache_dir": _absolute(job.model.cache_dir),
            "dtype": source.dtype,
        },
        quantization={"group_size": group_size, **(asdict(recipe.gptq) if recipe.method == "gptq" else {})},
        data={"source": str(data), "seq_len": seq_len},
        engine={"spill_dir": spill_dir},
        output={"dir": str(output.root)},
    )
    return Plan(resolved, source, recipe, seq_len, tuple(notes))


def _absolute(path: str | None) -> str | None:
    return str(Path(path).expanduser().absolute()) if path else None


def _seq_len(requested: int | None, architecture: Architecture) -> int:
    limit = architecture.max_positions
    if requested and limit and requested > limit:
        raise Refusal(f"--seq-len {requested} exceeds the model's {limit} positions. Use {limit} or less.")
    return requested or min(DEFAULT_SEQ_LEN, limit or DEFAULT_SEQ_LEN)
