"""Engines load routed experts with layers of their own, which know fewer schemes than their linears do."""

from quantrun.algorithms import Candidate
from quantrun.families import GroupId
from quantrun.formats import TRANSFORMERS, VLLM
from quantrun.schemes import scheme_name
from quantrun.sources.architecture import Architecture

_STACKED_SCHEMES = ("fp8", "fp8_dynamic", "int8_weight", "int4")
_NOT_IN_VLLM = {"hf": ("int8",), "modelopt": ("fp8_dynamic", "block_fp8")}


def objection_to_experts(engine: str, format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    if engine == TRANSFORMERS:
        return _stacking_objection(candidate, architecture)
    if engine != VLLM:
        return None
    recipes = (candidate.recipes.get(GroupId(layer, "expert0_down")) for layer in architecture.expert_layers)
    if unknown := {scheme_name(own.scheme) for own in recipes if own} & {*_NOT_IN_VLLM.get(format_name, ())}:
        return f"has no layer for experts in {min(unknown)}"
    queries = (recipe.scheme.weights for group, recipe in candidate.recipes.items() if group.group == "qkv")
    if architecture.family.name.startswith("llama4") and any(
        not w.symmetric or w.granularity == "block" for w in queries
    ):
        return "reorders the rows of Llama 4's q_proj and k_proj, and cannot do so with zero points or block scales"
    return None


def leaves_stacked_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Loaders take Llama 4's experts one by one from a quantized checkpoint, and stacked from any other."""
    kind = architecture.family.experts
    quantized = all(GroupId(layer, "expert0_down") in candidate.recipes for layer in architecture.expert_layers)
    return kind is not None and kind.is_transposed and not quantized and bool(candidate.recipes or candidate.kv_cache)


def _stacking_objection(candidate: Candidate, architecture: Architecture) -> str | None:
    """transformers expands these experts into one tensor as it loads them, and knows few of the ways to store them."""
    kind = architecture.family.experts
    if kind is None or kind.is_transposed or not candidate.recipes:
        return None
    (scheme, *others), experts = candidate.schemes, (GroupId(n, "expert0_down") for n in architecture.expert_layers)
    if others or not all(group in candidate.recipes for group in experts):
        return "takes this family's experts only if all have the model's one scheme"
    if scheme_name(scheme) not in _STACKED_SCHEMES or not scheme.weights.symmetric:
        return "misreads this family's experts, unless they are fp8, fp8_dynamic, int8_weight or symmetric int4"
    return None
