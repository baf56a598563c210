"""Collecting statistics while batches pass through a stage, and merging them on the ranks that solve."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from quantrun.calibrate.assign import Stack
from quantrun.distributed.collectives import Mesh, Position
from quantrun.distributed.layout import Window
from quantrun.forward.fake_quant import hook_cache
from quantrun.forward.model import hidden_states
from quantrun.forward.routed_rows import Measuring
from quantrun.forward.stage import Stage
from quantrun.forward.statistics import Accumulator, MergedStatistics, StatisticsLayout
from quantrun.models.architecture import Architecture, LinearGroup
from quantrun.models.weights import all_finite
from quantrun.quant.algorithms import KV_CACHE, GroupId, Statistic
from quantrun.quant.statistics import CacheStatistics, InputStatistics

# The groups and KV caches to measure, each with the statistics that are wanted. Maxima are always taken.
Needs = dict[GroupId, frozenset[Statistic]]


@dataclass
class Measured:
    """A window's statistics: of the inputs of the groups that this rank solves, and of the KV caches by layer."""

    # For each group: the statistics of the stack in which it was measured, and its place there.
    inputs: dict[GroupId, tuple[MergedStatistics, int]] = field(default_factory=dict)
    caches: dict[int, CacheStatistics] = field(default_factory=dict)

    def channel_max(self, group: GroupId) -> torch.Tensor:
        """Return the maxima of a group's input, on the host."""
        merged, member = self.inputs[group]
        return merged.channel_max_on_host[member]

    def histogram(self, group: GroupId) -> torch.Tensor:
        """Return the histogram of the maxima of a group's blocks of inputs, on the host."""
        merged, member = self.inputs[group]
        return merged.histograms_on_host[member]

    def of_stack(self, stack: Stack) -> InputStatistics:
        """Return the statistics of groups that were measured in one stack."""
        return self.inputs[stack[0]][0].assemble([self.inputs[group][1] for group in stack])

    def take(self, stack: Stack) -> InputStatistics | None:
        """Return `of_stack` if these groups were measured, and forget them."""
        statistics = self.of_stack(stack) if stack[0] in self.inputs else None
        for group in stack:
            self.inputs.pop(group, None)
        return statistics


class NonFinite(NamedTuple):
    """A place where NaN or infinity was seen. These sort in forward order, so the least is the origin."""

    layer: int
    step: int
    place: str


