"""Hooks that take statistics and watch for NaN while batches pass through a stage."""

from collections.abc import Collection
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from quantrun.engine.collectives import Mesh
from quantrun.engine.shares import Share, Sharing
from quantrun.families import Family, LinearGroup
from quantrun.journal import GroupId
from quantrun.sources.weights import all_finite


class NonFinite(NamedTuple):
    """Sorts in the order of the forward pass, so that the least is the origin."""

    layer: int
    step: int
    place: str


class Meter:
    """Measures the input of each wanted group once. Nothing here makes the host wait for a GPU."""

    def __init__(
        self,
        layers: dict[int, nn.Module],
        family: Family,
        sharings: dict[str, Sharing],
        wanted: Collection[GroupId],
        mesh: Mesh,
    ) -> None:
        self.shares: dict[GroupId, Share] = {}
        # Set before each batch: which of its rows are tokens, or None if it has no padding.
        self.real_rows: torch.Tensor | None = None
        self._family, self._sharings, self._mesh = family, sharings, mesh
        self._finite_outputs = {index: torch.tensor(True, device=mesh.device) for index in layers}
        for index, layer in layers.items():
            layer.register_forward_hook(partial(self._check_output, index))
            for group in family.groups:
                if (group_id := GroupId(index, group.name)) in wanted:
                    self.shares[group_id] = Share(sharings[group.name], mesh.position.shard, mesh.device)
                    first_linear = layer.get_submodule(group.linears[0])
                    first_linear.register_forward_pre_hook(partial(self._measure, index, group))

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
        share = self.shares[GroupId(layer, group.name)]
        tokens = self._real_tokens(arguments[0])
        is_sharded = group.split == "row"
        share.add_channels(tokens if is_sharded else tokens[:, share.channels.start : share.channels.stop])
        if self._sharings[group.name].with_gram:
            share.add_gram(self._mesh.gather_channels(tokens) if is_sharded else tokens)

    def _check_output(self, layer: int, module: nn.Module, arguments: object, output: torch.Tensor) -> None:
        self._finite_outputs[layer] &= all_finite(self._real_tokens(output))

    def _real_tokens(self, activations: torch.Tensor) -> torch.Tensor:
        rows = activations.flatten(0, -2)
        return rows if self.real_rows is None else rows.index_select(0, self.real_rows)
