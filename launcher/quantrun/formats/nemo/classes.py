"""The defaults of NeMo 2.7's config classes. An io.json holds only the arguments that a class was given."""

from typing import Any

# Megatron's defaults, and those that all of NeMo's classes for these model types share.
COMMON_DEFAULTS: dict[str, Any] = {
    "num_query_groups": None,
    "kv_channels": None,
    "vocab_size": None,
    "seq_length": 4096,
    "layernorm_epsilon": 1e-5,
    "rotary_base": 10000,
    "seq_len_interpolation_factor": None,
    "share_embeddings_and_output_weights": False,
    "add_bias_linear": False,
    "add_qkv_bias": False,
    "qk_layernorm": False,
    "window_size": None,
}
LLAMA3_ROPE = {"scale_factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "old_context_len": 8192}
_TIED = {"share_embeddings_and_output_weights": True}
_LONG = {"seq_length": 131072}
_CODE = {"rotary_base": 1000000, "seq_length": 16384}
_LLAMA3 = {"rotary_base": 500000, "seq_length": 8192}
_LLAMA31 = {"rotary_base": 500000, **_LONG}
_LLAMA32 = {**_LLAMA31, **_TIED, "scale_factor": 32.0}
_NO_WINDOW = {"window_size": None, "kv_channels": 128, "seq_length": 4096, "rotary_base": 1000000}
_LLAMA4 = {
    "vocab_size": 202048,
    "moe_ffn_hidden_size": 8192,
    "moe_shared_expert_intermediate_size": 8192,
    "moe_router_topk": 1,
    "moe_layer_freq": 1,
    "nope_layer_interval": 4,
    "attention_chunk_size": 8192,
    "qk_l2_norm": True,
    "rope_scaling": True,
    "rope_scaling_factor": 8.0,
}
_MIXTRAL = {"num_moe_experts": 8, "moe_router_topk": 2, "rotary_base": 1000000, "max_position_embeddings": 4096}
_LARGE_QWEN = {"vocab_size": 152064, "layernorm_epsilon": 1e-5}


def _shape(layers: int, hidden: int, mlp: int, heads: int, kv_heads: int = 8) -> dict[str, Any]:
    names = "num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups"
    return dict(zip(names, (layers, hidden, mlp, heads, kv_heads), strict=True))


# Each class's parent, and what it changes.
_CLASSES: dict[str, tuple[str | None, dict[str, Any]]] = {
    "LlamaConfig": (None, {}),
    "Llama2Config7B": (None, _shape(32, 4096, 11008, 32, 32)),
    "Llama2Config13B": (None, _shape(40, 5120, 13824, 40, 40)),
    "Llama2Config70B": (None, _shape(80, 8192, 28672, 64)),
    "CodeLlamaConfig7B": ("Llama2Config7B", _CODE),
    "CodeLlamaConfig13B": ("Llama2Config13B", _CODE),
    "CodeLlamaConfig34B": (None, _shape(48, 8192, 22016, 64) | _CODE),
    "CodeLlamaConfig70B": ("Llama2Config70B", {}),
    "Llama3Config": (None, {"num_query_groups": 8}),
    "Llama3Config8B": (None, _shape(32, 4096, 14336, 32) | _LLAMA3),
    "Llama3Config70B": (None, _shape(80, 8192, 28672, 64) | _LLAMA3),
    "Llama31Config": ("Llama3Config", LLAMA3_ROPE),
    "Llama31Config8B": ("Llama31Config", _shape(32, 4096, 14336, 32) | _LLAMA31),
    "Llama31Config70B": ("Llama31Config", _shape(80, 8192, 28672, 64) | _LLAMA31),
    "Llama31Config405B": ("Llama31Config", _shape(126, 16384, 53248, 128) | _LLAMA31),
    "Llama31NemotronNano8BConfig": ("Llama31Config8B", {"kv_channels": 128}),
    "Llama31Nemotron70BConfig": ("Llama31Config70B", {}),
    "Llama32Config1B": ("Llama31Config", _shape(16, 2048, 8192, 32) | _LLAMA32),
    "Llama32Config3B": ("Llama31Config", _shape(28, 3072, 8192, 24) | _LLAMA32),
    "Llama4Config": (None, _shape(48, 5120, 16384, 40) | _LLAMA3 | _LLAMA4),
    "Llama4Experts16Config": ("Llama4Config", {"num_moe_experts": 16}),
    "Llama4Experts128Config": (
        "Llama4Config",
        {"num_moe_experts": 128, "moe_layer_freq": [0, 1] * 24, "rope_scaling": False, "qk_l2_norm": False},
    ),
    "MixtralConfig": (None, _shape(32, 4096, 14336, 32) | _MIXTRAL),
    "MixtralConfig8x3B": ("MixtralConfig", _shape(32, 2560, 8960, 32)),
    "MixtralConfig8x7B": ("MixtralConfig", {}),
    "MixtralConfig8x22B": ("MixtralConfig", _shape(56, 6144, 16384, 48)),
    "MistralConfig7B": (None, _shape(32, 4096, 14336, 32) | {"seq_length": 32768, "window_size": [4096, 0]}),
    "MistralNeMoConfig12B": (None, _shape(40, 5120, 14336, 32) | _NO_WINDOW),
    "MistralNeMoConfig123B": (None, _shape(88, 12288, 28672, 96) | _NO_WINDOW),
    "MistralSmall3Config24B": (
        "MistralNeMoConfig12B",
        {"ffn_hidden_size": 32768, "seq_length": 32768, "rotary_base": 100000000},
    ),
    "Qwen2Config": (
        None,
        {"add_qkv_bias": True, "vocab_size": 151936, "layernorm_epsilon": 1e-6, "rotary_base": 1000000},
    ),
    "Qwen2Config500M": ("Qwen2Config", _shape(24, 896, 4864, 14, 2)),
    "Qwen2Config1P5B": ("Qwen2Config", _shape(28, 1536, 8960, 12, 2)),
    "Qwen2Config7B": ("Qwen2Config", _shape(28, 3584, 18944, 28, 4) | {"vocab_size": 152064}),
    "Qwen2Config72B": ("Qwen2Config", _shape(80, 8192, 29568, 64) | _LARGE_QWEN),
    "Qwen25Config500M": ("Qwen2Config500M", {"seq_length": 32768}),
    "Qwen25Config1P5B": ("Qwen2Config1P5B", _LONG),
    "Qwen25Config3B": ("Qwen2Config", _shape(36, 2048, 11008, 16, 2) | _TIED),
    "Qwen25Config7B": ("Qwen2Config7B", _LONG),
    "Qwen25Config14B": ("Qwen2Config", _shape(48, 5120, 13824, 40) | _LARGE_QWEN | _LONG),
    "Qwen25Config32B": ("Qwen2Config", _shape(64, 5120, 27648, 40) | _LARGE_QWEN | _LONG),
    "Qwen25Config72B": ("Qwen2Config72B", _LONG),
    "Qwen3Config": (
        "Qwen2Config",
        {
            "add_qkv_bias": False,
            "qk_layernorm": True,
            "kv_channels": 128,
            "num_query_groups": 8,
            "max_position_embeddings": 40960,
        },
    ),
    "Qwen3Config600M": ("Qwen3Config", _shape(28, 1024, 3072, 16) | _TIED),
    "Qwen3Config1P7B": ("Qwen3Config", _shape(28, 2048, 6144, 16) | _TIED),
    "Qwen3Config4B": ("Qwen3Config", _shape(36, 2560, 9728, 32) | _TIED),
    "Qwen3Config8B": ("Qwen3Config", _shape(36, 4096, 12288, 32)),
    "Qwen3Config14B": ("Qwen3Config", _shape(40, 5120, 17408, 40)),
    "Qwen3Config32B": ("Qwen3Config", _shape(64, 5120, 25600, 64)),
}
KNOWN_CLASSES = tuple(_CLASSES)
# The config classes of Llama 4 with its vision tower, each with the decoder's class that it takes by default.
VISION_CLASSES = {
    "Llama4OmniConfig": None,
    "Llama4ScoutExperts16Config": "Llama4Experts16Config",
    "Llama4MaverickExperts128Config": "Llama4Experts128Config",
}


def mixture_of(name: str) -> str | None:
    """Return the model type of a config class that has experts, or None for any other class."""
    model_types = {"Mixtral": "mixtral", "Llama4": "llama4_text"}
    return next(
        (model_type for start, model_type in model_types.items() if name in _CLASSES and name.startswith(start)), None
    )


def class_defaults(name: str) -> dict[str, Any]:
    parent, changes = _CLASSES[name]
    return (class_defaults(parent) if parent else COMMON_DEFAULTS) | changes
