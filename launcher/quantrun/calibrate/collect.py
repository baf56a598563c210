"""Collecting statistics while batches pass through a stage, and merging them on the ranks that solve."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from quantrun.distributed.collectives import Mesh, Position
from quantrun.distributed.layout import Window
from quantrun.forward.experts import ExpertLinear, route_only
from quantrun.forward.fake_quant import hook_cache
from quantrun.forward.generic_model import layer_output
from quantrun.forward.stage import holds
from quantrun.forward.statistics import Accumulator, MergedStatistics, StatisticsLayout
from quantrun.models.architecture import Architecture
from quantrun.models.families import LinearGroup
from quantrun.models.weights import all_finite
from quantrun.quant.algorithms import GroupId
from quantrun.quant.statistics import CacheStatistics


class NonFinite(NamedTuple):
    """Sorts in the order of the forward pass, so that the least is the origin."""

    layer: int
    step: int
    place: str


class Meter:
    """Measures each wanted input once. Nothing here makes the host wait for a GPU."""

    def __init__(
        self,
        layers: dict[int, nn.Module],
        architecture: Architecture,
        sharings: dict[GroupId, StatisticsLayout],
        cached_layers: Collection[int],
        mesh: Mesh,
    ) -> None:
        self.shares: dict[GroupId, Accumulator] = {}
        # Full width, and zero outside this shard's KV heads.
        self.caches: dict[int, CacheStatistics] = {}
        self._real_rows: torch.Tensor | None = None
        self._layers = list(layers.values())
        self._family, self._sharings, self._mesh = architecture.family, sharings, mesh
        self._cache_channels = architecture.kv_channels(mesh.layout.tp, mesh.position.tp_rank)
        self._finite_outputs = {index: torch.tensor(True, device=mesh.device) for index in layers}
        self._hooks = []
        self._expert_linears: list[ExpertLinear] = []
        for index, layer in layers.items():
            self._hooks.append(layer.register_forward_hook(partial(self._check_output, index)))
            for group in architecture.groups_of(index):
                if (sharing := sharings.get(group_id := GroupId(index, group.name))) and holds(group, mesh):
                    self.shares[group_id] = Accumulator(
                        sharing, mesh.position.tp_rank - sharing.first_tp_rank, mesh.device
                    )
                    linear = layer.get_submodule(group.linears[0])
                    if isinstance(linear, ExpertLinear):
                        linear.share = self.shares[group_id]
                        self._expert_linears.append(linear)
                    else:
                        self._hooks.append(linear.register_forward_pre_hook(partial(self._measure, index, group)))
            if index in cached_layers:
                self.caches[index] = CacheStatistics(0, *torch.zeros(2, architecture.kv_width, device=mesh.device))
                attention = layer.get_submodule(self._family.attention)
                self._hooks.append(hook_cache(attention, partial(self._measure_cache, index)))

    def begin_batch(self, real_rows: torch.Tensor | None) -> None:
        """With which of its rows are tokens, or None if it has no padding."""
        self._real_rows = real_rows
        route_only(self._layers, real_rows)

    def detach(self) -> None:
        self.begin_batch(None)
        self._layers.clear()
        while self._hooks:
            self._hooks.pop().remove()
        while self._expert_linears:
            self._expert_linears.pop().share = None

    def first_non_finite(self) -> NonFinite | None:
        for layer, finite_output in self._finite_outputs.items():
            for step, group in enumerate(self._family.groups):
                share = self.shares.get(GroupId(layer, group.name))
                if share and not all(all_finite(tensor) for tensor in share.tensors[1:]):
                    return NonFinite(layer, step, f"the input of {self._family.module_name(layer, group.linears[0])}")
            if not finite_output:
                return NonFinite(layer, len(self._family.groups), f"the output of {self._family.layers}.{layer}")
        return None

    def _measure(self, layer: int, group: LinearGroup, module: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        group_id = GroupId(layer, group.name)
        share, is_sharded = self.shares[group_id], group.split == "row"
        tokens = self._real_tokens(arguments[0])
        share.add_channels(tokens if is_sharded else tokens[:, share.channels.start : share.channels.stop])
        if self._sharings[group_id].with_hessian:
            share.add_hessian(self._mesh.tp_all_gather(tokens) if is_sharded else tokens)

    def _measure_cache(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache = self.caches[layer]
        for states, maxima in ((keys, cache.key_max), (values, cache.value_max)):
            # [samples, heads, positions, head_dim] -> [tokens, channels]
            tokens = self._real_tokens(states.transpose(1, 2).flatten(2))
            own = maxima[self._cache_channels.start : self._cache_channels.stop]
            torch.maximum(own, tokens.abs().amax(dim=0), out=own)
        if self._mesh.position.tp_rank == 0:
            self.caches[layer] = cache._replace(tokens=cache.tokens + len(tokens))
        return keys, values

    def _check_output(self, layer: int, module: nn.Module, arguments: object, returned: Any) -> None:
        self._finite_outputs[layer] &= all_finite(self._real_tokens(layer_output(returned)))

    def _real_tokens(self, activations: torch.Tensor) -> torch.Tensor:
        rows = activations.flatten(0, -2)
        return rows if self._real_rows is None else rows.index_select(0, self._real_rows)


def deal(costs: dict[GroupId, int], rank_stages: list[int], stage_of_layer: Callable[[int], int]) -> dict[GroupId, int]:
    """A rank for each group: costliest first, to the least loaded rank, of its own stage if there is a tie."""
    loads = [0] * len(rank_stages)
    solving_ranks = {}
    for group in sorted(costs, key=lambda group: -costs[group]):
        home = stage_of_layer(group.layer)
        _, _, rank = min((loads[rank], stage != home, rank) for rank, stage in enumerate(rank_stages))
        loads[rank] += costs[group]
        solving_ranks[group] = rank
    return dict(sorted(solving_ranks.items()))


def merge_to_solvers(
    shares: dict[GroupId, Accumulator],
    sharings: dict[GroupId, StatisticsLayout],
    solving_ranks: dict[GroupId, int],
    window: Window,
    mesh: Mesh,
) -> dict[GroupId, MergedStatistics]:
    """The statistics of the groups that this rank solves. Empties `shares` as it goes.

    All ranks walk the groups in one order, with or without samples, so no two can wait for each other.
    Replicas merge by all-reduce: unlike a reduce, its rounding does not depend on who solves.
    """
    for group in sorted(shares):
        parts = sharings[group].parts(mesh.position.tp_rank - sharings[group].first_tp_rank)
        for tensor, part in zip(shares[group].tensors, parts, strict=True):
            mesh.dp_all_reduce(tensor, part.merge)

    merged = {}
    for group, sharing in sorted(sharings.items()):
        own = shares.pop(group).tensors if group in shares else []
        solver = solving_ranks[group]
        stage, replica = window.stage_of(group.layer), mesh.positions[solver].dp_rank
        holders = [mesh.rank_at(Position(sharing.first_tp_rank + n, stage, replica)) for n in range(sharing.shards)]
        if solver == mesh.world.rank:
            received = [
                own
                if holder == solver
                else [mesh.receive(part.shape, part.dtype, holder) for part in sharing.parts(shard)]
                for shard, holder in enumerate(holders)
            ]
            merged[group] = MergedStatistics(sharing, received)
        elif mesh.world.rank in holders:
            for tensor in own:
                mesh.send(tensor, solver)
    return merged


def merge_caches(
    own: dict[int, CacheStatistics], layers: list[int], width: int, mesh: Mesh
) -> dict[int, CacheStatistics]:
    """They are small, so every rank gets them all."""
    if not layers:
        return {}
    tokens = torch.tensor([own[layer].tokens if layer in own else 0 for layer in layers], device=mesh.device)
    maxima = torch.zeros(len(layers), 2, width, device=mesh.device)
    for layer, cache in own.items():
        maxima[layers.index(layer)] = torch.stack([cache.key_max, cache.value_max])
    mesh.all_reduce(tokens, "sum")
    mesh.all_reduce(maxima, "max")
    return {layer: CacheStatistics(int(tokens[index]), *maxima[index]) for index, layer in enumerate(layers)}