class Meter:
    """Hooks a stage's layers to accumulate the statistics of each wanted input and KV cache.

    A fused group's input is measured once. No hook makes the host wait for a GPU.
    """

    def __init__(self, stage: Stage, layouts: dict[Stack, StatisticsLayout], needs: Needs, mesh: Mesh) -> None:
        self.accumulators: dict[Stack, Accumulator] = {}
        # By layer: the Hessian of all the tokens that reach its experts.
        self.pooled: dict[int, Accumulator] = {}
        # By layer. The maxima have the full width, and are zero outside this TP rank's KV heads.
        self.caches: dict[int, CacheStatistics] = {}
        self._real_rows: torch.Tensor | None = None
        self._model, self._architecture, self._mesh = stage.model, stage.model.architecture, mesh
        self._finite_outputs = {index: torch.tensor(True, device=mesh.device) for index in stage.layers}
        self._hooks: list[RemovableHandle] = []
        loader, pooling = stage.model.loader, pooled_layouts(needs, self._architecture, mesh.device.type)
        for stack, layout in layouts.items():
            if stack[0].layer in stage.layers:
                self._attach(stack, layout)
        for index, layer in stage.layers.items():
            self._hooks.append(layer.register_forward_hook(partial(self._check_output, index)))
            if index in loader.experts and index in pooling:
                self.pooled[index] = loader.experts[index].pooled = Accumulator(pooling[index], 0, mesh.device)
            if GroupId(index, KV_CACHE) in needs:
                width = self._architecture.attention(index).kv_width
                self.caches[index] = CacheStatistics(0, *torch.zeros(2, width, device=mesh.device))
                measure = partial(self._measure_cache, index)
                self._hooks.append(hook_cache(loader.attention(index), stage.model.model.config, measure))

    def _attach(self, stack: Stack, layout: StatisticsLayout) -> None:
        index, groups, loader = stack[0].layer, list(map(self._architecture.group, stack)), self._model.loader
        tp_rank = self._mesh.position.tp_rank if groups[0].expert is None else 0
        accumulator = self.accumulators[stack] = Accumulator(layout, tp_rank, self._mesh.device)
        if groups[0].expert is not None and index in loader.experts:
            first = self._model.sharding.local_experts(self._architecture.by_layer[index]).index(groups[0].expert)
            loader.experts[index].measuring[groups[0].linears[0].rpartition(".")[2]] = Measuring(accumulator, first)
            return
        for member, group in enumerate(groups):
            is_sharded = group.split == "row" and group.linears[0] in self._architecture.by_layer[index].sharded
            hook = partial(self._measure, accumulator, member, is_sharded)
            self._hooks.append(loader.module(index, group.linears[0]).register_forward_pre_hook(hook))

    def begin_batch(self, real_rows: torch.Tensor | None) -> None:
        """Note which rows of the next batch are tokens and not padding. None means that all are."""
        self._real_rows = real_rows
        self._model.route_only(real_rows)

    def detach(self) -> None:
        """Remove the hooks. The statistics stay."""
        self.begin_batch(None)
        while self._hooks:
            self._hooks.pop().remove()
        for experts in self._model.loader.experts.values():
            experts.measuring.clear()
            experts.pooled = None

    def first_non_finite(self) -> NonFinite | None:
        architecture, found = self._architecture, []
        for stack, accumulator in self.accumulators.items():
            extremes = [each for tensor in accumulator.tensors[1:] for each in (tensor.amin(1), tensor.amax(1))]
            are_finite = torch.stack(extremes).isfinite().all(dim=0).tolist()
            for entry in (entry for entry, is_finite in zip(stack, are_finite, strict=True) if not is_finite):
                step = architecture.by_layer[entry.layer].groups.index(architecture.group(entry))
                found.append(NonFinite(entry.layer, step, f"the input of {architecture.linear_names(entry)[0]}"))
        for layer, finite_output in self._finite_outputs.items():
            if not finite_output:
                step = len(architecture.by_layer[layer].groups)
                found.append(NonFinite(layer, step, f"the output of {architecture.layer_names[layer]}"))
        return min(found, default=None)

    def _measure(
        self,
        accumulator: Accumulator,
        member: int,
        is_sharded: bool,
        module: nn.Module,
        arguments: tuple[torch.Tensor],
    ) -> None:
        if not len(tokens := self._real_tokens(arguments[0].flatten(0, -2))):
            return
        channels = accumulator.channels
        accumulator.add_channels(tokens if is_sharded else tokens[:, channels.start : channels.stop], member)
        if accumulator.layout.with_hessian or accumulator.layout.with_histogram:
            whole = self._mesh.tp_all_gather(tokens) if is_sharded else tokens
            accumulator.add_hessian(whole, member)
            accumulator.add_histograms(whole, member)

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


def statistics_layouts(
    needs: Needs, architecture: Architecture, window: Window, mesh: Mesh
) -> dict[Stack, StatisticsLayout]:
    """Lay out the statistics of the groups in `needs`.

    A dense group's are divided over the TP group. Of the experts only this rank's are listed: a stack for each input.
    """
    layouts: dict[Stack, StatisticsLayout] = {}
    (tp_rank, pp_rank, dp_rank), device_type = mesh.position, mesh.device.type
    for index in window.layers:
        layer, of_kind = architecture.by_layer[index], defaultdict[str, list[GroupId]](list)
        local = mesh.layout.local_experts(layer.experts.count if layer.experts else 0, tp_rank, dp_rank)
        for group in sorted(layer.groups, key=lambda group: group.expert or 0):
            entry = GroupId(index, group.name)
            if group.expert is None and entry in needs:
                layouts[entry,] = _layout(group, needs[entry], mesh.layout.tp, 1, device_type)
            elif group.expert is not None and group.expert in local and index in window.stages[pp_rank]:
                of_kind[group.kind].append(entry)
        for entries in of_kind.values():
            if needed := [place for place, entry in enumerate(entries) if entry in needs]:
                # The kernels take consecutive experts, so any between those that are needed are measured too.
                stack = tuple(entries[needed[0] : needed[-1] + 1])
                wanted = frozenset().union(*(needs.get(entry, ()) for entry in stack))
                layouts[stack] = _layout(architecture.group(stack[0]), wanted, 1, len(stack), device_type)
    return layouts


