"""config.json of a `trtllm` checkpoint."""

from typing import Any

from quantrun import __version__
from quantrun.exporters import nvidia
from quantrun.exporters.contents import Export
from quantrun.schemes import scheme_name
from quantrun.sources.numerics import read_numerics, sliding_window
from quantrun.trtllm_names import TRTLLM_DECODERS, TRTLLM_LINEARS


def has_prequant_scale(export: Export) -> bool:
    """Such vectors are ones, as smoothing is folded. The engine's int8 and W4A8 layers do not load without them."""
    recipes = export.candidate.recipes.values()
    needed = any(scheme_name(recipe.scheme) in ("int8", "w4a8") for recipe in recipes)
    return needed or any(nvidia.is_int4(recipe.scheme) and recipe.smoothing for recipe in recipes)


def trtllm_config(export: Export) -> dict[str, Any]:
    source, architecture = export.source, export.source.architecture
    tp, pp = export.options.inference_tp, export.options.inference_pp
    numerics, decoder = read_numerics(source.config), TRTLLM_DECODERS[architecture.family.name]
    scaling = numerics.rope_scaling
    # No key states a sliding window, and beyond it the engine would attend to more than the model does.
    positions = min(filter(None, [architecture.max_positions, sliding_window(source.config)]), default=None)
    config = {
        "producer": {"name": "quantrun", "version": __version__},
        "architecture": architecture.family.architecture,
        "decoder": decoder,
        "dtype": source.dtype,
        "logits_dtype": "float16" if source.dtype == "bfloat16" else source.dtype,
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "hidden_size": architecture.hidden,
        "head_size": architecture.head_dim,
        "intermediate_size": architecture.intermediate,
        "vocab_size": architecture.vocabulary,
        "max_position_embeddings": positions,
        "hidden_act": numerics.activation,
        "norm_epsilon": numerics.norm_epsilon,
        "rmsnorm": True,
        "bias": "self_attn.o_proj" in architecture.biased,
        "attn_bias": "self_attn.q_proj" in architecture.biased,
        "mlp_bias": "mlp.up_proj" in architecture.biased,
        "lm_head_bias": False,
        "residual_mlp": False,
        "position_embedding_type": "rope_gpt_neox",
        "rotary_pct": 1.0,
        "rotary_base": numerics.rope_base,
        # Older readers look for the kind under "type".
        "rotary_scaling": {**scaling, "type": scaling["rope_type"]} if scaling else None,
        "use_parallel_embedding": True,
        "embedding_sharding_dim": 0,
        "share_embedding_table": False,
        "mapping": {"world_size": tp * pp, "tp_size": tp, "pp_size": pp},
        "quantization": _quantization(export),
    }
    if decoder == "qwen":
        config |= {
            "qwen_type": architecture.family.name,
            "seq_length": positions,
            "use_logn_attn": False,
        }
    return config


def _quantization(export: Export) -> dict[str, Any]:
    candidate, architecture = export.candidate, export.source.architecture
    quantization: dict[str, Any] = {"quant_algo": None, "kv_cache_quant_algo": nvidia.kv_cache_algo(candidate.kv_cache)}
    if candidate.schemes:
        # Each stage counts its layers from zero, and all stages leave out the same.
        excluded = [
            f"transformer.layers.{group.layer}.{name}"
            for group in export.unquantized_groups()
            for name, paths in TRTLLM_LINEARS.items()
            if group.layer < architecture.layers // export.options.inference_pp
            and paths[0] in architecture.family.group(group.group).linears
        ]
        quantization |= nvidia.settings(candidate.schemes[0], has_prequant_scale(export))
        quantization["exclude_modules"] = ["lm_head", *excluded]
    return quantization
