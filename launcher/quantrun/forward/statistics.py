"""A linear's input statistics, divided among the ranks of a TP group.

The Hessian is symmetric, so only its upper block triangle is accumulated. That is cut into panels, each a band of rows
from the diagonal to the right edge, and every TP rank takes an equal part of them.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from quantrun.distributed.layout import consecutive_ranges, even_split
from quantrun.plan.cost import hessian_panels
from quantrun.process.compute import on_tensor_cores, product_in_float32
from quantrun.quant.statistics import InputStatistics


class StatisticSpec(NamedTuple):
    """Describes one tensor of an `Accumulator`, and how the DP ranks merge it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    merge: Literal["sum", "max"]


@dataclass(frozen=True)
class StatisticsLayout:
    """Says which TP rank holds what of one input's statistics.

    Each has the token count, the maxima of its channels and, with a Hessian, its panels. The panels lie end to end in
    one tensor, so that a single exchange moves them all.
    """

    width: int
    # How many TP ranks divide the statistics.
    tp_size: int
    with_hessian: bool
    device_type: str
    # The methods count `tp_rank` from this one. An expert's statistics are all on the one TP rank that holds it.
    first_tp_rank: int = 0

    def channels(self, tp_rank: int) -> range:
        return consecutive_ranges(even_split(self.width, self.tp_size))[tp_rank]

    def panels(self, tp_rank: int) -> list[range]:
        """Return the Hessian's rows in each of a TP rank's panels."""
        if not self.with_hessian:
            return []
        # The panels are dealt to the TP ranks back and forth, so each long panel is paired with a short one.
        cycle, panels = 2 * self.tp_size, hessian_panels(self.width, self.tp_size, self.device_type)
        return [rows for index, rows in enumerate(panels) if rows and index % cycle in (tp_rank, cycle - 1 - tp_rank)]

    def panel_views(self, tp_rank: int, tensors: list[torch.Tensor]) -> list[tuple[range, torch.Tensor]]:
        """Return the rows of each of a TP rank's panels, with the panel as a matrix that is a view into `tensors`."""
        sizes = self._panel_sizes(tp_rank)
        pieces = zip(self.panels(tp_rank), tensors[2].split(sizes) if sizes else (), strict=True)
        return [(rows, piece.view(len(rows), -1)) for rows, piece in pieces]

    def _panel_sizes(self, tp_rank: int) -> list[int]:
        return [len(rows) * (self.width - rows.start) for rows in self.panels(tp_rank)]

    def parts(self, tp_rank: int) -> list[StatisticSpec]:
        """Describe the tensors that a TP rank holds, in their order."""
        panel_elements = sum(self._panel_sizes(tp_rank))
        return [
            StatisticSpec((1,), torch.int64, "sum"),
            StatisticSpec((len(self.channels(tp_rank)),), torch.float32, "max"),
            *([StatisticSpec((panel_elements,), torch.float32, "sum")] if panel_elements else []),
        ]


class MergedStatistics(NamedTuple):
    """Holds every TP rank's tensors, merged over the DP ranks. In this form the Hessian takes half the memory."""

    layout: StatisticsLayout
    by_tp_rank: list[list[torch.Tensor]]

    @property
    def channel_max(self) -> torch.Tensor:
        return torch.cat([tensors[1] for tensors in self.by_tp_rank])

    def assemble(self) -> InputStatistics:
        """Join the TP ranks' tensors into the whole input's statistics, with a full symmetric Hessian."""
        (layout, by_tp_rank), channel_max = self, self.channel_max
        hessian = None
        if layout.with_hessian:
            hessian = torch.empty(layout.width, layout.width, device=channel_max.device)
            for tp_rank, tensors in enumerate(by_tp_rank):
                for rows, panel in layout.panel_views(tp_rank, tensors):
                    hessian[rows.start :, rows.start : rows.stop] = panel.T
                    hessian[rows.start : rows.stop, rows.start :] = panel
        return InputStatistics(int(by_tp_rank[0][0]), channel_max, hessian)


class Accumulator:
    """Holds one TP rank's running statistics of one input."""

    def __init__(self, layout: StatisticsLayout, tp_rank: int, device: torch.device) -> None:
        self.tensors = [torch.zeros(part.shape, dtype=part.dtype, device=device) for part in layout.parts(tp_rank)]
        self.channels = layout.channels(tp_rank)
        self.panels = layout.panel_views(tp_rank, self.tensors)

    def add_channels(self, local: torch.Tensor) -> None:
        """Update the token count and the channel maxima. `local` is [tokens, this TP rank's channels]."""
        tokens, channel_max = self.tensors[:2]
        tokens += len(local)
        torch.maximum(channel_max, torch.maximum(local.amax(dim=0), -local.amin(dim=0)), out=channel_max)

    def add_hessian(self, whole: torch.Tensor) -> None:
        """Update this TP rank's panels. `whole` is [tokens, all channels], as they pair channels of different ranks."""
        whole = whole if on_tensor_cores(whole) else whole.float()
        for rows, panel in self.panels:
            left, right = whole[:, rows.start : rows.stop].T, whole[:, rows.start :]
            if whole.dtype == torch.float32:
                panel.addmm_(left, right)
            else:
                panel += product_in_float32(left, right)
