"""What NeMo's quantizers can hold.

NeMo keeps decoded weights, and rounds them again in every forward pass. That changes nothing as long as it has the
same scales. But modelopt 0.37 stores the row scales of `linear_fc1` in the order of the ranks that saved them, and at
another TP gives them to the wrong rows without an error. So unless the job names one TP, that linear is left to take
its scales from its own weights, which is right if the largest weight under each scale is the largest positive code.
"""

from dataclasses import replace

from quantrun.algorithms import Candidate, Recipe
from quantrun.families import GroupId
from quantrun.job import OutputSection
from quantrun.planning.serving import split_problem
from quantrun.sources.nemo.names import is_gated
from quantrun.sources.nemo.settings import nemo_objection
from quantrun.sources.source import ModelConfig


def has_scales_in_rank_order(group: GroupId, recipe: Recipe) -> bool:
    return is_gated(group.group) and not recipe.scheme.weights.has_tensor_scale


def _weights_imply_scales(recipe: Recipe) -> bool:
    return not recipe.uses_gptq and (recipe.narrow or not recipe.scale_search)


def fitted_to_nemo(candidates: tuple[Candidate, ...], options: OutputSection) -> tuple[Candidate, ...]:
    """A scale search clips, which would put some weights on the one code that has no positive twin."""

    def fitted(group: GroupId, recipe: Recipe) -> Recipe:
        clips = recipe.scale_search and not recipe.uses_gptq
        return replace(recipe, narrow=True) if clips and has_scales_in_rank_order(group, recipe) else recipe

    if "nemo" not in options.formats or options.nemo_tp:
        return candidates
    return tuple(replace(c, recipes={group: fitted(group, r) for group, r in c.recipes.items()}) for c in candidates)


def nemo_problem(candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    """Completes 'the format ...'."""
    if objection := nemo_objection(model.config, model.architecture):
        return objection
    if options.nemo_tp and (problem := split_problem(candidate, model.architecture, options.nemo_tp)):
        return f"cannot be restored at output.nemo_tp={options.nemo_tp}, which {problem}"
    for group, recipe in candidate.recipes.items():
        weights, head = recipe.scheme.weights, model.architecture.head_dim
        if weights.scale_format == "e4m3" and (recipe.uses_gptq or recipe.scale_search):
            return "derives NVFP4's block scales from the weights, so it takes them only plainly rounded"
        if weights.granularity == "block" and group.group == "qkv" and head % (weights.group_size or 1):
            return f"interleaves attention heads of {head} rows, which the group size must divide"
        if has_scales_in_rank_order(group, recipe) and not options.nemo_tp and not _weights_imply_scales(recipe):
            return (
                "can keep these scales only for one TP, since NeMo would misplace them at another. "
                "Name the TP at which it will be restored, as in --set output.nemo_tp=1"
            )
    return None
