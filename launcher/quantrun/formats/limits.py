"""Why an engine does not take a checkpoint: by the table in `engines.py`, or by a limit of one model type."""

from collections.abc import Collection

from quantrun.config.names import QUANTRUN_LOAD, SGLANG, TRANSFORMERS, TRTLLM, VLLM
from quantrun.formats.engines import DECODED, SUPPORT, Evidence, Loads, loaders_of
from quantrun.formats.experts import expert_schemes, stacks_experts, stacks_in_transformers
from quantrun.formats.hf.spec import is_packed
from quantrun.models.architecture import Architecture
from quantrun.models.hints import LLAMA4
from quantrun.quant.algorithms import Candidate
from quantrun.quant.schemes import kv_cache_name

UNTRIED = "has not been tried with this model type"
UNSCALED_CACHE = (
    "turns its FP8 KV cache on, but applies no calibrated scales to it, so it may differ from what is measured."
)
# The model types for which SGLang loads KV scales. It drops those of the others, and quantizes their cache all the
# same.
_SGLANG_CACHES = ("llama", "mistral", "phi3", "gemma2", "gemma3", "gemma3_text", "gpt2")


def evidence_of(engine: str, architecture: Architecture) -> Evidence | None:
    """Return how the engine is known to take the model, or None if it is untried with it."""
    known = SUPPORT[engine]
    return known.evidence_of(architecture.model_type) if architecture.output == "tokens" or not known.types else None


def objections_to(
    format_name: str, candidate: Candidate, architecture: Architecture, named: Collection[str]
) -> dict[str, str | None]:
    """Say for each engine that loads any of its schemes why it does not take this checkpoint, or None if it does.

    The words follow the engine's name. That an engine is untried with the model is no objection if it is `named`.
    """
    of_types = {TRANSFORMERS: _objection_of_transformers, VLLM: _objection_of_vllm, TRTLLM: _objection_of_trtllm}
    of_types |= {SGLANG: _objection_of_sglang}
    schemes, objections = {scheme.name for scheme in candidate.schemes} or {"none"}, dict[str, str | None]()
    for engine, loads in loaders_of(format_name).items():
        if schemes & loads.schemes.keys():
            objections[engine] = (
                _objection_to_type(engine, candidate, architecture)
                or (of_types[engine](format_name, candidate, architecture) if engine in of_types else None)
                or _objection_to_schemes(loads, candidate)
                or _objection_to_experts(engine, loads, candidate, architecture)
                or (None if engine in named or evidence_of(engine, architecture) else UNTRIED)
            )
    # It decodes any such checkpoint, and is listed only where it does more than call transformers.
    if objections[TRANSFORMERS] if format_name == "hf" else format_name in DECODED and QUANTRUN_LOAD in named:
        objections[QUANTRUN_LOAD] = None
    return objections


def _objection_to_type(engine: str, candidate: Candidate, architecture: Architecture) -> str | None:
    if architecture.model_type in SUPPORT[engine].lacks:
        return "does not have this model type"
    if candidate.head and architecture.model_type in SUPPORT[engine].lacks_head:
        return "takes no quantized head in this model type"
    return None


def _objection_to_schemes(loads: Loads, candidate: Candidate) -> str | None:
    for scheme in candidate.schemes:
        if scheme.name not in loads.schemes:
            return f"does not load {scheme.name} in this format"
        if found := loads.schemes[scheme.name].objection(scheme.weights):
            return found
    if len(candidate.schemes) > 1 and not loads.mixes:
        return "takes one scheme for the whole model in this format"
    if candidate.head and not loads.head:
        return "is not known to take a quantized head in this format"
    if candidate.kv_cache and kv_cache_name(candidate.kv_cache) not in loads.kv_caches:
        return f"takes no {kv_cache_name(candidate.kv_cache)} KV cache in this format"
    return None


def _objection_to_experts(engine: str, loads: Loads, candidate: Candidate, architecture: Architecture) -> str | None:
    if engine == TRANSFORMERS:
        return _stacking_objection(candidate, architecture)
    names = {scheme.name for scheme in expert_schemes(candidate, architecture) if scheme}
    if unknown := names - {*loads.experts}:
        return f"has no layer for experts in {min(unknown)}"
    queries = (recipe.scheme.weights for group, recipe in candidate.recipes.items() if group.group == "qkv")
    reorders = engine in (VLLM, SGLANG) and architecture.model_type in LLAMA4
    if reorders and any(not weights.symmetric or weights.granularity == "block" for weights in queries):
        return "reorders the rows of Llama 4's q_proj and k_proj, and cannot do so with zero points or block scales"
    return None


