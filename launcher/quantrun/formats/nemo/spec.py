"""What the `nemo` format can hold, which is set by NeMo's quantizers.

NeMo keeps decoded weights, and rounds them again in every forward pass. That changes nothing as long as it has the same
scales. But modelopt 0.37 stores the row scales of `linear_fc1` in the order of the TP ranks that saved them, and at
another TP gives them to the wrong rows without an error. So unless the job names one TP, that linear is left to take
its scales from its own weights, which is right if the largest weight under each scale is the largest positive code.
"""

from collections.abc import Sequence
from dataclasses import replace

from quantrun.config.job import OutputSection
from quantrun.formats.base import LLAMA_LIKE, Format, split_problem
from quantrun.formats.engines import Takes
from quantrun.formats.nemo.names import is_gated
from quantrun.formats.nemo.settings import as_nemo_keeps, nemo_objection
from quantrun.models.architecture import Architecture
from quantrun.models.hints import LLAMA4
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate, GroupId, Recipe

_LOST_ROPE = "NeMo keeps only the factor of Llama 4's RoPE scaling, also when it imports the source itself"


def has_scales_in_rank_order(group: GroupId, recipe: Recipe) -> bool:
    """Whether modelopt orders this group's weight scales by TP rank, as it does the row scales of `linear_fc1`."""
    return is_gated(group.group) and not recipe.scheme.weights.has_tensor_scale


def _weights_imply_scales(recipe: Recipe) -> bool:
    """Whether NeMo gets the same scales back when it derives them from the decoded weights."""
    return not recipe.uses_gptq and (recipe.narrow or not recipe.scale_search)


def fitted_to_nemo(candidates: tuple[Candidate, ...], options: OutputSection) -> tuple[Candidate, ...]:
    """Return the candidates, with the lowest code ruled out where NeMo must derive searched scales from the weights.

    A scale search clips, which would put some weights on that code. It has no positive counterpart, so NeMo would
    derive another scale.
    """

    def fitted(group: GroupId, recipe: Recipe) -> Recipe:
        clips = recipe.scale_search and not recipe.uses_gptq
        return replace(recipe, narrow=True) if clips and has_scales_in_rank_order(group, recipe) else recipe

    if "nemo" not in options.formats or options.nemo_tp:
        return candidates
    return tuple(replace(c, recipes={group: fitted(group, r) for group, r in c.recipes.items()}) for c in candidates)


def quantizer_objection(candidate: Candidate, architecture: Architecture) -> str | None:
    """Return why modelopt's quantizers would not get the codes back, in words that follow "the format", or None."""
    for group, recipe in candidate.recipes.items():
        weights, head = recipe.scheme.weights, architecture.attention(0).head_dim
        if weights.scale_format in ("e4m3", "e8m0") and (recipe.uses_gptq or recipe.scale_search):
            family = "NVFP4" if weights.scale_format == "e4m3" else "MX"
            return f"derives {family}'s block scales from the weights, so it takes them only plainly rounded"
        is_weighed = architecture.group(group).kind == "expert_down" and architecture.model_type not in LLAMA4
        if is_weighed and recipe.scheme.name == "int8":
            return "multiplies an expert's activations by the router's weight before it rounds them, which wastes int8"
        if weights.granularity == "block" and group.group == "qkv" and head % (weights.group_size or 1):
            return f"interleaves attention heads of {head} rows, which the group size must divide"
    return None


def _problem(candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    if objection := nemo_objection(model.config, model.architecture):
        return objection
    if options.nemo_tp and (problem := split_problem(candidate, model.architecture, options.nemo_tp)):
        return f"cannot be restored at output.nemo_tp={options.nemo_tp}, which {problem}"
    if objection := quantizer_objection(candidate, model.architecture):
        return objection
    for group, recipe in candidate.recipes.items():
        if has_scales_in_rank_order(group, recipe) and not options.nemo_tp and not _weights_imply_scales(recipe):
            return (
                "can keep these scales only for one TP, since NeMo would misplace them at another. "
                "Name the TP at which it will be restored, as in --set output.nemo_tp=1"
            )
    return None


def _notes(candidates: Sequence[Candidate], options: OutputSection, model: ModelConfig) -> list[str]:
    notes = []
    if any(recipe.narrow for candidate in candidates for recipe in candidate.distinct_recipes):
        notes.append(
            "gate_proj and up_proj leave out the lowest code, so that NeMo restores them at any TP. "
            "output.nemo_tp names one TP instead."
        )
    if any(scheme.name == "block_fp8" for candidate in candidates for scheme in candidate.schemes):
        notes.append("NeMo does not round the inputs of block_fp8, so its result is a little closer than is measured.")
    if options.nemo_tp:
        notes.append(f"Restore the nemo checkpoint at TP {options.nemo_tp}. At another, NeMo 2.7 can misplace scales.")
    if loss := _loss(model):
        notes.append(f"{loss}. Make other formats from this source, and not from that checkpoint.")
    return notes


def _loss(model: ModelConfig) -> str | None:
    return _LOST_ROPE if as_nemo_keeps(model.config) != model.config else None


SPEC = Format(
    model_types=(*LLAMA_LIKE, "mixtral", "llama4", "llama4_text"),
    holds={"int4": Takes(asymmetric_bits=())},
    is_always_causal=True,
    holds_any_experts=True,
    # It stores each scale as an amax.
    takes_negative_scales=False,
    problem=_problem,
    notes=_notes,
    loss=_loss,
)
