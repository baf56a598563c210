"""The base of the writers whose checkpoint is a Hugging Face folder: `hf`, `modelopt`, `gptq` and `torchao`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from quantrun.formats.contents import Accounting, Contents, Export, account_for_tensors, has_separate_head
from quantrun.formats.shards import Bundle, Piece, Shard, fill_files
from quantrun.models.architecture import text_config
from quantrun.models.headers import TensorSpec
from quantrun.models.weights import WeightReader
from quantrun.quant.algorithms import KV_CACHE, GroupId
from quantrun.quant.schemes import Scheme
from quantrun.quant.tensors import QuantizedLinear, joined


class HubStyle(ABC):
    """Lays out a checkpoint under the source's tensor names.

    A subclass says how its format stores a linear and KV scales, and how its config describes them.
    """

    def __init__(self, export: Export) -> None:
        self.export, self.source, self.candidate = export, export.source, export.candidate
        self.architecture = export.source.architecture
        self.family = self.architecture.family

    @abstractmethod
    def linear_specs(self, path: str, scheme: Scheme) -> dict[str, TensorSpec]:
        """Declare the dtype and shape of each tensor of a quantized linear, keyed by the last part of its name."""

    @abstractmethod
    def group_tensors(
        self, linears: dict[str, QuantizedLinear], scheme: Scheme
    ) -> Iterable[tuple[str, dict[str, torch.Tensor]]]:
        """Yield the path of each linear of a fused group, with the tensors that `linear_specs` declares."""

    @abstractmethod
    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        """Return the format's JSON files by name, given the config of the unquantized model."""

    def cache_tensors(self, key_scale: torch.Tensor, value_scale: torch.Tensor) -> dict[str, torch.Tensor]:
        """Return a layer's KV scales as the format stores them, keyed by their paths within the layer."""
        attention = self.family.cache_owner
        return {f"{attention}.k_scale": key_scale, f"{attention}.v_scale": value_scale}

    def casts(self) -> list[str]:
        """Return sentences on values that the format cannot hold exactly."""
        return []

    def metadata(self) -> dict[str, str]:
        """Return the metadata for the header of every shard."""
        return {}

    def contents(self) -> Contents:
        reader = WeightReader(self.source)
        accounting = account_for_tensors(self.export, reader)
        # The source's tensors that make up each of the checkpoint's.
        copies = {name: [name] for name in accounting.copied}
        for group in self.architecture.group_ids():
            for kind in ("weight", "bias") if self.family.group(group.group).joined_as else ():
                parts = [f"{name}.{kind}" for name in self.family.linear_names(group)]
                # Smoothing may have changed one part of a joined bias, so `_group_bundle` writes a quantized group's.
                found = [copies.pop(part)[0] for part in parts if part in copies]
                if found and group not in self.candidate.recipes:
                    copies[f"{self.family.stored_names(group)[0]}.{kind}"] = found
        stacks = list(self._stacked_experts(reader, copies))
        bundles = [*(_copy_of(reader, name, parts) for name, parts in copies.items()), *stacks]
        for entry in self.candidate.entries(self.architecture.layers):
            bundles.append(self._cache_bundle(entry) if entry.group == KV_CACHE else self._group_bundle(entry))
        if self.family.is_transposed:
            bundles = [_transposed(bundle, self.family.is_stored_transposed) for bundle in bundles]
        metadata = self.metadata()
        shards = [replace(shard, metadata=metadata) for shard in _fill_shards(bundles, self.export.options.shard_size)]
        documents = {**_index(shards), **self.documents(self._plain_config(accounting))}
        return Contents(shards, documents, accounting, self.casts())

    def _stacked_experts(self, reader: WeightReader, copies: dict[str, list[str]]) -> Iterator[Bundle]:
        """Stack Llama 4's unquantized experts as in its release, and remove them from `copies`.

        Loaders take unquantized experts of this family in no other form.
        """
        kind, stacks = self.family.experts, defaultdict[str, list[list[str]]](list)
        for group_id in self.export.unquantized_groups():
            if kind and kind.is_transposed and (group := self.family.group(group_id.group)).expert is not None:
                path = f"{kind.block}.experts.{'down_proj' if group.split == 'row' else 'gate_up_proj'}"
                parts = [copies.pop(f"{name}.weight")[0] for name in self.family.linear_names(group_id)]
                stacks[self.family.module_name(group_id.layer, path)].append(parts)
        return (_stack_of(reader, name, experts) for name, experts in stacks.items())

    def _group_bundle(self, group: GroupId) -> Bundle:
        """Bundle a quantized group's linears with the norms and biases that smoothing changed."""
        journal, scheme = self.export.journal, self.candidate.recipes[group].scheme
        prefix = self.family.module_name(group.layer, "")
        smoothed = journal.tensor_shapes(self.candidate.name, group)
        joined_as = self.family.group(group.group).joined_as
        paths = self.family.group(group.group).linears
        biases = [f"{path}.bias" for path in paths if joined_as and self.architecture.has_bias(path)]
        shapes = {path: shape for path, shape in smoothed.items() if path not in biases}
        shapes |= {f"{joined_as}.bias": self.architecture.stored_shape(joined_as)[:1]} if biases else {}
        specs = {prefix + path: TensorSpec(self.source.dtype, shape) for path, shape in shapes.items()}
        for path in [joined_as] if joined_as else paths:
            specs |= {f"{prefix}{path}.{part}": spec for part, spec in self.linear_specs(path, scheme).items()}

        def produce() -> Iterator[Piece]:
            solved = journal.read(self.candidate.name, group)
            yield from (Piece(prefix + path, tensor) for path, tensor in solved.tensors.items() if path not in biases)
            for path in biases:
                bias = solved.tensors[path] if path in smoothed else WeightReader(self.source).read(prefix + path)
                yield Piece(f"{prefix}{joined_as}.bias", bias)
            linears = solved.linears
            if joined_as:
                linears = {joined_as: joined([linears[path] for path in paths], scheme.weights.granularity == "tensor")}
            for path, parts in self.group_tensors(linears, scheme):
                yield from (Piece(f"{prefix}{path}.{part}", tensor) for part, tensor in parts.items())

        return Bundle(specs, produce)

    def _cache_bundle(self, entry: GroupId) -> Bundle:
        tensors = self.cache_tensors(*self.export.cache_scales(entry.layer))
        return Bundle.of({self.family.module_name(entry.layer, path): scale for path, scale in tensors.items()})

    def _plain_config(self, accounting: Accounting) -> dict[str, Any]:
        """Return the checkpoint's config.json, still without the format's quantization settings."""
        source = self.source
        classes = {} if self.family.is_generic else {"architectures": [self.family.architecture]}
        config = {**source.config, **classes, "dtype": source.dtype}
        config.pop("transformers_weights", None)
        if self.export.target.keeps_transformers_out:
            # transformers raises on a value that is no file's name, and prints it. No engine reads the key.
            engines = " or ".join(self.export.target.engines)
            config["transformers_weights"] = (
                f"none, as transformers would misread this checkpoint. Load it in {engines}"
            )
        if "torch_dtype" in config:
            config["torch_dtype"] = source.dtype
        for part in ("text_config", "vision_config"):
            if isinstance(subconfig := config.get(part), dict):
                config[part] = subconfig | {key: source.dtype for key in ("dtype", "torch_dtype") if subconfig.get(key)}
        if self.architecture.tied and has_separate_head(source, accounting):
            # vLLM would go by the flag and drop the head that transformers uses.
            config["tie_word_embeddings"] = text_config(config)["tie_word_embeddings"] = False
        return config

    def linears_by_scheme(self) -> dict[Scheme, list[str]]:
        """Return the stored names of the quantized linears, by scheme."""
        linears: dict[Scheme, list[str]] = {}
        for group, recipe in self.candidate.recipes.items():
            linears.setdefault(recipe.scheme, []).extend(self.family.stored_names(group))
        return linears


