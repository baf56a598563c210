"""A model's tensors and quantizer states under Megatron's keys, for the `nemo` and `bridge` formats.

The weights are decoded, and stored with the amax that gives back their codes. The keys are spelled out here and not
taken from `names.py`, so that verification, which reads by those, can find a wrong one.
"""

import pickle
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch

from quantrun.formats.contents import Export, account_for_tensors, has_separate_head, without_unused
from quantrun.formats.llama_like import head_norms
from quantrun.formats.nemo.distcp import IndexPlan, Placement, saved
from quantrun.formats.nemo.quantizers import (
    Quantizers,
    amax_buffer_shape,
    amax_of,
    input_quantizer,
    model_state,
    module_state,
    weight_quantizers,
)
from quantrun.formats.nemo.spec import has_scales_in_rank_order
from quantrun.formats.nemo.tower import LANGUAGE, TOWER, TowerTensor, tower_tensors
from quantrun.formats.shards import Bundle, Piece
from quantrun.models.architecture import LinearGroup
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.quant.algorithms import GroupId
from quantrun.quant.schemes import Scheme
from quantrun.quant.tensors import QuantizedLinear
from quantrun.store.tensor_files import TensorSpec

_LAYERS, _FINAL_NORM, _HEAD = "decoder.layers", "decoder.final_layernorm", "output_layer"
_ATTENTION_CORE, _EXPERTS, _NORM_OF_EXPERTS = (
    "self_attention.core_attention",
    "mlp.experts.experts",
    "pre_mlp_layernorm",
)
# By the kind of fused group.
_LINEARS = {
    "qkv": "self_attention.linear_qkv",
    "o": "self_attention.linear_proj",
    **{
        f"{kind}{group}": f"{mlp}.{linear}"
        for kind, mlp in {"": "mlp", "shared_": "mlp.shared_experts", "expert_": _EXPERTS}.items()
        for group, linear in {"gate_up": "linear_fc1", "down": "linear_fc2"}.items()
    },
}
# Transformer Engine keeps a norm within the linear that it feeds.
_FUSED_NORMS = ("input_layernorm", "post_attention_layernorm")
_HEAD_NORMS = {"self_attn.q_norm": "self_attention.q_layernorm", "self_attn.k_norm": "self_attention.k_layernorm"}
_ONE_AMAX = TensorSpec("float32", (1,))
# The gate and the up projection are written apart, as `weight_w` and `weight_v`. Only modelopt's later
# releases read them so, and other indexes join them.
_HALVES = ("_w", "_v")


class _Slot(NamedTuple):
    """The key of a tensor or of a module's state, and its index on each axis that stacks layers or experts."""

    key: str
    places: tuple[int, ...] = ()
    # The length of each of those axes.
    counts: tuple[int, ...] = ()

    @property
    def state_key(self) -> str:
        places, counts = (".".join(map(str, numbers)) for numbers in (self.places or (0,), self.counts or (1,)))
        return f"{self.key}._extra_state/shard_{places}_{counts}"


