"""Which schemes of routed experts each engine loads.

Engines load experts with dedicated layers, which know fewer schemes than their plain linears do.
"""

from quantrun.config.names import NEMO, QUANTRUN_LOAD, SGLANG, TRANSFORMERS, TRTLLM, VLLM
from quantrun.formats.hf.spec import is_packed
from quantrun.models.architecture import Architecture
from quantrun.models.hints import LLAMA4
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
    recipes = (candidate.recipes.get(GroupId(layer, "expert0_down")) for layer in architecture.expert_layers)
    return {recipe.scheme if recipe else None for recipe in recipes}


def objection_to_experts(engine: str, format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    """Say why the engine cannot load this mixture of experts, in words that follow its name. None if it can."""
    if engine == TRANSFORMERS:
        return _stacking_objection(candidate, architecture)
    if engine == QUANTRUN_LOAD:
        return None
    names = {scheme.name for scheme in expert_schemes(candidate, architecture) if scheme}
    if unknown := names - {*_EXPERT_LAYERS.get((engine, format_name), ())}:
        return f"has no layer for experts in {min(unknown)}"
    if names and engine == VLLM and architecture.model_type == "gpt_oss":
        return "does not take gpt-oss's experts as separate linears"
    queries = (recipe.scheme.weights for group, recipe in candidate.recipes.items() if group.group == "qkv")
    reorders = engine in (VLLM, SGLANG) and architecture.model_type in LLAMA4
    if reorders and any(not weights.symmetric or weights.granularity == "block" for weights in queries):
        return "reorders the rows of Llama 4's q_proj and k_proj, and cannot do so with zero points or block scales"
    return None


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
    return stacks_in_transformers(architecture) and any(scheme.name in ("int8", "mxfp4") for scheme in schemes)


def leaves_stacked_experts(candidate: Candidate, architecture: Architecture) -> bool:
    """Whether the candidate quantizes something in Llama 4, but leaves some of its experts unquantized.

    Loaders take these experts one by one from a quantized checkpoint, and stacked from any other.
    """
    leaves = architecture.model_type in LLAMA4 and None in expert_schemes(candidate, architecture)
    return leaves and bool(candidate.recipes or candidate.kv_cache)


def _stacking_objection(candidate: Candidate, architecture: Architecture) -> str | None:
    """Say why transformers would misread the experts, or return None.

    It dequantizes them into one stacked tensor as it loads them, and knows few of the ways to store them.
    """
    if not stacks_in_transformers(architecture) or not candidate.recipes:
        return None
    schemes = expert_schemes(candidate, architecture)
    if any(schemes) and not architecture.traits.reads_single_experts:
        return "reads this model type's experts only unquantized"
    for scheme in filter(None, schemes):
        if not scheme.weights.symmetric:
            return "misreads this model type's experts if they have zero points"
        if (name := scheme.name) not in _STACKED_SCHEMES:
            return f"misreads this model type's experts in {name}"
        if is_packed(scheme) and architecture.traits.converts_weights:
            return f"loses the other weights that it converts in this model type if its experts are in {name}"
        if is_packed(scheme) and len(schemes) > 1:
            return f"misreads this model type's experts if only some are in {name}"
    return None