def _layout(
    group: LinearGroup, wanted: frozenset[Statistic], tp_size: int, members: int, device_type: str
) -> StatisticsLayout:
    drift = group.drift_width if "drift" in wanted else 0, group.split == "row"
    return StatisticsLayout(
        group.inputs, tp_size, "hessian" in wanted, device_type, members, *drift, with_histogram="histogram" in wanted
    )


def pooled_layouts(needs: Needs, architecture: Architecture, device_type: str) -> dict[int, StatisticsLayout]:
    """Lay out the pooled Hessian of each layer in which the experts' common input needs one."""
    groups = {entry: architecture.group(entry) for entry, wanted in needs.items() if "hessian" in wanted}
    return {
        entry.layer: StatisticsLayout(group.inputs, 1, True, device_type)
        for entry, group in groups.items()
        if group.expert is not None and group.split != "row"
    }


def merge_pooled(accumulators: dict[int, Accumulator], mesh: Mesh) -> dict[int, MergedStatistics]:
    """Sum each layer's pooled Hessian over the DP ranks. All ranks of its stage get it, and so all that solve."""
    for _, accumulator in sorted(accumulators.items()):
        mesh.dp_all_reduce(accumulator.tensors[-1], "sum", False)
    return {layer: MergedStatistics(each.layout, [each.tensors]) for layer, each in accumulators.items()}


def merge_to_solvers(
    accumulators: dict[Stack, Accumulator],
    pooled: dict[int, MergedStatistics],
    layouts: dict[Stack, StatisticsLayout],
    solving_ranks: dict[GroupId, int],
    architecture: Architecture,
    window: Window,
    mesh: Mesh,
) -> dict[GroupId, tuple[MergedStatistics, int]]:
    """Merge each group's statistics onto its solving rank, and return this rank's. Empties `accumulators` as it goes.

    All ranks walk the stacks in one order, with or without samples, so no two can wait for each other. DP ranks merge
    by all-reduce: unlike a reduce, its rounding does not depend on which rank solves.
    """
    of_experts = {stack for stack in layouts if architecture.group(stack[0]).expert is not None}
    for stack in sorted(accumulators):
        for tensor, part in zip(accumulators[stack].tensors, accumulators[stack].parts, strict=True):
            mesh.dp_all_reduce(tensor, part.merge, stack in of_experts)

    merged: dict[GroupId, tuple[MergedStatistics, int]] = {}
    for stack, layout in sorted(layouts.items()):
        local_tensors = accumulators.pop(stack).tensors if stack in accumulators else []
        if stack in of_experts:
            if solved_here := [n for n, group in enumerate(stack) if solving_ranks.get(group) == mesh.world.rank]:
                prior = None if architecture.group(stack[0]).split == "row" else pooled.get(stack[0].layer)
                kept = MergedStatistics(layout, [local_tensors], True, prior).of_members(solved_here)
                merged |= {stack[member]: (kept, place) for place, member in enumerate(solved_here)}
            continue
        solver = solving_ranks[stack[0]]
        pp_rank, dp_rank = window.stage_of(stack[0].layer), mesh.positions[solver].dp_rank
        holders = [mesh.rank_at(Position(tp_rank, pp_rank, dp_rank)) for tp_rank in range(layout.tp_size)]
        if solver == mesh.world.rank:
            received = [
                local_tensors
                if holder == solver
                else [mesh.receive(part.shape, part.dtype, holder) for part in layout.parts(tp_rank)]
                for tp_rank, holder in enumerate(holders)
            ]
            merged[stack[0]] = MergedStatistics(layout, received), 0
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
