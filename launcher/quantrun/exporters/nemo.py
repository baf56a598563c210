"""The `nemo` format: a NeMo 2 checkpoint, with decoded weights and the amax that gives back their codes.

modelopt 0.37, which NeMo 2.7 has, and 0.49 cannot read each other's module states, and want other keys for
`linear_fc1`. So a quantized checkpoint has two indexes of the same tensors: `weights/` and `megatron/`.
"""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from quantrun.exporters.contents import Contents, Export
from quantrun.exporters.distcp import DistributedWeights, IndexPlan, Placement, saved
from quantrun.exporters.nemo_context import context_documents, place_in_context
from quantrun.exporters.nemo_quantizers import (
    Quantizers,
    amax_buffer_shape,
    amax_of,
    model_state,
    module_state,
    weight_quantizers,
)
from quantrun.exporters.shards import Bundle, Piece
from quantrun.exporters.unquantized import account_for_tensors, without_unused
from quantrun.families import KV_CACHE, GroupId, LinearGroup
from quantrun.planning.nemo_limits import has_scales_in_rank_order
from quantrun.quantized import QuantizedLinear
from quantrun.schemes import Scheme
from quantrun.sources.headers import TensorSpec
from quantrun.sources.nemo import names
from quantrun.sources.weights import WeightReader, torch_dtype

_ONE_AMAX = TensorSpec("float32", (1,))
# The gate and the up projection are written apart, as `weight_w` and `weight_v`. NeMo's index joins them.
_HALVES = ("_w", "_v")


