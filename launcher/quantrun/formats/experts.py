"""Which schemes of routed experts each engine loads.

Engines load experts with dedicated layers, which know fewer schemes than their plain linears do.
"""

from quantrun.config.names import NEMO, SGLANG, TRANSFORMERS, TRTLLM, VLLM
from quantrun.formats.hf.spec import is_packed
from quantrun.models.architecture import Architecture
from quantrun.models.families import LLAMA4
from quantrun.quant.algorithms import Candidate, GroupId
from quantrun.quant.schemes import Scheme

# The schemes of experts that transformers can dequantize as it stacks them, if they have no zero points.
_STACKED_SCHEMES = ("fp8", "fp8_dynamic", "int8", "int8_dynamic", "int8_weight", "int4", "w4a8", "mxfp4")


# By engine and format, the schemes for which the engine has an expert layer. A new scheme has none until it is listed.
_FP4 = ("nvfp4", "nvfp4_weight")
_EXPERT_LAYERS = {
    (VLLM, "hf"): ("fp8", "fp8_dynamic", "int8_dynamic", "int8_weight", "int4", *_FP4, "mxfp4"),
    (VLLM, "modelopt"): ("fp8", *_FP4),
    (SGLANG, "hf"): ("fp8", "fp8_dynamic", "int8_weight", "int4", *_FP4),
    (SGLANG, "modelopt"): ("fp8", *_FP4),
    (TRTLLM, "hf"): ("fp8_dynamic", "nvfp4"),
    (TRTLLM, "modelopt"): ("fp8", "fp8_dynamic", "block_fp8", "int4", "w4a8", "nvfp4"),
    (NEMO, "nemo"): ("fp8", "block_fp8", "int8", "int4", "w4a8", "nvfp4"),
}


def expert_schemes(candidate: Candidate, architecture: Architecture) -> set[Scheme | None]:
    """Return the schemes of the routed experts of all layers. None stands for a layer with unquantized experts."""
    # A layer's experts have one scheme, so any of their groups stands for all.
    routed = next((group for group in architecture.family.groups if group.expert is not None), None)
    recipes = (candidate.recipes.get(GroupId(layer, routed.name)) for layer in architecture.expert_layers if routed)
    return {recipe.scheme if recipe else None for recipe in recipes}


def objection_to_experts(engine: str, format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    """Say why the engine cannot load this mixture of experts, in words that follow its name. None if it can."""
    if engine == TRANSFORMERS:
        return _stacking_objection(candidate, architecture)
    names = {scheme.name for scheme in expert_schemes(candidate, architecture) if scheme}
    if unknown := names - {*_EXPERT_LAYERS.get((engine, format_name), ())}:
        return f"has no layer for experts in {min(unknown)}"
    queries = (recipe.scheme.weights for group, recipe in candidate.recipes.items() if group.group == "qkv")
    reorders = engine in (VLLM, SGLANG) and architecture.family.name in LLAMA4
    if reorders and any(not weights.symmetric or weights.granularity == "block" for weights in queries):
        return "reorders the rows of Llama 4's q_proj and k_proj, and cannot do so with zero points or block scales"
    return None


def rounds_inputs_of_stacked_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether the candidate quantizes experts' inputs, which serving engines round and transformers does not."""
    kind, schemes = architecture.family.experts, filter(None, expert_schemes(candidate, architecture))
    return bool(kind and not kind.is_transposed) and any(scheme.activations for scheme in schemes)


def has_inputs_that_transformers_leaves(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether most of the experts' error comes from rounding their inputs, which transformers does not do."""
    kind, schemes = architecture.family.experts, filter(None, expert_schemes(candidate, architecture))
    return bool(kind and not kind.is_transposed) and any(scheme.name in ("int8", "mxfp4") for scheme in schemes)


def leaves_stacked_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether the candidate quantizes something in Llama 4, but leaves some of its experts unquantized.

    Loaders take these experts one by one from a quantized checkpoint, and stacked from any other.
    """
    kind = architecture.family.experts
    quantized = None not in expert_schemes(candidate, architecture)
    return kind is not None and kind.is_transposed and not quantized and bool(candidate.recipes or candidate.kv_cache)


def _stacking_objection(candidate: Candidate, architecture: Architecture) -> str | None:
    """Say why transformers would misread the experts, or return None.

    It dequantizes them into one stacked tensor as it loads them, and knows few of the ways to store them.
    """
    kind = architecture.family.experts
    if kind is None or kind.is_transposed or not candidate.recipes:
        return None
    schemes = expert_schemes(candidate, architecture)
    for scheme in filter(None, schemes):
        if not scheme.weights.symmetric:
            return "misreads this family's experts if they have zero points"
        if (name := scheme.name) not in _STACKED_SCHEMES:
            return f"misreads this family's experts in {name}"
        if is_packed(scheme) and len(schemes) > 1:
            return f"misreads this family's experts if only some are in {name}"
    return None
