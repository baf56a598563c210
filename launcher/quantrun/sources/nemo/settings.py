"""Between Megatron's settings of a model and the Hugging Face config of the same model, in both directions."""

import math
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal
from quantrun.families import FAMILIES
from quantrun.sources.architecture import Architecture
from quantrun.sources.nemo.classes import LLAMA3_ROPE
from quantrun.sources.nemo.graph import Call
from quantrun.sources.numerics import read_numerics, sliding_window

# Settings that change what a layer computes, with the values at which it is a layer of these families.
REQUIRED_SETTINGS: dict[str, tuple[Any, ...]] = {
    "normalization": ("RMSNorm",),
    "gated_linear_unit": (True,),
    "activation_func": ("silu",),
    "position_embedding_type": ("rope",),
    "rotary_percent": (1.0,),
    "softmax_type": ("vanilla",),
    **dict.fromkeys(
        (
            "num_moe_experts",
            "multi_latent_attention",
            "mtp_num_layers",
            "rotary_interleaved",
            "mrope_section",
            "no_rope_freq",
            "layernorm_zero_centered_gamma",
            "apply_residual_connection_post_layernorm",
            "softmax_scale",
            "qk_l2_norm",
            "attention_output_gate",
            "experimental_attention_variant",
            "window_attn_skip_freq",
            "glu_linear_offset",
            "activation_func_clamp_value",
            "heterogeneous_block_specs",
            "use_mup",
        ),
        (None, False),
    ),
}
_SIZES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
}
_ROPE_NAMES = dict(
    zip(LLAMA3_ROPE, ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"), strict=True)
)
# NeMo's module, model class and config class.
_CLASSES = {
    "llama": ("llama", "LlamaModel", "LlamaConfig"),
    "mistral": ("mistral", "MistralModel", "MistralConfig7B"),
    "qwen2": ("qwen2", "Qwen2Model", "Qwen2Config"),
    "qwen3": ("qwen3", "Qwen3Model", "Qwen3Config"),
}


def hub_config(class_name: str, settings: dict[str, Any], path: Path) -> dict[str, Any]:
    """`settings` include the defaults. The vocabulary's size and special tokens are left to the caller."""
    for key, allowed in REQUIRED_SETTINGS.items():
        value = settings.get(key, allowed[0])
        if (value := value.name if isinstance(value, Call) else value) not in allowed:
            raise Refusal(f"{path} sets {key} to {_shown(value)}, which no supported family has.")

    def number(key: str, default: float | None = None, kinds: tuple[type, ...] = (int, float)) -> Any:
        value = default if settings.get(key) is None else settings[key]
        if type(value) not in kinds or not 0 < value < math.inf:  # type: ignore[operator]
            raise Refusal(f"{path}: '{key}' must be a positive number, not {_shown(value)}.")
        return value

    heads = number("num_attention_heads", kinds=(int,))
    implied = {"num_query_groups": heads, "kv_channels": number("hidden_size", kinds=(int,)) // heads}
    if settings.get("rope_scaling"):  # Megatron's own form of Llama 3's scaling.
        settings = {**settings, **LLAMA3_ROPE, "scale_factor": number("rope_scaling_factor", 8.0)}
    scaling = None
    if "scale_factor" in settings:
        scaling = {"rope_type": "llama3", **{name: number(key, LLAMA3_ROPE[key]) for key, name in _ROPE_NAMES.items()}}
        scaling["factor"] = float(scaling["factor"])
    if settings.get("seq_len_interpolation_factor") is not None:
        if scaling:
            raise Refusal(f"{path} scales RoPE in two ways at once, which no supported family does.")
        scaling = {"rope_type": "linear", "factor": float(number("seq_len_interpolation_factor"))}
    family, own = _family(class_name, settings, path)
    return {
        "model_type": family,
        "architectures": [FAMILIES[family].architecture],
        **{name: number(key, implied.get(key), (int,)) for key, name in _SIZES.items()},
        "max_position_embeddings": max(number(key, 1, (int,)) for key in ("seq_length", "max_position_embeddings")),
        "hidden_act": "silu",
        "rms_norm_eps": float(number("layernorm_epsilon")),
        # Every release of transformers, and of the servers, reads this form.
        "rope_theta": float(number("rotary_base")),
        "rope_scaling": scaling,
        "tie_word_embeddings": bool(settings["share_embeddings_and_output_weights"]),
        **own,
    }


def _shown(value: Any) -> str:
    return f"{value!r:.60}" if isinstance(value, str | int | float | None) else f"a {type(value).__name__.lower()}"


def _family(class_name: str, settings: dict[str, Any], path: Path) -> tuple[str, dict[str, Any]]:
    """By what the layers have, since Megatron-Bridge can describe all families with one class."""
    window, all_biases = settings["window_size"], bool(settings["add_bias_linear"])
    features = {
        "qwen3": bool(settings["qk_layernorm"]),
        "qwen2": bool(settings["add_qkv_bias"]) and not all_biases,
        "llama": all_biases,
        "mistral": window is not None,
    }
    if len(present := [family for family, has in features.items() if has]) > 1:
        raise Refusal(f"{path} mixes biases, K norms and a sliding window as no supported family does.")
    family = present[0] if present else "mistral" if class_name.startswith("Mistral") else "llama"
    if family == "mistral":
        if window is not None and not (isinstance(window, list) and window[1:] == [0] and type(window[0]) is int):
            raise Refusal(f"{path}: 'window_size' must be a number of earlier tokens and 0.")
        # NeMo's converters carry the number over as it is, although Megatron counts one more token in.
        return family, {"sliding_window": window[0] if window and window[0] > 0 else None}
    return family, {"attention_bias": all_biases, "mlp_bias": all_biases} if family == "llama" else {}


def nemo_objection(config: dict[str, Any], architecture: Architecture) -> str | None:
    """Why NeMo cannot describe this model. Completes 'the format ...'."""
    numerics, family = read_numerics(config), architecture.family.name
    kind = numerics.rope_scaling["rope_type"] if numerics.rope_scaling else None
    if kind not in (None, "linear") and (kind, family) != ("llama3", "llama"):
        return f"has no RoPE scaling of the type {kind!r:.40} for {family} models"
    if numerics.activation != "silu":
        return f"has no {family} model with the activation {numerics.activation!r:.40}"
    if family != "mistral" and sliding_window(config):
        return f"has no sliding window for {family} models"
    is_all_or_none = len(architecture.biased) in (0, len(architecture.linear_shapes()))
    return None if is_all_or_none or family == "qwen2" else "has biases on all of a layer's linears or on none"


def nemo_model(config: dict[str, Any], architecture: Architecture, dtype: str) -> Call:
    """Every setting whose default differs between NeMo's classes is given."""
    module, model_class, config_class = _CLASSES[architecture.family.name]
    numerics, shape = read_numerics(config), architecture
    sizes = shape.layers, shape.hidden, shape.intermediate, shape.heads, shape.kv_heads, shape.head_dim
    window, scaling = sliding_window(config), numerics.rope_scaling or {}
    settings: dict[str, Any] = {
        **dict(zip(_SIZES, sizes, strict=True)),
        "vocab_size": shape.vocabulary,
        "make_vocab_size_divisible_by": math.gcd(shape.vocabulary, 128),
        "seq_length": shape.max_positions or 2048,
        "layernorm_epsilon": numerics.norm_epsilon,
        "rotary_base": numerics.rope_base,
        "share_embeddings_and_output_weights": shape.tied,
        "add_bias_linear": len(shape.biased) == len(shape.linear_shapes()),
        "window_size": [window, 0] if window else None,
        "params_dtype": Call(f"torch.{dtype}", {}),
        "bf16": dtype == "bfloat16",
        "fp16": dtype == "float16",
        # With it, the config cannot even be built where Transformer Engine is missing.
        "apply_rope_fusion": False,
    }
    if architecture.family.name == "qwen3":
        settings["max_position_embeddings"] = settings["seq_length"]
    if scaling.get("rope_type") == "linear":
        settings["seq_len_interpolation_factor"] = scaling["factor"]
    elif scaling:
        config_class = "Llama31Config"
        scaling = {"original_max_position_embeddings": settings["seq_length"], **scaling}
        settings |= {key: scaling.get(name, LLAMA3_ROPE[key]) for key, name in _ROPE_NAMES.items()}
    prefix = f"nemo.collections.llm.gpt.model.{module}"
    return Call(f"{prefix}.{model_class}", {"config": Call(f"{prefix}.{config_class}", settings)})