def _objection_of_trtllm(format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    model_type, has_experts = architecture.model_type, any(expert_schemes(candidate, architecture))
    if has_experts and model_type == "llama4" and not stacks_experts(candidate, architecture):
        return "takes Llama 4's experts only in stacks, which a run with --engine trtllm makes of fp8 or nvfp4"
    if has_experts and model_type in ("qwen3_vl_moe", "gpt_oss"):
        return "does not take this model type's experts as separate linears"
    if model_type == "phi3" and {scheme.name for scheme in candidate.schemes} - {"fp8", "nvfp4"}:
        return "splits the scales of Phi-3's joined linears rightly only in fp8 and nvfp4"
    if model_type == "qwen3_next" and any(scheme.name == "block_fp8" for scheme in candidate.schemes):
        return "fails on block scales in this model type's linear attention"
    return None


def _objection_of_sglang(format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    if candidate.kv_cache and architecture.model_type not in _SGLANG_CACHES:
        return "drops this model type's KV scales"
    return None


def _objection_of_vllm(format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    if architecture.model_type == "gpt_oss" and any(expert_schemes(candidate, architecture)):
        return "does not take gpt-oss's experts as separate linears"
    for weights in (scheme.weights for scheme in expert_schemes(candidate, architecture) if scheme):
        if weights.granularity == "channel" and weights.bits not in (4, 8):
            return f"takes experts of {weights.bits} bits only in groups"
    is_plain_modelopt = format_name == "modelopt" and len(candidate.schemes) <= 1
    is_latent = any(layer.attention and layer.attention.is_latent for layer in architecture.distinct_layers)
    if candidate.kv_cache and is_latent:
        return "drops the KV scales of latent attention"
    if architecture.model_type.startswith("qwen4_exp"):
        if candidate.kv_cache and format_name == "hf":
            return "takes no KV scales for this model type in hf"
        attention = [recipe.scheme.name for group, recipe in candidate.recipes.items() if group.group == "qkv"]
        if is_plain_modelopt and "nvfp4" in attention:
            return "takes this model type's q, k and v only unquantized beside nvfp4 in modelopt"
    if architecture.model_type.startswith("minimax_m3"):
        # It fuses the indexer with q, k and v, and knows the places of only those three among the linear's scales.
        for group_id, _, group in architecture.distinct_groups(candidate.recipes):
            scheme = candidate.recipes[group_id].scheme
            if scheme.weights.has_tensor_scale and "self_attn.index_q_proj" in group.linears:
                return f"fails on per-tensor scales, as {scheme.name} has, in this model type's sparse attention"
    return None


def _objection_of_transformers(format_name: str, candidate: Candidate, architecture: Architecture) -> str | None:
    traits = architecture.traits
    if architecture.is_transposed and (candidate.recipes or candidate.kv_cache):
        return "skips the scales of Conv1D layers" if format_name == "hf" else "fails on this model's quantized layers"
    if format_name != "hf":
        return None
    if traits.splits_weights and (candidate.recipes or candidate.kv_cache):
        return "fails on the weights that it splits in this model type, once any is quantized"
    if traits.misreads_cache and candidate.kv_cache:
        return "cannot apply KV scales in this model type's attention"
    if traits.needs_unpacked_weights and any(map(is_packed, candidate.schemes)):
        return (
            "runs this model's code only on weights that are not packed, as in fp8, fp8_dynamic, int8 and int8_dynamic"
        )
    by_token = (scheme.name for scheme in candidate.schemes if scheme.name in ("int8_dynamic", "w4a8_int8", "w4a4"))
    if traits.flattens_inputs and (name := next(by_token, None)):
        return f"rounds some of this model's inputs with one scale for the batch, where {name} has one for a token"
    groups = architecture.distinct_groups(candidate.recipes) if traits.misread_linears else ()
    if path := next((path for _, _, group in groups for path in group.linears if path in traits.misread_linears), None):
        return f"loses the scales of {path} as it converts it"
    return None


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
        if (name := scheme.name) not in SUPPORT[TRANSFORMERS].formats["hf"].experts:
            return f"misreads this model type's experts in {name}"
        if is_packed(scheme) and architecture.traits.converts_weights:
            return f"loses the other weights that it converts in this model type if its experts are in {name}"
        if is_packed(scheme) and len(schemes) > 1:
            return f"misreads this model type's experts if only some are in {name}"
    return None
