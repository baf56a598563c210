"""Collecting statistics while batches pass through a stage, and merging them on the ranks that solve."""

from collections.abc import Callable, Collection
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from quantrun.distributed.collectives import Mesh, Position
from quantrun.distributed.layout import Window
from quantrun.forward.experts import ExpertLinear
from quantrun.forward.fake_quant import hook_cache
from quantrun.forward.model import hidden_states
from quantrun.forward.stage import Stage
from quantrun.forward.statistics import Accumulator, MergedStatistics, StatisticsLayout
from quantrun.models.architecture import LinearGroup
from quantrun.models.weights import all_finite
from quantrun.quant.algorithms import GroupId
from quantrun.quant.statistics import CacheStatistics


class NonFinite(NamedTuple):
    """A place where NaN or infinity was seen. These sort in forward order, so the least is the origin."""

    layer: int
    step: int
    place: str


class Meter:
    """Hooks a stage's layers to accumulate the statistics of each wanted input and KV cache.

    A fused group's input is measured once. No hook makes the host wait for a GPU.
    """

    def __init__(
        self, stage: Stage, layouts: dict[GroupId, StatisticsLayout], cached_layers: Collection[int], mesh: Mesh
    ) -> None:
        self.accumulators: dict[GroupId, Accumulator] = {}
        # By layer. The maxima have the full width, and are zero outside this TP rank's KV heads.
        self.caches: dict[int, CacheStatistics] = {}
        self._real_rows: torch.Tensor | None = None
        self._model, self._architecture, self._layouts, self._mesh = (
            stage.model,
            stage.model.architecture,
            layouts,
            mesh,
        )
        self._finite_outputs = {index: torch.tensor(True, device=mesh.device) for index in stage.layers}
        self._hooks = []
        self._expert_linears: list[ExpertLinear] = []
        loader = stage.model.loader
        for index, layer in stage.layers.items():
            self._hooks.append(layer.register_forward_hook(partial(self._check_output, index)))
            for group in self._architecture.by_layer[index].groups:
                if (layout := layouts.get(group_id := GroupId(index, group.name))) and stage.model.sharding.holds(
                    group
                ):
                    self.accumulators[group_id] = Accumulator(
                        layout, mesh.position.tp_rank - layout.first_tp_rank, mesh.device
                    )
                    linear = loader.module(index, group.linears[0])
                    if isinstance(linear, ExpertLinear):
                        linear.accumulator = self.accumulators[group_id]
                        self._expert_linears.append(linear)
                    else:
                        self._hooks.append(linear.register_forward_pre_hook(partial(self._measure, index, group)))
            if index in cached_layers:
                width = self._architecture.attention(index).kv_width
                self.caches[index] = CacheStatistics(0, *torch.zeros(2, width, device=mesh.device))
                measure = partial(self._measure_cache, index)
                self._hooks.append(hook_cache(loader.attention(index), stage.model.model.config, measure))

    def begin_batch(self, real_rows: torch.Tensor | None) -> None:
        """Note which rows of the next batch are tokens and not padding. None means that all are."""
        self._real_rows = real_rows
        self._model.route_only(real_rows)

    def detach(self) -> None:
        """Remove the hooks. The statistics stay."""
        self.begin_batch(None)
        while self._hooks:
            self._hooks.pop().remove()
        while self._expert_linears:
            self._expert_linears.pop().accumulator = None

    def first_non_finite(self) -> NonFinite | None:
        architecture = self._architecture
        for layer, finite_output in self._finite_outputs.items():
            groups = architecture.by_layer[layer].groups
            for step, group in enumerate(groups):
                accumulator = self.accumulators.get(GroupId(layer, group.name))
                if accumulator and not all(all_finite(tensor) for tensor in accumulator.tensors[1:]):
                    return NonFinite(layer, step, f"the input of {architecture.module_name(layer, group.linears[0])}")
            if not finite_output:
                return NonFinite(layer, len(groups), f"the output of {architecture.layer_names[layer]}")
        return None

    def _measure(self, layer: int, group: LinearGroup, module: nn.Module, arguments: tuple[torch.Tensor]) -> None:
        group_id, accumulator = GroupId(layer, group.name), self.accumulators[GroupId(layer, group.name)]
        is_sharded = group.split == "row" and group.linears[0] in self._architecture.by_layer[layer].sharded
        if not len(tokens := self._real_tokens(arguments[0].flatten(0, -2))):
            return
        accumulator.add_channels(
            tokens if is_sharded else tokens[:, accumulator.channels.start : accumulator.channels.stop]
        )
        if self._layouts[group_id].with_hessian:
            accumulator.add_hessian(self._mesh.tp_all_gather(tokens) if is_sharded else tokens)

    def _measure_cache(self, layer: int, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cache, attention, mesh = self.caches[layer], self._architecture.attention(layer), self._mesh
        channels = range(attention.kv_width)
        if attention.value and self._architecture.by_layer[layer].has_sharded_attention:
            channels = attention.kv_channels(mesh.layout.tp, mesh.position.tp_rank)
        for states, maxima in ((keys, cache.key_max), (values, cache.value_max)):
            # [samples, heads, positions, head_dim] -> [tokens, channels]
            tokens = self._real_tokens(states.transpose(1, 2).flatten(2).flatten(0, 1))
            if tokens.numel():
                found, local_maxima = tokens.abs().amax(dim=0), maxima[channels.start : channels.stop]
                torch.maximum(local_maxima, found if len(found) == len(channels) else found.max(), out=local_maxima)
        if mesh.position.tp_rank == 0:
            self.caches[layer] = cache._replace(tokens=cache.tokens + len(tokens))
        return keys, values

    def _check_output(self, layer: int, module: nn.Module, arguments: object, returned: Any) -> None:
        self._finite_outputs[layer] &= all_finite(self._real_tokens(hidden_states(returned).flatten(0, 1)))

    def _real_tokens(self, rows: torch.Tensor) -> torch.Tensor:
        return rows if self._real_rows is None else rows.index_select(0, self._real_rows)


def deal(costs: dict[GroupId, int], rank_stages: list[int], stage_of_layer: Callable[[int], int]) -> dict[GroupId, int]:
    """Assign each group to the rank that will solve it.

    The costliest goes first, to the least loaded rank. In a tie, a rank of the stage that holds its layer wins.
    """
    loads = [0] * len(rank_stages)
    solving_ranks = {}
    for group in sorted(costs, key=lambda group: -costs[group]):
        home = stage_of_layer(group.layer)
        _, _, rank = min((loads[rank], stage != home, rank) for rank, stage in enumerate(rank_stages))
        loads[rank] += costs[group]
        solving_ranks[group] = rank
    return dict(sorted(solving_ranks.items()))


def merge_to_solvers(
    accumulators: dict[GroupId, Accumulator],
    layouts: dict[GroupId, StatisticsLayout],
    solving_ranks: dict[GroupId, int],
    window: Window,
    mesh: Mesh,
) -> dict[GroupId, MergedStatistics]:
    """Merge each group's statistics onto its solving rank, and return this rank's. Empties `accumulators` as it goes.

    All ranks walk the groups in one order, with or without samples, so no two can wait for each other. DP ranks merge
    by all-reduce: unlike a reduce, its rounding does not depend on which rank solves.
    """
    for group in sorted(accumulators):
        parts = layouts[group].parts(mesh.position.tp_rank - layouts[group].first_tp_rank)
        for tensor, part in zip(accumulators[group].tensors, parts, strict=True):
            mesh.dp_all_reduce(tensor, part.merge)

    merged = {}
    for group, layout in sorted(layouts.items()):
        local_tensors = accumulators.pop(group).tensors if group in accumulators else []
        solver = solving_ranks[group]
        pp_rank, dp_rank = window.stage_of(group.layer), mesh.positions[solver].dp_rank
        holders = [mesh.rank_at(Position(layout.first_tp_rank + n, pp_rank, dp_rank)) for n in range(layout.tp_size)]
        if solver == mesh.world.rank:
            received = [
                local_tensors
                if holder == solver
                else [mesh.receive(part.shape, part.dtype, holder) for part in layout.parts(index)]
                for index, holder in enumerate(holders)
            ]
            merged[group] = MergedStatistics(layout, received)
        elif mesh.world.rank in holders:
            for tensor in local_tensors:
                mesh.send(tensor, solver)
    return merged


def merge_caches(
    local_caches: dict[int, CacheStatistics], widths: dict[int, int], mesh: Mesh
) -> dict[int, CacheStatistics]:
    """Merge the KV cache statistics of the layers in `widths` over all ranks. Every rank gets them."""
    if not (layers := list(widths)):
        return {}
    tokens = torch.tensor(
        [local_caches[layer].tokens if layer in local_caches else 0 for layer in layers], device=mesh.device
    )
    maxima = torch.zeros(len(layers), 2, max(widths.values()), device=mesh.device)
    for layer, cache in local_caches.items():
        maxima[layers.index(layer), :, : widths[layer]] = torch.stack([cache.key_max, cache.value_max])
    mesh.all_reduce(tokens, "sum")
    mesh.all_reduce(maxima, "max")
    return {
        layer: CacheStatistics(int(tokens[index]), *maxima[index, :, : widths[layer]])
        for index, layer in enumerate(layers)
    }
