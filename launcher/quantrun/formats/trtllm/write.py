"""Writing the `trtllm` format: one file for each serving rank, from which TensorRT-LLM up to 1.2 builds its engines.

A pipeline stage's files are written together, so that each journal entry is read once at any TP.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantrun import __version__
from quantrun.formats.contents import Contents, Export, account_for_tensors, has_separate_head, without_unused
from quantrun.formats.llama_like import CLASSES, decoder_sizes, head_norms
from quantrun.formats.modelopt import nvidia
from quantrun.formats.shards import Bundle, Piece, Shard, Shards
from quantrun.formats.trtllm.spec import TRTLLM_DECODERS
from quantrun.models.configs import read_numerics, sliding_window
from quantrun.models.side_files import is_tokenizer_file, side_files_in
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.quant.algorithms import GroupId
from quantrun.quant.schemes import Scheme
from quantrun.store.tensor_files import TensorSpec

# Each engine linear, with the source's linears that it stacks. `fc` is the gate, and `gate` is the up projection.
_LINEARS = {
    "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention.dense": ("self_attn.o_proj",),
    "mlp.fc": ("mlp.gate_proj",),
    "mlp.gate": ("mlp.up_proj",),
    "mlp.proj": ("mlp.down_proj",),
}
_NORMS = {
    "input_layernorm": "input_layernorm",
    "post_attention_layernorm": "post_layernorm",
    "self_attn.q_norm": "attention.q_layernorm",
    "self_attn.k_norm": "attention.k_layernorm",
}
# The engine's names for a linear's tensors, keyed by their names in the `modelopt` format.
_PARTS = {
    "weight": "weight",
    "bias": "bias",
    "weight_scale": "weights_scaling_factor",
    "weight_scale_2": "weights_scaling_factor_2",
    "input_scale": "activation_scaling_factor",
    "pre_quant_scale": "prequant_scaling_factor",
}


class Trtllm:
    """The writer of the `trtllm` format. Each pipeline stage is a `Shard`, with a file for each TP rank."""

    def __init__(self, export: Export) -> None:
        self._casts = []
        if export.source.dtype == "float32":
            self._casts = [
                "unquantized tensors were cast from float32 to float16, as the engine's kernels take 16 bits"
            ]
            export = replace(export, source=replace(export.source, dtype="float16"))
        self._export, self._source, self._candidate = export, export.source, export.candidate
        self._architecture = export.source.architecture
        # All layers of these model types are alike.
        self._described = self._architecture.by_layer[0]
        self._tp = export.options.inference_tp
        self._reader = WeightReader(export.source, has_one_dtype=True)
        self._has_prequant_scale = has_prequant_scale(export)
        # The source's unquantized tensors that the checkpoint takes. It has no place for the others.
        self._used: set[str] = set()

    def contents(self) -> Contents:
        accounting = account_for_tensors(self._export, self._reader)
        head = f"{self._architecture.head}.weight"
        pp = self._export.options.inference_pp
        depth = self._architecture.layers // pp
        shards = []
        for pp_rank in range(pp):
            bundles = []
            if pp_rank == 0:
                bundles.append(self._vocabulary("transformer.vocab_embedding.weight", self._source.embedding_tensor))
            for local_layer in range(depth):
                bundles += self._layer(pp_rank * depth + local_layer, f"transformer.layers.{local_layer}.")
            if pp_rank == pp - 1:
                final_norm = self._read(f"{self._architecture.final_norm}.weight")
                bundles.append(Bundle.of({"transformer.ln_f.weight": final_norm}, self._tp))
                is_untied = has_separate_head(self._source, accounting)
                bundles.append(self._vocabulary("lm_head.weight", head if is_untied else self._source.embedding_tensor))
            shards.append(
                Shard([f"rank{pp_rank * self._tp + tp_rank}.safetensors" for tp_rank in range(self._tp)], bundles)
            )
        return Contents(
            Shards(shards),
            {"config.json": trtllm_config(self._export)},
            without_unused(accounting, self._used),
            self._casts,
            copies={"nemo_context" / name: file for name, file in self._nemo_context().items()},
        )

    def _nemo_context(self) -> dict[Path, Path]:
        """Return the files of a NeMo source's context folder by relative path, with the tokenizer that the job used.

        TensorRT-LLM's NeMo front end takes the tokenizer and the model's class from there.
        """
        context, tokenizer = self._source.nemo_context, self._source.tokenizer_folder
        if context is None:
            return {}
        files = {file.relative_to(context): file for file in sorted(context.rglob("*")) if file.is_file()}
        if tokenizer.is_relative_to(self._source.folder):
            return files
        given = {
            "nemo_tokenizer" / name: file for name, file in side_files_in(tokenizer).items() if is_tokenizer_file(name)
        }
        return {name: file for name, file in files.items() if name.parts[0] != "nemo_tokenizer"} | given

    def _read(self, name: str) -> torch.Tensor:
        self._used.add(name)
        return self._reader.read(name)

    def _vocabulary(self, name: str, stored: str) -> Bundle:
        """Bundle the embedding or the head, split by rows among the TP ranks.

        Rows of zeros pad the slices to one size. The config keeps the true size of the vocabulary.
        """
        self._used.add(stored)
        vocabulary, hidden = self._architecture.vocabulary, self._architecture.hidden
        rows_per_rank = -(-vocabulary // self._tp)

        def produce() -> Iterator[Piece]:
            for tp_rank in range(self._tp):
                rows = range(vocabulary)[tp_rank * rows_per_rank : (tp_rank + 1) * rows_per_rank]
                yield from (Piece(name, chunk, tp_rank) for chunk in self._reader.row_chunks(stored, rows))
                if len(rows) < rows_per_rank:
                    padding = torch.zeros(rows_per_rank - len(rows), hidden, dtype=torch_dtype(self._source.dtype))
                    yield Piece(name, padding, tp_rank)

        return Bundle({name: TensorSpec(self._source.dtype, (rows_per_rank, hidden))}, produce, is_streamed=True)

    def _layer(self, layer: int, prefix: str) -> list[Bundle]:
        bundles = [self._group(GroupId(layer, group.name), prefix) for group in self._described.groups]
        small = {
            f"{prefix}{_NORMS[path]}.weight": self._read(self._architecture.module_name(layer, f"{path}.weight"))
            for path in head_norms(self._architecture)
        }
        if self._candidate.kv_cache:
            key, value = (scale.float() for scale in self._export.cache_scales(layer))
            for kind, scale in {"k": key, "v": value, "kv": torch.maximum(key, value)}.items():
                small[f"{prefix}attention.{kind}_cache_scaling_factor"] = scale
        return [*bundles, Bundle.of(small, self._tp)]

    def _group(self, group_id: GroupId, prefix: str) -> Bundle:
        """Bundle a fused group's linears, with the norm before them."""
        group, recipe = self._architecture.group(group_id), self._candidate.recipes.get(group_id)
        scheme = recipe.scheme if recipe else None
        linears = {prefix + name: paths for name, paths in _LINEARS.items() if paths[0] in group.linears}
        norms = {f"{prefix}{_NORMS[group.fed_by]}.weight": group.fed_by} if group.fed_by in _NORMS else {}
        specs = dict.fromkeys(norms, TensorSpec(self._source.dtype, (self._architecture.hidden,)))
        for name, paths in linears.items():
            specs |= {f"{name}.{_PARTS[part]}": spec for part, spec in self._linear_specs(paths, scheme).items()}
        plain = [
            *(f"{norm}.weight" for norm in norms.values()),
            *(f"{path}.bias" for path in group.linears if path in self._described.biased),
            *(f"{path}.weight" for path in group.linears if not scheme),
        ]
        names = {path: self._architecture.module_name(group_id.layer, path) for path in plain}
        self._used.update(names.values())

        def produce() -> Iterator[Piece]:
            whole = {path: self._reader.read(name) for path, name in names.items()}
            if scheme:
                solved = self._export.journal.read(self._candidate.name, group_id)
                whole |= {path: tensor.to(whole[path].dtype) for path, tensor in solved.tensors.items()}
                for path, parts in nvidia.group_tensors(solved.linears, scheme):
                    whole |= {f"{path}.{part}": tensor for part, tensor in parts.items()}
            for tp_rank in range(self._tp):
                yield from (Piece(name, whole[f"{norm}.weight"], tp_rank) for name, norm in norms.items())
                for name, paths in linears.items():
                    for part, spec in self._linear_specs(paths, scheme).items():
                        for values in self._pieces(whole, paths, part, spec, tp_rank):
                            yield Piece(f"{name}.{_PARTS[part]}", values, tp_rank)

        return Bundle(specs, produce)

    def _linear_specs(self, paths: tuple[str, ...], scheme: Scheme | None) -> dict[str, TensorSpec]:
        """Declare one TP rank's tensors of the engine linear that stacks `paths`, under `modelopt`'s names."""
        slices = [self._described.rank_slice(path, self._tp, 0) for path in paths]
        shape, dtype = (sum(len(rows) for rows, _ in slices), len(slices[0][1])), self._source.dtype
        specs = nvidia.linear_specs(shape, scheme) if scheme else {"weight": TensorSpec(dtype, shape)}
        if scheme and nvidia.is_int4(scheme):
            specs["weight"] = replace(specs["weight"], dtype="int8")
        if scheme and scheme.weights.scale_format != "e4m3":  # Only NVFP4's scalars have no axis here.
            specs = {part: replace(spec, shape=spec.shape or (1,)) for part, spec in specs.items()}
        if scheme and self._has_prequant_scale:
            specs["pre_quant_scale"] = TensorSpec(dtype, shape[1:])
        if paths[0] in self._described.biased:
            specs["bias"] = TensorSpec(dtype, shape[:1])
        return specs

    def _pieces(
        self, whole: dict[str, torch.Tensor], paths: tuple[str, ...], part: str, spec: TensorSpec, tp_rank: int
    ) -> Iterator[torch.Tensor]:
        """Yield one TP rank's slice of a stacked linear's tensor, as the rows from each member in turn."""
        if part == "pre_quant_scale":
            yield torch.ones(spec.shape, dtype=torch_dtype(spec.dtype))
        elif (first := whole[f"{paths[0]}.{part}"]).dim() == 0:
            yield first.view(spec.shape)
        else:
            for path in paths:
                tensor, shape = whole[f"{path}.{part}"], self._described.linear_shapes()[path]
                # Packing and groups shorten an axis, and the rank's slice of it shrinks in proportion.
                axes = zip(self._described.rank_slice(path, self._tp, tp_rank), tensor.shape, shape, strict=False)
                index = tuple(slice(span.start * size // full, span.stop * size // full) for span, size, full in axes)
                yield tensor[index].view(torch_dtype(spec.dtype))


def has_prequant_scale(export: Export) -> bool:
    """Whether the quantized linears get a `prequant_scaling_factor`.

    It is all ones, since smoothing is folded into the weights, but the engine's int8 and W4A8 layers do not load
    without it.
    """
    recipes = export.candidate.recipes.values()
    needed = any(recipe.scheme.name in ("int8", "w4a8") for recipe in recipes)
    return needed or any(nvidia.is_int4(recipe.scheme) and recipe.smoothing for recipe in recipes)


def trtllm_config(export: Export) -> dict[str, Any]:
    """Build the checkpoint's config.json."""
    source, architecture = export.source, export.source.architecture
    tp, pp = export.options.inference_tp, export.options.inference_pp
    numerics, decoder = read_numerics(source.config), TRTLLM_DECODERS[architecture.model_type]
    scaling, sizes, biased = (
        numerics.rope_scaling,
        decoder_sizes(source.config, architecture),
        architecture.by_layer[0].biased,
    )
    # No key states a sliding window, and beyond it the engine would attend to more than the model does.
    positions = min(filter(None, [architecture.max_positions, sliding_window(source.config)]), default=None)
    config = {
        "producer": {"name": "quantrun", "version": __version__},
        "architecture": CLASSES[architecture.model_type],
        "decoder": decoder,
        "dtype": source.dtype,
        "logits_dtype": "float16" if source.dtype == "bfloat16" else source.dtype,
        "num_hidden_layers": architecture.layers,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": sizes["num_key_value_heads"],
        "hidden_size": architecture.hidden,
        "head_size": sizes["head_dim"],
        "intermediate_size": sizes["intermediate_size"],
        "vocab_size": architecture.vocabulary,
        "max_position_embeddings": positions,
        "hidden_act": numerics.activation,
        "norm_epsilon": numerics.norm_epsilon,
        "rmsnorm": True,
        "bias": "self_attn.o_proj" in biased,
        "attn_bias": "self_attn.q_proj" in biased,
        "mlp_bias": "mlp.up_proj" in biased,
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
            "qwen_type": architecture.model_type,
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
            for name, paths in _LINEARS.items()
            if group.layer < architecture.layers // export.options.inference_pp
            and paths[0] in architecture.group(group).linears
        ]
        quantization |= nvidia.settings(candidate.schemes[0], has_prequant_scale(export))
        quantization["exclude_modules"] = ["lm_head", *excluded]
    return quantization
