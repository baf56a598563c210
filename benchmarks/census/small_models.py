"""A small random model of any of transformers' types, made by shrinking the type's default config."""

import copy
import inspect
import math
from typing import Any

import torch
import transformers
from transformers.models.auto import modeling_auto

VOCABULARY, LAYERS = 448, 4
_MOST_PARAMETERS = 100 * 10**6
_DEPTHS = "num_hidden_layers num_layers n_layer n_layers num_blocks decoder_layers encoder_layers num_decoder_layers"
# Each value, with the config keys that take it.
_SIZES = {
    1: "first_k_dense_replace n_shared_experts num_shared_experts n_group topk_group n_groups mamba_n_groups",
    2: "num_key_value_heads num_kv_heads num_experts_per_tok top_k_experts moe_topk moe_top_k moe_k depth "
    "linear_num_key_heads o_groups swa_num_key_value_heads",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "linear_num_value_heads linear_num_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    f"swa_num_attention_heads {_DEPTHS}",
    8: "sliding_window attention_chunk_size mamba_num_heads mamba_n_heads n_mamba_heads index_topk",
    16: "index_n_heads qk_rope_head_dim rotary_dim mamba_d_state ssm_state_size state_size chunk_size mamba_chunk_size",
    32: "head_dim d_kv d_head attention_head_dim kv_channels qk_nope_head_dim v_head_dim linear_key_head_dim "
    "linear_value_head_dim linear_head_dim index_head_dim mamba_head_dim mamba_d_head hidden_size_per_layer_input "
    "swa_head_dim hc_lowrank laurel_rank",
    64: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "moe_shared_expert_intermediate_size kv_lora_rank o_lora_rank share_expert_dim",
    96: "q_lora_rank",
    128: "hidden_size n_embd d_model emb_dim embed_dim embedding_size word_embed_proj_dim out_hidden_size dim "
    "projection_dim lru_width attention_hidden_size text_hidden_size mm_hidden_size embedding_dim output_dim "
    "projection_hidden_size projector_hidden_size",
    192: "intermediate_size ffn_dim n_inner d_ff d_inner dff ffn_hidden_size decoder_ffn_dim encoder_ffn_dim dim_ff "
    "intermediate_size_mlp dense_intermediate_size mlp_dim prefix_dense_intermediate_size",
    VOCABULARY: "vocab_size vocab_size_per_layer_input unpadded_vocab_size decoder_vocab_size text_vocab_size",
    512: "max_position_embeddings n_positions max_seq_len",
}
_SMALL = {key: size for size, keys in _SIZES.items() for key in keys.split()}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1, "decoder_start_token_id": 0}
# Settings that a config works out from the others, unless they are given.
_DERIVED = ("per_layer_config", "qk_head_dim", "transformers_version", "model_type", "_name_or_path")

_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_LOCAL = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 32, "indexer_budget": 8}
_NGRAMS = {"ple_layer_ids": [3], "ngram_vocab_size_base": 500, "split_ngram_parts": 4, "heads_per_ngram": 2}
_EXPERTS = {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2}
_IMAGE_CODES = {"vocabulary_map": {"<image>": VOCABULARY - 1, "<|extra_200|>": VOCABULARY - 2}}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


def _mrope(*sections: int, **others: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [*sections], **others}}