def _copy_of(reader: WeightReader, name: str, parts: list[str]) -> Bundle:
    """Bundle an unquantized tensor, made of the source's `parts` joined by rows."""
    source = reader.source
    stored = source.tensors[parts[0]]
    shape = stored.shape and (sum(source.tensors[part].shape[0] for part in parts), *stored.shape[1:])
    spec = TensorSpec(source.dtype if "float" in stored.dtype else stored.dtype, shape)
    # Servers look for a tied matrix under the embedding's name.
    target = f"{source.architecture.family.embedding}.weight" if name == source.embedding_tensor else name
    return Bundle({target: spec}, lambda: (Piece(target, chunk) for part in parts for chunk in reader.row_chunks(part)))


def _stack_of(reader: WeightReader, name: str, experts: list[list[str]]) -> Bundle:
    """Bundle experts as one [experts, inputs, outputs] tensor. Each expert is a list of the weights to join."""
    outputs, inputs = reader.source.tensors[experts[0][0]].shape
    spec = TensorSpec(reader.source.dtype, (len(experts), inputs, outputs * len(experts[0])))
    return Bundle(
        {name: spec}, lambda: (Piece(name, torch.cat(list(map(reader.read, parts))).T[None]) for parts in experts)
    )


def _transposed(bundle: Bundle, is_chosen: Callable[[str], bool]) -> Bundle:
    """Transpose the bundle's chosen tensors, for a family whose linears are Conv1D.

    Loaders transpose a tensor named `weight` back, and take packed weights and scales as they are.
    """

    def produce() -> Iterator[Piece]:
        for name, pieces in groupby(bundle.produce(), key=lambda piece: piece.name):
            if is_chosen(name):
                yield Piece(name, torch.cat([piece.values for piece in pieces]).T)
            else:
                yield from pieces

    specs = {
        name: replace(spec, shape=spec.shape[::-1]) if is_chosen(name) else spec for name, spec in bundle.specs.items()
    }
    return Bundle(specs, produce)


def _fill_shards(bundles: Iterable[Bundle], shard_bytes: int) -> list[Shard]:
    shards = fill_files(bundles, shard_bytes)
    if len(shards) == 1:
        return [Shard(["model.safetensors"], shards[0])]
    return [Shard([f"model-{n:05d}-of-{len(shards):05d}.safetensors"], shard) for n, shard in enumerate(shards, 1)]


def _index(shards: list[Shard]) -> dict[str, Any]:
    if len(shards) == 1:
        return {}
    weight_map = dict(sorted((tensor, shard.files[0]) for shard in shards for tensor in shard.specs))
    total = sum(shard.bytes for shard in shards)
    return {"model.safetensors.index.json": {"metadata": {"total_size": total}, "weight_map": weight_map}}
