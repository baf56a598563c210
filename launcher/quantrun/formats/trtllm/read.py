"""Reading the `trtllm` format as TensorRT-LLM does: the model that its config describes, and each rank's file."""

from pathlib import Path
from typing import Any

from quantrun.distributed.layout import tp_problem
from quantrun.formats.llama_like import CLASSES
from quantrun.formats.modelopt.read import nvidia_cache_format, nvidia_encodings
from quantrun.formats.trtllm.spec import TRTLLM_DECODERS
from quantrun.formats.verify.encoding import Encoding
from quantrun.formats.verify.files import Tensors, Unreadable, open_files
from quantrun.formats.verify.views import MatrixSlice, Module, View
from quantrun.models.architecture import Architecture

# What TensorRT-LLM computes with each name. These are not the writer's tables, so that a mistake in those is found.
# Its MLP is proj(activation(fc(x)) * gate(x)).
_LINEARS = {
    "attention.qkv": tuple(f"self_attn.{name}_proj" for name in "qkv"),
    "attention.dense": ("self_attn.o_proj",),
    **{f"mlp.{name}": (f"mlp.{role}_proj",) for name, role in (("fc", "gate"), ("gate", "up"), ("proj", "down"))},
}
_NORMS = {
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "post_layernorm",
    **{f"self_attn.{name}_norm": f"attention.{name}_layernorm" for name in "qk"},
}
_PARTS = {
    "weight_scale": "weights_scaling_factor",
    "weight_scale_2": "weights_scaling_factor_2",
    "input_scale": "activation_scaling_factor",
    "pre_quant_scale": "prequant_scaling_factor",
}


def trtllm_as_hub_config(config: dict[str, Any]) -> dict[str, Any]:
    """Translate a `trtllm` config into a Hugging Face one, with TensorRT-LLM's defaults for missing keys."""
    by_class = {CLASSES[model_type]: model_type for model_type in TRTLLM_DECODERS}
    model_type = by_class.get(config["architecture"], config["architecture"])
    return {
        **config,
        "model_type": model_type,
        "head_dim": config.get("head_size"),
        "attention_bias": config.get("attn_bias", TRTLLM_DECODERS.get(model_type) == "qwen"),
        "rope_theta": config.get("rotary_base"),
        "rope_scaling": config.get("rotary_scaling"),
        "rms_norm_eps": config.get("norm_epsilon", 1e-5),
        "max_position_embeddings": config.get("max_position_embeddings") or 1,
    }


def open_ranks(folder: Path, config: dict[str, Any]) -> list[Tensors]:
    """Open the file of each serving rank, in rank order."""
    mapping = config.get("mapping") or {}
    ranks = mapping.get("tp_size", 1) * mapping.get("pp_size", 1)
    if mapping.get("world_size", 1) != ranks or (folder / f"rank{ranks}.safetensors").exists():
        raise Unreadable("config.json", "has a mapping that does not fit the rank files")
    return [open_files([file], file.name) for file in (folder / f"rank{rank}.safetensors" for rank in range(ranks))]


def trtllm_views(ranks: list[Tensors], config: dict[str, Any], architecture: Architecture) -> list[View]:
    """Return a view of each serving rank's file: which slices of the model it should hold, under which names."""
    tp = (config.get("mapping") or {}).get("tp_size", 1)
    pp, described = len(ranks) // tp, architecture.by_layer[0]
    if problem := tp_problem(tp, architecture):
        raise Unreadable("config.json", f"has a tp_size that {problem}")
    if architecture.layers % pp:
        raise Unreadable("config.json", f"has a pp_size that does not divide its {architecture.layers} layers")
    quantization = config.get("quantization") or {}
    encoding, depth = nvidia_encodings(quantization, for_engine=True), architecture.layers // pp

    def view(tensors: Tensors, pp_rank: int, tp_rank: int) -> View:
        def table(name: str, table_encoding: Encoding, is_split: bool) -> MatrixSlice:
            rows_per_rank = -(-architecture.vocabulary // (tp if is_split else 1))
            module = Module(tensors, name, table_encoding, (rows_per_rank, architecture.hidden), renamed=_PARTS)
            rows = range(architecture.vocabulary)[tp_rank * rows_per_rank * is_split :][:rows_per_rank]
            return MatrixSlice(module, rows, range(module.shape[1]))

        layers = range(pp_rank * depth, (pp_rank + 1) * depth)
        matrices, norms, caches = {}, {}, {}
        if pp_rank == 0:
            is_split = bool(config.get("use_parallel_embedding"))
            matrices[architecture.embedding] = table("transformer.vocab_embedding", Encoding(), is_split)
        if pp_rank == pp - 1:
            norms[architecture.final_norm] = "transformer.ln_f.weight", architecture.hidden
            if not config.get("share_embedding_table"):
                matrices[architecture.head] = table("lm_head", encoding("lm_head"), is_split=True)
        for local_layer, layer in enumerate(layers):
            prefix = f"transformer.layers.{local_layer}."
            for path, width in described.norms.items():
                norms[architecture.module_name(layer, path)] = f"{prefix}{_NORMS[path]}.weight", width
            for name, paths in _LINEARS.items():
                slices = [described.rank_slice(path, tp, tp_rank) for path in paths]
                shape = sum(len(rows) for rows, _ in slices), len(slices[0][1])
                has_bias = paths[0] in described.biased
                module = Module(tensors, prefix + name, encoding(prefix + name), shape, has_bias, _PARTS)
                first_row = 0
                for path, (rows, columns) in zip(paths, slices, strict=True):
                    matrices[architecture.module_name(layer, path)] = MatrixSlice(module, rows, columns, first_row)
                    first_row += len(rows)
            if nvidia_cache_format(quantization):
                caches[layer] = f"{prefix}attention.kv_cache_scaling_factor"
        separate = frozenset(name.replace(".kv_cache", f".{kind}_cache") for name in caches.values() for kind in "kv")
        return View(
            tensors,
            layers,
            matrices,
            norms,
            {layer: [(name,)] for layer, name in caches.items()},
            separate,
            cache_format=nvidia_cache_format(quantization),
        )

    return [view(tensors, *divmod(rank, tp)) for rank, tensors in enumerate(ranks)]