# What shrinking alone gets wrong or leaves switched off, by the model type of a config or of one of its parts.
_SETTINGS: dict[str, dict[str, Any]] = {
    **{name: {"head_dim": 32} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    **{f"{name}_text": _mrope(4, 6, 6) for name in ("qwen2_vl", "qwen2_5_vl", "paddleocr_vl", "glm4v", "glm_ocr")},
    **{f"{name}_text": _mrope(6, 5, 5) for name in ("qwen3_vl", "cosmos3_edge")},
    **{name: _HYBRID | _mrope(2, 1, 1, partial_rotary_factor=0.25) for name in ("qwen3_5_text", "qwen3_5_moe_text")},
    **dict.fromkeys(("chameleon", "emu3"), _IMAGE_CODES),
    **{name: {"attention_hidden_size": 256, "attention_head_dim": 64} for name in ("zamba", "zamba2")},
    "bailing_hybrid": {"n_group": 1, "num_experts": 16},
    **{
        f"{name}_omni{kind}_thinker": {"vision_start_token_id": VOCABULARY - 20}
        for name, kind in (("qwen2_5", ""), ("qwen3", "_moe"))
    },
    "qwen2_5_omni_text": _mrope(4, 6, 6),
    "bamba": {"attn_layer_indices": [1]},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_ocr2_text": {**_EXPERTS, "mlp_layer_types": ["dense", *["sparse"] * 3]},
    "deepseek_v2": _EXPERTS,
    "deepseek_v3": {"n_group": 2, "topk_method": "noaux_tc"},
    "deepseek_v4": {
        "num_key_value_heads": 1,
        "index_topk": 2,
        "swiglu_limit": 1.0,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
            "compressed_sparse_attention",
        ],
    },
    "diffusion_gemma_text": _GEMMA4_EXPERTS,
    "dots1": _EXPERTS,
    "ernie4_5_vl_moe_text": {**_mrope(6, 6, 4), "moe_intermediate_size": [64, 32]},
    "falcon_h1": {"mamba_d_ssm": 256},
    "gemma3n_text": {**_LOCAL, "num_kv_shared_layers": 2},
    "gemma4": {"vision_config": {}},
    "gemma4_text": {
        **_LOCAL,
        **_GEMMA4_EXPERTS,
        "enable_moe_block": True,
        "num_kv_shared_layers": 2,
        "attention_k_eq_v": True,
        "global_head_dim": 64,
        "use_bidirectional_attention": "vision",
        "final_logit_softcapping": 5.0,
    },
    "gemma4_unified_text": {"global_head_dim": 64},
    "glm4_moe": {"use_qk_norm": True, "attention_bias": True},
    "glm4v_moe_text": _mrope(2, 3, 3, partial_rotary_factor=0.5),
    "glm5_next_text": {
        "n_routed_experts": 8,
        "index_kpool": 4,
        "swiglu_limit": 1.0,
        "layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"],
        "indexer_types": ["full", "full", "shared", "full"],
    },
    "glm_moe_dsa": {"indexer_types": ["full", "shared", "shared", "full"]},
    "gpt_oss": {"swiglu_limit": 1.0},
    "granitemoehybrid": _HYBRID,
    "hunyuan_vl_text": {"head_dim": 32, **_mrope(4, 4, 4, 4)},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2},
    "kimi_linear": {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "minimax_m3_vl_text": {
        "layer_types": ["full_attention", *["minimax_m3_sparse"] * 3],
        "mlp_layer_types": ["dense", *["sparse"] * 3],
        "index_n_heads": 2,
        "index_block_size": 4,
        "index_topk_blocks": 2,
        "swiglu_limit": 1.0,
    },
    "mistral4": {"head_dim": 48, "rope_parameters": None},
    "molmo2_adapter": {"vision_feature_layer": [3, 1]},
    "muse_glimmer": {"out_hidden_size": 512},
    "nemotron": {"num_key_value_heads": 2},
    "nemotron_h": {"moe_latent_size": 64},
    "qwen3_vl_moe_text": {**_mrope(6, 5, 5), "moe_intermediate_size": 96},
    **{name: {"deepstack_visual_indexes": [0, 1]} for name in ("qwen3_vl_vision", "qwen3_vl_moe_vision")},
    "qwen4_exp_text": {**_INDEXER, **_NGRAMS, "indexer_compress_ratio": 4, "eos_token_id": 1, "ple_embed_dim": 128},
    "reformer": {"axial_pos_embds_dim": [64, 64], "axial_pos_shape": [16, 32]},
    "step3p5": {"sliding_window": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def model_types() -> dict[str, str]:
    """Return the class of every causal and image-text type. A type with both takes the one that sees images."""
    causal = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    return dict(sorted({**causal, **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES}.items()))


def small_model(model_type: str, **settings: Any) -> Any:
    """Build a model of this type, in float32, with no parameter left at its initial zero or one."""
    kind = getattr(transformers, model_types()[model_type])
    config = _shrunk(transformers.CONFIG_MAPPING[model_type], None, settings)
    if hasattr(config, "is_decoder") and model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config.is_decoder = True
    with torch.device("meta"):
        if kind._from_config(copy.deepcopy(config)).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("shrinking its config leaves it large")
    torch.manual_seed(0)
    return _randomized(kind._from_config(config, dtype=torch.float32).eval())


def _shrunk(kind: Any, default: Any, changes: dict[str, Any]) -> Any:
    changes = copy.deepcopy(_SETTINGS.get(kind.model_type, {}) | changes)
    default = default or kind()
    values = {key: value for key, value in default.to_dict().items() if key not in _DERIVED}
    depth = next((values[key] for key in _DEPTHS.split() if values.get(key)), None)
    settings = {}
    for key, value in values.items():
        part = vars(default).get(key) or (key in changes and key in kind.sub_configs and kind.sub_configs[key]())
        if isinstance(part, transformers.PreTrainedConfig):
            settings[key] = _shrunk(type(part), part, changes.get(key, {}))
        elif key in _SMALL and type(value) is int and value > 0:
            settings[key] = _SMALL[key]
        elif key in _TOKENS and value is not None:
            settings[key] = _TOKENS[key]
        elif key.endswith(("token_id", "token_index")) and type(value) is int and value >= VOCABULARY:
            settings[key] = VOCABULARY - 1 - len([name for name in settings if "token_i" in name])
        elif isinstance(value, list) and len(value) == depth:
            settings[key] = [_SMALL[key]] * LAYERS if key in _SMALL else _of_each_kind(value)
        elif key in inspect.signature(kind).parameters:
            settings[key] = value
    if settings.get("kv_lora_rank"):
        settings["num_key_value_heads"] = _SMALL["num_attention_heads"]
        settings |= {"head_dim": settings.get("qk_rope_head_dim")} if "head_dim" in settings else {}
    return kind(**settings | {key: value for key, value in changes.items() if key not in kind.sub_configs})


def _of_each_kind(by_layer: list[Any]) -> list[Any]:
    """Shorten a setting that has a value for each layer, so that its first few kinds all stay."""
    kinds = [value for place, value in enumerate(by_layer) if value not in by_layer[:place]]
    return (kinds * math.ceil(LAYERS / len(kinds)))[:LAYERS]


@torch.no_grad()
def _randomized(model: Any) -> Any:
    """Draw weights of a size at which every part shows in the output, and the model is not yet chaotic."""
    tables = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), _SMALL["num_experts"]).argsort()[:, : tensor.shape[1]])
        elif not tensor.is_floating_point() or not (tensor.requires_grad or name.endswith("bias")):
            continue
        elif id(tensor) in tables:
            tensor.normal_(std=0.2)
        elif tensor.dim() > 1:
            tensor.normal_(std=0.06)
        else:
            tensor.add_(torch.randn_like(tensor), alpha=0.1)
    return model