class MegatronLayout:
    """One export's tensors as `bundles`, with the indexes that place them under Megatron's keys.

    `saved_tp` is the TP in whose ranks' order the row scales of `linear_fc1` lie. `for_later_modelopt` gives quantized
    experts a key each, which NeMo's modelopt cannot read.
    """

    def __init__(self, export: Export, saved_tp: int | None = None, for_later_modelopt: bool = False) -> None:
        self._export, self._source, self._candidate = export, export.source, export.candidate
        self._architecture = architecture = export.source.architecture
        self._tp = saved_tp
        self._reader = WeightReader(export.source, has_one_dtype=True)
        self.is_quantized = bool(self._candidate.recipes or self._candidate.kv_cache)
        # Megatron stacks the layers of a model under one key, unless they differ or modelopt has converted it.
        are_alike = len(architecture.expert_layers) in (0, architecture.layers)
        self._stacks_layers = are_alike and not self.is_quantized
        self._stacks_experts = not (for_later_modelopt and self.is_quantized)
        self._root = LANGUAGE if architecture.towers else ""
        self._slots: dict[str, _Slot] = {}
        self._used: set[str] = set()
        accounting = account_for_tensors(export, self._reader)
        self.stores_head = has_separate_head(self._source, accounting)
        self.bundles = list(self._bundles())
        self.accounting = without_unused(accounting, self._used)

    def _bundles(self) -> Iterator[Bundle]:
        architecture = self._architecture
        yield self._copy("embedding.word_embeddings.weight", self._source.embedding_tensor)
        for layer in range(architecture.layers):
            yield from (self._group(GroupId(layer, group.name)) for group in architecture.by_layer[layer].groups)
            yield self._small_tensors(layer)
        yield self._copy(f"{_FINAL_NORM}.weight", f"{architecture.final_norm}.weight")
        if self.stores_head:
            yield self._copy(f"{_HEAD}.weight", f"{architecture.head}.weight")
        yield from map(self._tower_bundle, self._tower)

    def _copy(self, name: str, stored: str) -> Bundle:
        self._used.add(stored)
        self._slots[name] = _Slot(self._root + name)
        spec = TensorSpec(self._source.dtype, self._source.tensors[stored].shape)
        return Bundle(
            {name: spec}, lambda: (Piece(name, chunk) for chunk in self._reader.row_chunks(stored)), is_streamed=True
        )

    @cached_property
    def _tower(self) -> list[TowerTensor]:
        config = self._source.config
        return (
            list(tower_tensors(config["vision_config"], self._architecture.hidden)) if self._architecture.towers else []
        )

    def _tower_slot(self, path: str, layer: int | None) -> _Slot:
        """Return the slot of a path in the tower. Its layers are always stacked, since modelopt leaves them so."""
        depth = 1 + (self._tower[-1].layer or 0)
        return _Slot(path) if layer is None else _Slot(f"{TOWER}{_LAYERS}.{path}", (layer,), (depth,))

    def _tower_bundle(self, tensor: TowerTensor) -> Bundle:
        self._used.update(tensor.names)
        name = tensor.names[0]
        self._slots[name] = slot = self._tower_slot(tensor.key, tensor.layer)

        def produce() -> Iterator[Piece]:
            fused = _fused([self._reader.read(stored) for stored in tensor.names], tensor.turns)
            yield Piece(name, fused.view(*[1] * len(slot.places), *tensor.shape))

        return Bundle({name: TensorSpec(self._source.dtype, tensor.shape)}, produce)

    def _slot(self, layer: int, path: str, expert: int | None = None) -> _Slot:
        axes = [(layer, self._architecture.layers)] if self._stacks_layers else []
        if expert is not None and self._stacks_experts:
            axes.append((expert, self._architecture.experts))
        elif expert is not None:
            path = path.replace(_EXPERTS, f"{_EXPERTS}.{expert}")
        key = f"{self._root}{_LAYERS}.{'' if self._stacks_layers else f'{layer}.'}{path}"
        return _Slot(key, *zip(*axes, strict=True))

    def _in_layer(self, layer: int, specs: dict[str, TensorSpec], produce: Any, expert: int | None = None) -> Bundle:
        """Bundle tensors of one layer and record their slots. `produce` yields (path within the layer, tensor)."""
        prefix = f"layer {layer}, expert {expert}: "
        self._slots |= {prefix + path: self._slot(layer, path, expert) for path in specs}

        def pieces() -> Iterator[Piece]:
            for path, tensor in produce():
                yield Piece(prefix + path, tensor[(None,) * len(self._slots[prefix + path].places)])

        return Bundle({prefix + path: spec for path, spec in specs.items()}, pieces)

    def _small_tensors(self, layer: int) -> Bundle:
        """Bundle the layer's tensors outside its fused groups: some norms, the router and the KV cache's amaxes."""
        keys, tensors = {path: f"{_HEAD_NORMS[path]}.weight" for path in head_norms(self._architecture)}, {}
        if experts := self._architecture.by_layer[layer].experts:
            keys[experts.router] = "mlp.router.weight"
            keys["post_attention_layernorm"] = f"{_NORM_OF_EXPERTS}.weight"
        for path, key in keys.items():
            self._used.add(stored := self._architecture.module_name(layer, f"{path}.weight"))
            tensors[key] = self._reader.read(stored)
        if cache := self._candidate.kv_cache:
            for kind, scale in zip("kv", self._export.cache_scales(layer), strict=True):
                tensors[f"{_ATTENTION_CORE}.{kind}_bmm_quantizer._amax"] = amax_of(scale, cache)
        return self._in_layer(layer, Bundle.of(tensors).specs, tensors.items)

    def _group(self, group_id: GroupId) -> Bundle:
        """Bundle a fused group's linears, their amaxes and the norm that feeds them."""
        group, recipe = self._architecture.group(group_id), self._candidate.recipes.get(group_id)
        linear, shape, dtype = _LINEARS[group.kind], group.shape, self._source.dtype
        parts = {
            "weight": shape,
            **({"bias": shape[:1]} if group.linears[0] in self._architecture.by_layer[group_id.layer].biased else {}),
        }
        halves = _HALVES if _is_gated(group) else ("",)
        specs = {
            f"{linear}.{part}{half}": TensorSpec(dtype, (whole[0] // len(halves), *whole[1:]))
            for part, whole in parts.items()
            for half in halves
        }
        norm = f"{linear}.layer_norm_weight" if group.fed_by in _FUSED_NORMS else None
        specs |= {norm: TensorSpec(dtype, shape[1:])} if norm else {}
        if recipe:
            specs |= {f"{linear}.{name}._amax": spec for name, spec in _amax_specs(recipe.scheme, shape).items()}
            # Later modelopt releases misplace block scales as well, and refuse an amax that they have no use for.
            if _is_gated(group) and recipe.scheme.weights.granularity == "block" and not self._tp:
                del specs[f"{linear}.weight_quantizer._amax"]
        plain = [f"{path}.{part}" for path in group.linears for part in parts if part == "bias" or not recipe]
        plain += [f"{group.fed_by}.weight"] if norm else []
        self._used.update(self._architecture.module_name(group_id.layer, path) for path in plain)

        def produce() -> Iterator[tuple[str, torch.Tensor]]:
            whole = {path: self._reader.read(self._architecture.module_name(group_id.layer, path)) for path in plain}
            if recipe:
                solved = self._export.journal.read(self._candidate.name, group_id)
                whole |= solved.tensors
                whole |= {
                    f"{path}.weight": quantized.decode().to(torch_dtype(dtype))
                    for path, quantized in solved.linears.items()
                }
                for name, amax in self._amaxes(group, recipe.scheme, solved.linears, whole).items():
                    if (key := f"{linear}.{name}._amax") in specs:
                        yield key, amax
            if norm:
                yield norm, whole[f"{group.fed_by}.weight"]
            for part in parts:
                members = [whole.pop(f"{path}.{part}") for path in group.linears]
                fused = members if len(halves) > 1 else [_fused(members, self._turns(group))]
                yield from ((f"{linear}.{part}{half}", tensor) for half, tensor in zip(halves, fused, strict=True))

        return self._in_layer(group_id.layer, specs, produce, group.expert)

    def _turns(self, group: LinearGroup) -> int:
        """Return in how many turns a group's rows interleave. Each KV head follows its query heads."""
        return self._architecture.attention(0).kv_heads if group.kind == "qkv" else 1

    def _amaxes(
        self, group: LinearGroup, scheme: Scheme, linears: dict[str, QuantizedLinear], decoded: dict[str, torch.Tensor]
    ) -> dict[str, torch.Tensor]:
        """Return the amax of each of a fused group's quantizers, by the quantizer's name."""
        first, (weight_quantizer, *passed_through) = linears[group.linears[0]], weight_quantizers(scheme)
        if scheme.weights.has_tensor_scale:
            scale = (first.scale if first.global_scale is None else first.global_scale).view(1)
        else:
            turns = (self._tp or 1) if _is_gated(group) else self._turns(group)
            scale = _fused([linears[path].scale for path in group.linears], turns)
        amaxes = {weight_quantizer: amax_of(scale, scheme.weights)}
        for name in passed_through:
            largest = max(float(decoded[f"{path}.weight"].abs().max()) for path in group.linears)
            amaxes[name] = torch.tensor([largest or 1.0])
        if first.input_scale is not None and scheme.activations:
            amaxes["input_quantizer"] = amax_of(first.input_scale, scheme.activations)
        return amaxes

    def index(self, folder: str, for_nemo: bool) -> IndexPlan:
        """Plan the index in `folder`: NeMo 2.7's if `for_nemo`, and otherwise that of later Megatron and modelopt."""
        specs = {name: spec for bundle in self.bundles for name, spec in bundle.specs.items()}
        prefix, placements = "module." if for_nemo else "", {}
        for name, spec in specs.items():
            (key, places, counts), shape, origin = self._slots[name], spec.shape, [0] * len(spec.shape)
            if (for_nemo or not self.is_quantized) and key.endswith(_HALVES):
                key, shape, origin[0] = key[:-2], (2 * shape[0], *shape[1:]), shape[0] * _HALVES.index(key[-2:])
            placements[name] = Placement(prefix + key, (*counts, *shape), (*places, *origin))
        serialize, objects = partial(pickle.dumps, protocol=4) if for_nemo else saved, {}
        for slot, quantizers in self._modules(for_nemo).items():
            state = quantizers and bytearray(serialize(module_state(quantizers)))
            objects[prefix + slot.state_key] = torch.frombuffer(state, dtype=torch.uint8) if state else None
        # The quantizers are found by the modules' names, in which the experts are `local_experts`.
        modules = {kind: path.replace(_EXPERTS, "local_experts.*") for kind, path in _LINEARS.items()}
        state = model_state(self._candidate, self._architecture, self._root, modules)
        return IndexPlan(folder, placements, objects, {"modelopt_state": state} if self.is_quantized else {})

    def _modules(self, for_nemo: bool) -> dict[_Slot, Quantizers | None]:
        """Return each module whose `_extra_state` Megatron asks for, with its quantizers if it has any.

        Megatron asks for some of them only when they are Transformer Engine's.
        """
        slots = [_Slot(self._root + path) for path in (_FINAL_NORM, _HEAD)]
        for key, layer, *_ in self._tower:
            slots.append(self._tower_slot(key.rpartition(".")[0], layer))
            slots += [] if layer is None else [self._tower_slot(_ATTENTION_CORE, layer)]
        modules: dict[_Slot, Quantizers | None] = dict.fromkeys(slots)
        for layer in range(self._architecture.layers):
            modules |= self._modules_of_layer(layer, for_nemo)
        return modules

    def _modules_of_layer(self, layer: int, for_nemo: bool) -> dict[_Slot, Quantizers | None]:
        plain = [_HEAD_NORMS[path] for path in head_norms(self._architecture)]
        plain += [*[_NORM_OF_EXPERTS] * (layer in self._architecture.expert_layers), _ATTENTION_CORE]
        modules: dict[_Slot, Quantizers | None] = {self._slot(layer, path): None for path in plain}
        if (cache := self._candidate.kv_cache) and not for_nemo:
            kinds = {"q": (None, None), "k": (cache, (1,)), "v": (cache, (1,))}
            core = self._slot(layer, _ATTENTION_CORE)
            modules[core] = {f"{kind}_bmm_quantizer": state for kind, state in kinds.items()}
        for group in self._architecture.by_layer[layer].groups:
            modules[slot := self._slot(layer, _LINEARS[group.kind], group.expert)] = None
            if recipe := self._candidate.recipes.get(group_id := GroupId(layer, group.name)):
                (outputs, inputs), scheme = group.shape, recipe.scheme
                quantizers: Quantizers = {"output_quantizer": (None, None)}
                quantizers["input_quantizer"] = input_quantizer(scheme), () if scheme.has_input_scale else None
                for name, number_format in weight_quantizers(scheme).items():
                    in_rank_order = has_scales_in_rank_order(group_id, recipe) and not number_format.has_tensor_scale
                    # Later modelopt releases tell the saved order of the rows from this shape, but not for blocks.
                    is_misplaced = in_rank_order and (for_nemo or number_format.granularity == "block")
                    shape = amax_buffer_shape(
                        number_format, (outputs // (self._tp or 1 if in_rank_order else 1), inputs)
                    )
                    quantizers[name] = number_format, None if is_misplaced and not self._tp else shape
                modules[slot] = quantizers
        return modules


def _amax_specs(scheme: Scheme, shape: tuple[int, int]) -> dict[str, TensorSpec]:
    specs = {
        name: _ONE_AMAX if part.has_tensor_scale else replace(_ONE_AMAX, shape=part.scale_shape(*shape))
        for name, part in weight_quantizers(scheme).items()
        if amax_buffer_shape(part, shape) is not None
    }
    return specs | ({"input_quantizer": _ONE_AMAX} if scheme.has_input_scale else {})


def _is_gated(group: LinearGroup) -> bool:
    return _LINEARS[group.kind].endswith("linear_fc1")


def _fused(members: list[torch.Tensor], turns: int) -> torch.Tensor:
    """Interleave the members' rows in `turns` turns. In each, every member adds its next share."""
    return torch.cat([member.unflatten(0, (turns, -1)) for member in members], dim=1).flatten(0, 1)
