"""What a checkpoint format declares, and the serving engines and serving layouts that it is declared for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from quantrun.config.job import OutputSection
from quantrun.distributed.layout import possible_tps, tp_problem
from quantrun.models.architecture import Architecture
from quantrun.models.families import FAMILIES
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate
from quantrun.quant.schemes import NumberFormat

LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")
MARLIN_GROUPS = (32, 64, 128, "channel")


@dataclass(frozen=True)
class Takes:
    """Some of a scheme's variants. A field left at None takes any."""

    bits: tuple[int, ...] | None = None
    group_sizes: tuple[int | str, ...] | None = None
    # The widths at which weights may have zero points.
    asymmetric_bits: tuple[int, ...] | None = None

    def objection(self, weights: NumberFormat) -> str | None:
        """Completes 'the engine ...'."""
        if self.bits is not None and weights.bits not in self.bits:
            return f"takes only {_either(self.bits)} bits"
        if self.group_sizes is not None and (weights.group_size or "channel") not in self.group_sizes:
            return f"takes only the group size {_either(self.group_sizes)}"
        if self.asymmetric_bits is not None and not weights.symmetric and weights.bits not in self.asymmetric_bits:
            return f"takes no asymmetric {weights.bits}-bit weights"
        return None


def _either(values: tuple[object, ...]) -> str:
    return " or ".join(map(str, values))


@dataclass(frozen=True)
class Format:
    """What a format holds and who loads it. Planning reads this, so it needs no torch."""

    # For each scheme that it holds, the engines that load the result.
    schemes: dict[str, dict[str, Takes]]
    # For each format of KV cache scales that it holds, the engines that load them.
    kv_caches: dict[str, tuple[str, ...]]
    # The engines that load a model with several schemes. Without any, the format holds no such model.
    mixes: tuple[str, ...]
    families: tuple[str, ...] = tuple(FAMILIES)
    # Where the layout itself holds only some of a scheme's variants.
    holds: dict[str, Takes] = field(default_factory=dict)
    # Whether it also holds any model that has no family record.
    takes_generic_models: bool = False
    # Whether transformers opens such a folder even if it cannot read the weights rightly.
    opens_in_transformers: bool = False
    # Whether it has no setting for attention that also sees later tokens.
    is_always_causal: bool = False
    # Whether it stores a float32 model in float16.
    narrows_float32: bool = False
    # Whether it has a place for a vector that scales each linear's input.
    holds_input_multipliers: bool = False
    # Whether it holds Llama 4's experts when only some of them, or only other linears, are quantized.
    holds_any_experts: bool = False
    # Why else it cannot hold a candidate. The text completes 'the format ...'.
    problem: Callable[[Candidate, OutputSection, ModelConfig], str | None] = lambda *_: None
    # What the user should be told of such checkpoints.
    notes: Callable[[Sequence[Candidate], OutputSection, ModelConfig], list[str]] = lambda *_: []
    # What it cannot keep of this model. The job must then name its engine.
    loss: Callable[[ModelConfig], str | None] = lambda _: None


def any_variant(*engines: str) -> dict[str, Takes]:
    return dict.fromkeys(engines, Takes())


TRTLLM_INT4, GROUPS_OF_128 = Takes(group_sizes=(64, 128)), Takes(group_sizes=(128,))

NVIDIA_INT4 = dict.fromkeys(("int4", "w4a8"), Takes((4,), (8, 16, 32, 64, 128, 256), asymmetric_bits=()))


def blocked_lengths(
    weights: NumberFormat, linears: Iterable[str], architecture: Architecture, tp: int
) -> dict[str, int]:
    """The lengths that the group size must divide, each with words for it."""
    where = "" if tp == 1 else f" on each of {tp} serving ranks"
    lengths = {}
    for path in linears:
        rows, columns = architecture.rank_slice(path, tp, rank=0)
        lengths[f"{len(columns)} inputs of {path}{where}"] = len(columns)
        if weights.granularity == "block":
            lengths[f"{len(rows)} outputs of {path}{where}"] = len(rows)
    return lengths


def split_problem(candidate: Candidate, architecture: Architecture, tp: int) -> str | None:
    """Why the candidate cannot be served at this TP. Completes '--inference-tp N ...'."""
    if problem := tp_problem(tp, architecture):
        return problem
    for weights, group in dict.fromkeys((r.scheme.weights, g.group) for g, r in candidate.recipes.items()):
        lengths = blocked_lengths(weights, architecture.family.group(group).linears, architecture, tp)
        for place, length in lengths.items():
            if weights.group_size and length % weights.group_size:
                return f"leaves {place}, which the group size {weights.group_size} does not divide"
    return None


def serving_tps(candidate: Candidate, architecture: Architecture) -> tuple[int, ...]:
    return tuple(tp for tp in possible_tps(architecture) if not split_problem(candidate, architecture, tp))