class Nemo:
    def __init__(self, export: Export) -> None:
        self._export, self._source, self._candidate = export, export.source, export.candidate
        self._architecture = export.source.architecture
        self._family, self._tp = self._architecture.family, export.options.nemo_tp
        self._reader = WeightReader(export.source)
        # Megatron stacks the layers of a model under one key, unless modelopt has converted it.
        self._is_quantized = bool(self._candidate.recipes or self._candidate.kv_cache)
        self._used: set[str] = set()

    def contents(self) -> Contents:
        accounting, head = account_for_tensors(self._export, self._reader), f"{self._family.head}.weight"
        own_head = head in accounting.copied and head != self._source.embedding_tensor
        bundles = [self._copy(f"{names.EMBEDDING}.weight", self._source.embedding_tensor)]
        for layer in range(self._architecture.layers):
            bundles += [self._group(GroupId(layer, group.name)) for group in self._family.groups]
            bundles.append(self._attention(layer))
        bundles.append(self._copy(f"{names.FINAL_NORM}.weight", f"{self._family.final_norm}.weight"))
        if own_head:
            bundles.append(self._copy(f"{names.HEAD}.weight", head))
        specs = {name: spec for bundle in bundles for name, spec in bundle.specs.items()}
        indexes = [self._index(specs, for_nemo) for for_nemo in ((True, False) if self._is_quantized else (True,))]
        casts = []
        if self._candidate.kv_cache:
            casts.append("NeMo 2.7 has no KV cache quantizers, so only later modelopt releases apply those scales")
        return Contents(
            [DistributedWeights(bundles, indexes)],
            context_documents(self._source, self._source.config, tied=not own_head),
            without_unused(accounting, self._used),
            casts,
            place_side_file=place_in_context,
        )

    def _copy(self, name: str, stored: str) -> Bundle:
        self._used.add(stored)
        spec = TensorSpec(self._source.dtype, self._source.tensors[stored].shape)
        return Bundle({name: spec}, lambda: (Piece(name, chunk) for chunk in self._reader.row_chunks(stored)))

    def _in_layer(self, layer: int, specs: dict[str, TensorSpec], produce: Any) -> Bundle:
        """`produce` gives paths within the layer, and their tensors."""
        prefix = f"{names.LAYERS}.{layer}."

        def pieces() -> Iterator[Piece]:
            for path, tensor in produce():
                yield Piece(prefix + path, tensor if self._is_quantized else tensor[None])

        return Bundle({prefix + path: spec for path, spec in specs.items()}, pieces)

    def _attention(self, layer: int) -> Bundle:
        tensors = {}
        for path in self._family.head_norms:
            self._used.add(stored := self._family.module_name(layer, f"{path}.weight"))
            tensors[names.NORM_WEIGHTS[path][0]] = self._reader.read(stored)
        if cache := self._candidate.kv_cache:
            scales = self._export.journal.read(self._candidate.name, GroupId(layer, KV_CACHE)).tensors
            for kind in "kv":
                amax = amax_of(scales[f"{self._family.attention}.{kind}_scale"], cache)
                tensors[f"{names.ATTENTION_CORE}.{kind}_bmm_quantizer._amax"] = amax
        return self._in_layer(layer, Bundle.of(tensors).specs, tensors.items)

    def _group(self, group_id: GroupId) -> Bundle:
        """A fused group's linears, with the norm before them."""
        group, recipe = self._family.group(group_id.group), self._candidate.recipes.get(group_id)
        linear, shape, dtype = names.LINEARS[group.name], self._architecture.group_shape(group), self._source.dtype
        parts = {"weight": shape, **({"bias": shape[:1]} if group.linears[0] in self._architecture.biased else {})}
        halves = _HALVES if group.name == "gate_up" else ("",)
        specs = {
            f"{linear}.{part}{half}": TensorSpec(dtype, (whole[0] // len(halves), *whole[1:]))
            for part, whole in parts.items()
            for half in halves
        }
        norm = names.NORM_WEIGHTS[group.fed_by][0] if group.fed_by in names.NORM_WEIGHTS else None
        specs |= {norm: TensorSpec(dtype, shape[1:])} if norm else {}
        if recipe:
            specs |= {f"{linear}.{name}._amax": spec for name, spec in _amax_specs(recipe.scheme, shape).items()}
            # Later releases misplace the scales of blocks as well, and refuse an amax that they have no use for.
            if group.name == "gate_up" and recipe.scheme.weights.granularity == "block" and not self._tp:
                del specs[f"{linear}.weight_quantizer._amax"]
        plain = [f"{path}.{part}" for path in group.linears for part in parts if part == "bias" or not recipe]
        plain += [f"{group.fed_by}.weight"] if norm else []
        self._used.update(self._family.module_name(group_id.layer, path) for path in plain)

        def produce() -> Iterator[tuple[str, torch.Tensor]]:
            whole = {path: self._reader.read(self._family.module_name(group_id.layer, path)) for path in plain}
            if recipe:
                solved = self._export.journal.read(self._candidate.name, group_id)
                whole |= solved.tensors
                whole |= {f"{path}.weight": own.decode().to(torch_dtype(dtype)) for path, own in solved.linears.items()}
                for name, amax in self._amaxes(group, recipe.scheme, solved.linears, whole).items():
                    if (key := f"{linear}.{name}._amax") in specs:
                        yield key, amax
            if norm:
                yield norm, whole[f"{group.fed_by}.weight"]
            for part in parts:
                members = [whole.pop(f"{path}.{part}") for path in group.linears]
                fused = members if len(halves) > 1 else [_fused(members, names.turns_of(group, self._architecture))]
                yield from ((f"{linear}.{part}{half}", tensor) for half, tensor in zip(halves, fused, strict=True))

        return self._in_layer(group_id.layer, specs, produce)

    def _amaxes(
        self, group: LinearGroup, scheme: Scheme, linears: dict[str, QuantizedLinear], decoded: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        first, (own, *passed_through) = linears[group.linears[0]], weight_quantizers(scheme)
        if scheme.weights.has_tensor_scale:
            scale = (first.scale if first.global_scale is None else first.global_scale).view(1)
        else:
            turns = (self._tp or 1) if group.name == "gate_up" else names.turns_of(group, self._architecture)
            scale = _fused([linears[path].scale for path in group.linears], turns)
        amaxes = {own: amax_of(scale, scheme.weights)}
        for name in passed_through:
            largest = max(float(decoded[f"{path}.weight"].abs().max()) for path in group.linears)
            amaxes[name] = torch.tensor([largest or 1.0])
        if first.input_scale is not None and scheme.activations:
            amaxes["input_quantizer"] = amax_of(first.input_scale, scheme.activations)
        return amaxes

    def _index(self, specs: dict[str, TensorSpec], for_nemo: bool) -> IndexPlan:
        prefix, layers = "module." if for_nemo else "", self._architecture.layers
        placements = {}
        for name, spec in specs.items():
            key, shape, origin = name, spec.shape, [0] * len(spec.shape)
            if for_nemo and name.endswith(_HALVES):
                key, shape, origin[0] = name[:-2], (2 * shape[0], *shape[1:]), shape[0] * _HALVES.index(name[-2:])
            if not self._is_quantized and key.startswith(names.LAYERS):
                number, _, path = key.removeprefix(f"{names.LAYERS}.").partition(".")
                key, shape, origin = f"{names.LAYERS}.{path}", (layers, *shape), [int(number), *origin]
            placements[name] = Placement(prefix + key, shape, tuple(origin))
        serialize = partial(pickle.dumps, protocol=4) if for_nemo else saved
        objects: dict[str, Any] = {
            f"{prefix}{path}._extra_state/shard_0_1": None for path in (names.FINAL_NORM, names.HEAD)
        }
        for layer in range(layers):
            for path, quantizers in self._modules(layer, for_nemo).items():
                key = f"{layer}.{path}._extra_state/shard_0_1"
                key = key if self._is_quantized else f"{path}._extra_state/shard_{layer}_{layers}"
                state = quantizers and bytearray(serialize(module_state(quantizers)))
                objects[f"{prefix}{names.LAYERS}.{key}"] = torch.frombuffer(state, dtype=torch.uint8) if state else None
        states = {"modelopt_state": model_state(self._candidate, layers)} if self._is_quantized else {}
        return IndexPlan("weights" if for_nemo else "megatron", placements, objects, states)

    def _modules(self, layer: int, for_nemo: bool) -> dict[str, Quantizers | None]:
        """All of which Megatron asks for a state, some only when they are Transformer Engine's."""
        norms = (names.NORM_WEIGHTS[path][0].removesuffix(".weight") for path in self._family.head_norms)
        modules: dict[str, Quantizers | None] = dict.fromkeys([*names.LINEARS.values(), *norms, names.ATTENTION_CORE])
        if (cache := self._candidate.kv_cache) and not for_nemo:
            kinds = {"q": (None, None), "k": (cache, (1,)), "v": (cache, (1,))}
            modules[names.ATTENTION_CORE] = {f"{kind}_bmm_quantizer": state for kind, state in kinds.items()}
        for group in self._family.groups:
            if recipe := self._candidate.recipes.get(group_id := GroupId(layer, group.name)):
                (outputs, inputs), scheme = self._architecture.group_shape(group), recipe.scheme
                own: Quantizers = {"output_quantizer": (None, None)}
                own["input_quantizer"] = scheme.activations, () if scheme.activations else None
                for name, number_format in weight_quantizers(scheme).items():
                    in_rank_order = has_scales_in_rank_order(group_id, recipe) and not number_format.has_tensor_scale
                    # Later releases tell from this shape in which order the rows were saved, but not for blocks.
                    is_misplaced = in_rank_order and (for_nemo or number_format.granularity == "block")
                    shape = amax_buffer_shape(
                        number_format, (outputs // (self._tp or 1 if in_rank_order else 1), inputs)
                    )
                    own[name] = number_format, None if is_misplaced and not self._tp else shape
                modules[names.LINEARS[group.name]] = own
        return modules


def _amax_specs(scheme: Scheme, shape: tuple[int, int]) -> dict[str, TensorSpec]:
    specs = {
        name: _ONE_AMAX if part.has_tensor_scale else replace(_ONE_AMAX, shape=part.scale_shape(*shape))
        for name, part in weight_quantizers(scheme).items()
    }
    return specs | ({"input_quantizer": _ONE_AMAX} if scheme.activations else {})


def _fused(members: list[torch.Tensor], turns: int) -> torch.Tensor:
    """Their rows, an equal share of each member in every turn."""
    return torch.cat([member.unflatten(0, (turns, -1)) for member in members], dim=1).flatten(0, 1)
