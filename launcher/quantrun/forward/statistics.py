"""A linear's input statistics, divided among the shards of a tensor-parallel group.

H is symmetric, so only its upper block triangle is gathered. That is cut into panels, each a band of rows
from the diagonal to the right edge, and every shard takes an equal share of them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from quantrun.distributed.layout import consecutive_ranges, even_split
from quantrun.plan.cost import hessian_panels
from quantrun.process.compute import on_tensor_cores, product_in_float32
from quantrun.quant.statistics import InputStatistics


class StatisticSpec(NamedTuple):
    """One tensor of a share, and how replicas combine it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    merge: Literal["sum", "max"]


@dataclass(frozen=True)
class StatisticsLayout:
    """Who holds what of one input's statistics. A share is [tokens, channel maxima], and with H its panels.

    The panels lie end to end in one tensor, so that a single exchange moves them all.
    """

    width: int
    shards: int
    with_hessian: bool
    device_type: str
    # The shards are counted from this one of the group. An expert has a single one, wherever that is.
    first_tp_rank: int = 0

    def channels(self, shard: int) -> range:
        return consecutive_ranges(even_split(self.width, self.shards))[shard]

    def panels(self, shard: int) -> list[range]:
        if not self.with_hessian:
            return []
        # Dealt back and forth, each long panel is paired with a short one.
        cycle, panels = 2 * self.shards, hessian_panels(self.width, self.shards, self.device_type)
        return [rows for index, rows in enumerate(panels) if rows and index % cycle in (shard, cycle - 1 - shard)]

    def panel_views(self, shard: int, share: list[torch.Tensor]) -> list[tuple[range, torch.Tensor]]:
        sizes = self._panel_sizes(shard)
        pieces = zip(self.panels(shard), share[2].split(sizes) if sizes else (), strict=True)
        return [(rows, piece.view(len(rows), -1)) for rows, piece in pieces]

    def _panel_sizes(self, shard: int) -> list[int]:
        return [len(rows) * (self.width - rows.start) for rows in self.panels(shard)]

    def parts(self, shard: int) -> list[StatisticSpec]:
        panel_elements = sum(self._panel_sizes(shard))
        return [
            StatisticSpec((1,), torch.int64, "sum"),
            StatisticSpec((len(self.channels(shard)),), torch.float32, "max"),
            *([StatisticSpec((panel_elements,), torch.float32, "sum")] if panel_elements else []),
        ]


class MergedStatistics(NamedTuple):
    """Every shard's share, summed over the replicas. In this form H takes half the memory."""

    sharing: StatisticsLayout
    shares: list[list[torch.Tensor]]

    @property
    def channel_max(self) -> torch.Tensor:
        return torch.cat([share[1] for share in self.shares])

    def assemble(self) -> InputStatistics:
        (sharing, shares), channel_max = self, self.channel_max
        hessian = None
        if sharing.with_hessian:
            hessian = torch.empty(sharing.width, sharing.width, device=channel_max.device)
            for shard, share in enumerate(shares):
                for rows, panel in sharing.panel_views(shard, share):
                    hessian[rows.start :, rows.start : rows.stop] = panel.T
                    hessian[rows.start : rows.stop, rows.start :] = panel
        return InputStatistics(int(shares[0][0]), channel_max, hessian)


class Accumulator:
    """One shard's running statistics."""

    def __init__(self, sharing: StatisticsLayout, shard: int, device: torch.device) -> None:
        self.tensors = [torch.zeros(part.shape, dtype=part.dtype, device=device) for part in sharing.parts(shard)]
        self.channels = sharing.channels(shard)
        self.panels = sharing.panel_views(shard, self.tensors)

    def add_channels(self, own: torch.Tensor) -> None:
        """`own` is [tokens, this shard's channels]."""
        tokens, channel_max = self.tensors[:2]
        tokens += len(own)
        torch.maximum(channel_max, torch.maximum(own.amax(dim=0), -own.amin(dim=0)), out=channel_max)

    def add_hessian(self, whole: torch.Tensor) -> None:
        """`whole` is [tokens, all channels]: H includes the products of channels on different shards."""
        whole = whole if on_tensor_cores(whole) else whole.float()
        for rows, panel in self.panels:
            left, right = whole[:, rows.start : rows.stop].T, whole[:, rows.start :]
            if whole.dtype == torch.float32:
                panel.addmm_(left, right)
            else:
                panel += product_in_float32(left, right)
