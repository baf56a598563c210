"""The `trtllm` format: one file for each serving rank, from which TensorRT-LLM up to 1.2 builds its engines.

A pipeline stage's files are written together, so that each journal entry is read once at any TP.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantrun import __version__
from quantrun.formats.contents import Contents, Export, account_for_tensors, has_separate_head, without_unused
from quantrun.formats.modelopt import nvidia
from quantrun.formats.shards import Bundle, Piece, Shard
from quantrun.formats.trtllm.spec import TRTLLM_DECODERS, TRTLLM_LINEARS, TRTLLM_NORMS, TRTLLM_PARTS
from quantrun.models.architecture import read_numerics, sliding_window
from quantrun.models.headers import TensorSpec
from quantrun.models.side_files import is_tokenizer_file, side_files_in
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.quant.algorithms import GroupId
from quantrun.quant.schemes import Scheme


class Trtllm:
    def __init__(self, export: Export) -> None:
        self._casts = []
        if export.source.dtype == "float32":
            self._casts = [
                "unquantized tensors were cast from float32 to float16, as the engine's kernels take 16 bits"
            ]
            export = replace(export, source=replace(export.source, dtype="float16"))
        self._export, self._source, self._candidate = export, export.source, export.candidate
        self._architecture = export.source.architecture
        self._family = self._architecture.family
        self._tp = export.options.inference_tp
        self._reader = WeightReader(export.source)
        self._has_prequant_scale = has_prequant_scale(export)
        self._used: set[str] = set()

    def contents(self) -> Contents:
        accounting = account_for_tensors(self._export, self._reader)
        head = f"{self._family.head}.weight"
        pp = self._export.options.inference_pp
        depth = self._architecture.layers // pp
        shards = []
        for stage in range(pp):
            bundles = []
            if stage == 0:
                bundles.append(self._vocabulary("transformer.vocab_embedding.weight", self._source.embedding_tensor))
            for local in range(depth):
                bundles += self._layer(stage * depth + local, f"transformer.layers.{local}.")
            if stage == pp - 1:
                final_norm = self._read(f"{self._family.final_norm}.weight")
                bundles.append(Bundle.of({"transformer.ln_f.weight": final_norm}, self._tp))
                own_head = has_separate_head(self._source, accounting)
                bundles.append(self._vocabulary("lm_head.weight", head if own_head else self._source.embedding_tensor))
            shards.append(Shard([f"rank{stage * self._tp + rank}.safetensors" for rank in range(self._tp)], bundles))
        return Contents(
            shards,
            {"config.json": trtllm_config(self._export)},
            without_unused(accounting, self._used),
            self._casts,
            copies={"nemo_context" / name: file for name, file in self._nemo_context().items()},
        )

    def _nemo_context(self) -> dict[Path, Path]:
        """TensorRT-LLM's NeMo front end takes the tokenizer and the model's class from there."""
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
        """Split by rows, with zeros to make the ranks equal. The config keeps the true size."""
        self._used.add(stored)
        vocabulary, hidden = self._architecture.vocabulary, self._architecture.hidden
        share = -(-vocabulary // self._tp)

        def produce() -> Iterator[Piece]:
            for rank in range(self._tp):
                rows = range(vocabulary)[rank * share : (rank + 1) * share]
                yield from (Piece(name, chunk, rank) for chunk in self._reader.row_chunks(stored, rows))
                if len(rows) < share:
                    yield Piece(
                        name, torch.zeros(share - len(rows), hidden, dtype=torch_dtype(self._source.dtype)), rank
                    )

        return Bundle({name: TensorSpec(self._source.dtype, (share, hidden))}, produce)

    def _layer(self, layer: int, prefix: str) -> list[Bundle]:
        bundles = [self._group(GroupId(layer, group.name), prefix) for group in self._family.groups]
        small = {
            f"{prefix}{TRTLLM_NORMS[path]}.weight": self._read(self._family.module_name(layer, f"{path}.weight"))
            for path in self._family.head_norms
        }
        if self._candidate.kv_cache:
            key, value = (scale.float() for scale in self._export.cache_scales(layer))
            for kind, scale in {"k": key, "v": value, "kv": torch.maximum(key, value)}.items():
                small[f"{prefix}attention.{kind}_cache_scaling_factor"] = scale
        return [*bundles, Bundle.of(small, self._tp)]

    def _group(self, group_id: GroupId, prefix: str) -> Bundle:
        """A fused group's linears, with the norm before them."""
        group, recipe = self._family.group(group_id.group), self._candidate.recipes.get(group_id)
        scheme = recipe.scheme if recipe else None
        linears = {prefix + name: paths for name, paths in TRTLLM_LINEARS.items() if paths[0] in group.linears}
        norms = {f"{prefix}{TRTLLM_NORMS[group.fed_by]}.weight": group.fed_by} if group.fed_by in TRTLLM_NORMS else {}
        specs = dict.fromkeys(norms, TensorSpec(self._source.dtype, (self._architecture.hidden,)))
        for name, paths in linears.items():
            specs |= {f"{name}.{TRTLLM_PARTS[part]}": spec for part, spec in self._linear_specs(paths, scheme).items()}
        plain = [
            *(f"{norm}.weight" for norm in norms.values()),
            *(f"{path}.bias" for path in group.linears if path in self._architecture.biased),
            *(f"{path}.weight" for path in group.linears if not scheme),
        ]
        names = {path: self._family.module_name(group_id.layer, path) for path in plain}
        self._used.update(names.values())

        def produce() -> Iterator[Piece]:
            whole = {path: self._reader.read(name) for path, name in names.items()}
            if scheme:
                solved = self._export.journal.read(self._candidate.name, group_id)
                whole |= {path: tensor.to(whole[path].dtype) for path, tensor in solved.tensors.items()}
                for path, parts in nvidia.group_tensors(solved.linears, scheme):
                    whole |= {f"{path}.{part}": tensor for part, tensor in parts.items()}
            for rank in range(self._tp):
                yield from (Piece(name, whole[f"{norm}.weight"], rank) for name, norm in norms.items())
                for name, paths in linears.items():
                    for part, spec in self._linear_specs(paths, scheme).items():
                        for values in self._pieces(whole, paths, part, spec, rank):
                            yield Piece(f"{name}.{TRTLLM_PARTS[part]}", values, rank)

        return Bundle(specs, produce)

    def _linear_specs(self, paths: tuple[str, ...], scheme: Scheme | None) -> dict[str, TensorSpec]:
        slices = [self._architecture.rank_slice(path, self._tp, 0) for path in paths]
        shape, dtype = (sum(len(rows) for rows, _ in slices), len(slices[0][1])), self._source.dtype
        specs = nvidia.linear_specs(shape, scheme) if scheme else {"weight": TensorSpec(dtype, shape)}
        if scheme and nvidia.is_int4(scheme):
            specs["weight"] = replace(specs["weight"], dtype="int8")
        if scheme and scheme.weights.scale_format != "e4m3":  # Only NVFP4's scalars have no axis here.
            specs = {part: replace(spec, shape=spec.shape or (1,)) for part, spec in specs.items()}
        if scheme and self._has_prequant_scale:
            specs["pre_quant_scale"] = TensorSpec(dtype, shape[1:])
        if paths[0] in self._architecture.biased:
            specs["bias"] = TensorSpec(dtype, shape[:1])
        return specs

    def _pieces(
        self, whole: dict[str, torch.Tensor], paths: tuple[str, ...], part: str, spec: TensorSpec, rank: int
    ) -> Iterator[torch.Tensor]:
        """One rank's share of a stacked linear's tensor, as a run of rows from each member."""
        if part == "pre_quant_scale":
            yield torch.ones(spec.shape, dtype=torch_dtype(spec.dtype))
        elif (first := whole[f"{paths[0]}.{part}"]).dim() == 0:
            yield first.view(spec.shape)
        else:
            for path in paths:
                tensor, shape = whole[f"{path}.{part}"], self._architecture.linear_shapes()[path]
                # Packing and groups shorten an axis, and its share shrinks in proportion.
                own = zip(self._architecture.rank_slice(path, self._tp, rank), tensor.shape, shape, strict=False)
                index = tuple(slice(span.start * size // full, span.stop * size // full) for span, size, full in own)
                yield tensor[index].view(torch_dtype(spec.dtype))


def has_prequant_scale(export: Export) -> bool:
    """Such vectors are ones, as smoothing is folded. The engine's int8 and W4A8 layers do not load without them."""
    recipes = export.candidate.recipes.values()
    needed = any(recipe.scheme.name in ("int8", "w4a8") for recipe in recipes)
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
