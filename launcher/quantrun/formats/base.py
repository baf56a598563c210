"""What a checkpoint format declares about itself, and the checks of a candidate against a serving TP size."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from quantrun.config.job import OutputSection
from quantrun.distributed.layout import possible_tps, tp_problem
from quantrun.formats.engines import Takes
from quantrun.models.architecture import Architecture, Layer, LinearGroup
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate
from quantrun.quant.schemes import NumberFormat

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
# The INT4 variants that the `modelopt` and `trtllm` layouts hold.
NVIDIA_INT4 = dict.fromkeys(("int4", "w4a8"), Takes((4,), (8, 16, 32, 64, 128, 256), asymmetric_bits=()))


@dataclass(frozen=True)
class Format:
    """What a format's layout holds, beyond the schemes in `engines.py`. Planning reads this, so it needs no torch."""

    # The model types that it holds, or None for any.
    model_types: tuple[str, ...] | None
    # The schemes of which the layout itself holds only some variants, whatever the engine.
    holds: dict[str, Takes] = field(default_factory=dict)
    # Whether transformers opens such a folder without an error even where it misreads the weights.
    opens_in_transformers: bool = False
    # Whether it has no setting for attention that also sees later tokens.
    is_always_causal: bool = False
    # Whether it stores a float32 model in float16.
    narrows_float32: bool = False
    # Whether it has a place for a vector that scales each linear's input.
    holds_input_multipliers: bool = False
    # Whether it holds Llama 4's experts when only some of them, or only other linears, are quantized.
    holds_any_experts: bool = False
    # Whether it holds negative scales, and its engines are known to take them.
    takes_negative_scales: bool = True
    # Gives any further reason why it cannot hold a candidate, in words that follow "the format".
    problem: Callable[[Candidate, OutputSection, ModelConfig], str | None] = lambda *_: None
    # Gives the notes on such checkpoints that the user is shown.
    notes: Callable[[Sequence[Candidate], OutputSection, ModelConfig], list[str]] = lambda *_: []
    # Says what it cannot keep of this model, if anything. The job must then name an --engine.
    loss: Callable[[ModelConfig], str | None] = lambda _: None


def grouped_lengths(weights: NumberFormat, groups: Iterable[tuple[Any, Layer, LinearGroup]], tp: int) -> dict[str, int]:
    """Return the lengths of one TP rank's slices that the group size must divide, keyed by words for a message."""
    where = "" if tp == 1 else f" on each of {tp} serving ranks"
    lengths = {}
    for layer, path in ((layer, path) for _, layer, group in groups for path in group.linears):
        rows, columns = layer.rank_slice(path, tp, tp_rank=0)
        lengths[f"{len(columns)} inputs of {path}{where}"] = len(columns)
        if weights.granularity == "block":
            lengths[f"{len(rows)} outputs of {path}{where}"] = len(rows)
    return lengths


def split_problem(candidate: Candidate, architecture: Architecture, tp: int) -> str | None:
    """Say why the candidate cannot be served at this TP size, in words that follow "--inference-tp N"."""
    return _split_problems(candidate, architecture, [tp]).get(tp)


def _split_problems(candidate: Candidate, architecture: Architecture, tps: list[int]) -> dict[int, str]:
    """Return `split_problem` for each of these TP sizes that has one."""
    problems = {tp: problem for tp in tps if (problem := tp_problem(tp, architecture))}
    for recipe, group_ids in candidate.groups_by_recipe.items():
        parts = filter(None, (recipe.scheme.weights, recipe.scheme.activations))
        for grouped, size in {part: part.group_size for part in parts if part.group_size}.items():
            groups = architecture.distinct_groups(group_ids)
            for tp in (tp for tp in tps if tp not in problems):
                lengths = grouped_lengths(grouped, groups, tp)
                if place := next((place for place, length in lengths.items() if length % size), ""):
                    problems[tp] = f"leaves {place}, which the group size {size} does not divide"
    return problems


def serving_tps(candidate: Candidate, architecture: Architecture) -> tuple[int, ...]:
    """Return the TP sizes at which the candidate can be served."""
    problems = _split_problems(candidate, architecture, tps := possible_tps(architecture))
    return tuple(tp for tp in tps if tp not in problems)
