"""What decides how a candidate's routed experts are laid out, and who can read them."""

from dataclasses import replace

from quantrun.config.job import OutputSection
from quantrun.models.architecture import Architecture
from quantrun.models.hints import LLAMA4
from quantrun.quant.algorithms import Candidate, GroupId, Recipe
from quantrun.quant.schemes import Scheme


def _expert_recipes(candidate: Candidate, architecture: Architecture) -> list[Recipe | None]:
    """Return the recipe of each layer's routed experts, or None where they are unquantized."""
    # A layer's experts have one recipe, so any of their groups stands for all.
    return [candidate.recipes.get(GroupId(layer, "expert0_down")) for layer in architecture.expert_layers]


def expert_schemes(candidate: Candidate, architecture: Architecture) -> set[Scheme | None]:
    """Return the schemes of the routed experts of all layers. None stands for a layer with unquantized experts."""
    return {recipe.scheme if recipe else None for recipe in _expert_recipes(candidate, architecture)}


def stacks_in_transformers(architecture: Architecture) -> bool:
    """Whether transformers dequantizes the model's experts into stacks. Llama 4's become linears."""
    return bool(architecture.experts) and architecture.model_type not in LLAMA4


def rounds_inputs_of_stacked_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether the candidate quantizes experts' inputs, which serving engines round and transformers does not."""
    schemes = filter(None, expert_schemes(candidate, architecture))
    return stacks_in_transformers(architecture) and any(scheme.activations for scheme in schemes)


def has_inputs_that_transformers_leaves(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether most of the experts' error comes from rounding their inputs, which transformers does not do."""
    schemes = filter(None, expert_schemes(candidate, architecture))
    return stacks_in_transformers(architecture) and any(scheme.name in ("int8", "w4a4", "mxfp4") for scheme in schemes)


def leaves_stacked_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether the candidate quantizes something in Llama 4, but leaves some of its experts unquantized.

    Loaders take these experts one by one from a quantized checkpoint, and stacked from any other.
    """
    leaves = architecture.model_type in LLAMA4 and None in expert_schemes(candidate, architecture)
    return leaves and bool(candidate.recipes or candidate.kv_cache)


def stacks_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether the `modelopt` format holds all of the candidate's quantized experts in stacks."""
    return all(recipe.shares_scale for recipe in _expert_recipes(candidate, architecture) if recipe)


def fitted_to_stacks(
    candidates: tuple[Candidate, ...], options: OutputSection, architecture: Architecture
) -> tuple[Candidate, ...]:
    """Have each layer's experts share their weights' scale, if they are for an engine that takes them only stacked."""
    if architecture.model_type != "llama4" or "modelopt" not in options.formats or "trtllm" not in options.engine:
        return candidates

    def fitted(candidate: Candidate) -> Candidate:
        routed = {each: r for each, r in candidate.recipes.items() if architecture.group(each).expert is not None}
        sharing = {recipe: replace(recipe, shares_scale=True) for recipe in routed.values()}
        if any(recipe.scheme.name not in ("fp8", "nvfp4") or recipe.smoothing for recipe in sharing):
            return candidate
        return replace(candidate, recipes=candidate.recipes | {each: sharing[r] for each, r in routed.items()})

    return tuple(map(fitted, candidates))
