"""The input statistics of a stack of fused groups, divided among the ranks of a TP group.

The Hessian is symmetric, so only its lower block triangle is accumulated. That is cut into panels, each a band of
columns from the diagonal down, and every TP rank takes an equal part of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

import torch

from quantrun.distributed.layout import consecutive_ranges, even_split
from quantrun.plan.cost import hessian_panels
from quantrun.process.compute import on_tensor_cores, product_in_float32
from quantrun.quant.statistics import HISTOGRAM_BINS, InputStatistics, add_prior, histogram_bins

_BANDS = 32


class StatisticSpec(NamedTuple):
    """Describes one tensor of an `Accumulator`, and how the DP ranks merge it."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    merge: Literal["sum", "max"]


@dataclass(frozen=True)
class StatisticsLayout:
    """Says which TP rank holds what of a stack's statistics. Every tensor has a row for each member.

    Each has the token count, the maxima of its channels, with a Hessian its panels, and with a drift its channels' rows
    of that. The panels lie end to end in one tensor, so that a single exchange moves them all. A histogram, if one is
    wanted, is whole on TP rank 0.
    """

    width: int
    # How many TP ranks divide the statistics.
    tp_size: int
    with_hessian: bool
    device_type: str
    # A dense group is a stack of one. Experts are whole on one rank, and so have a `tp_size` of 1.
    members: int = 1
    # The drift's columns, or 0 without one.
    drift_width: int = 0
    drift_is_of_outputs: bool = False
    with_histogram: bool = False

    def channels(self, tp_rank: int) -> range:
        return consecutive_ranges(even_split(self.width, self.tp_size))[tp_rank]

    def panels(self, tp_rank: int) -> list[range]:
        """Return the Hessian's columns in each of a TP rank's panels."""
        if not self.with_hessian:
            return []
        # The panels are dealt to the TP ranks back and forth, so each long panel is paired with a short one.
        cycle, panels = 2 * self.tp_size, hessian_panels(self.width, self.tp_size, self.device_type)
        return [span for index, span in enumerate(panels) if span and index % cycle in (tp_rank, cycle - 1 - tp_rank)]

    def panel_views(self, tp_rank: int, tensors: list[torch.Tensor]) -> list[tuple[range, torch.Tensor]]:
        """Return the columns of each of a TP rank's panels, with that panel of every member as a view into `tensors`.

        A panel reaches from the diagonal to the last row.
        """
        sizes = self._panel_sizes(tp_rank)
        pieces = zip(self.panels(tp_rank), tensors[2].split(sizes, dim=1) if sizes else (), strict=True)
        return [(span, piece.unflatten(1, (-1, len(span)))) for span, piece in pieces]

    def _panel_sizes(self, tp_rank: int) -> list[int]:
        return [len(span) * (self.width - span.start) for span in self.panels(tp_rank)]

    def parts(self, tp_rank: int) -> list[StatisticSpec]:
        """Describe the tensors that a TP rank holds, in their order."""
        channels = len(self.channels(tp_rank))
        summed = filter(None, [sum(self._panel_sizes(tp_rank)), channels * self.drift_width])
        return [
            StatisticSpec((self.members,), torch.int64, "sum"),
            StatisticSpec((self.members, channels), torch.float32, "max"),
            *(StatisticSpec((self.members, elements), torch.float32, "sum") for elements in summed),
            *[StatisticSpec((self.members, HISTOGRAM_BINS), torch.int64, "sum")] * self.has_histogram(tp_rank),
        ]

    def has_histogram(self, tp_rank: int) -> bool:
        """Whether this TP rank holds a histogram, as its last tensor. No layout has both a histogram and a drift."""
        return self.with_histogram and tp_rank == 0

    def drift_view(self, tensors: list[torch.Tensor]) -> torch.Tensor:
        """Return a TP rank's part of the drift as [members, its channels, width], a view into its `tensors`."""
        return torch.unflatten(tensors[-1], 1, (-1, self.drift_width))


@dataclass(frozen=True)
class MergedStatistics:
    """Holds every TP rank's tensors, merged over the DP ranks. In this form the Hessian takes half the memory."""

    layout: StatisticsLayout
    by_tp_rank: list[list[torch.Tensor]]
    # Whether they are experts', whose Hessians get a prior, and the layer's pooled statistics of that input, if any.
    has_prior: bool = False
    pooled: "MergedStatistics | None" = None

    @cached_property
    def tokens(self) -> list[int]:
        return self.by_tp_rank[0][0].tolist()

    @cached_property
    def channel_max_on_host(self) -> torch.Tensor:
        return torch.cat([tensors[1] for tensors in self.by_tp_rank], dim=1).cpu()

    @cached_property
    def histograms_on_host(self) -> torch.Tensor:
        assert self.layout.with_histogram
        return self.by_tp_rank[0][-1].cpu()

    def of_members(self, members: Sequence[int]) -> "MergedStatistics":
        """Return the statistics of some members, in a copy unless they are all."""
        if len(members) == self.layout.members:
            return self
        picked = [[torch.stack([tensor[n] for n in members]) for tensor in tensors] for tensors in self.by_tp_rank]
        return replace(self, layout=replace(self.layout, members=len(members)), by_tp_rank=picked)

    def assemble(self, members: Sequence[int]) -> InputStatistics:
        """Join the TP ranks' tensors into these members' whole statistics, with full symmetric Hessians."""
        layout, by_tp_rank = self.layout, self.of_members(members).by_tp_rank
        channel_max, hessian = torch.cat([tensors[1] for tensors in by_tp_rank], dim=1), None
        if layout.with_hessian:
            hessian = torch.empty(len(members), layout.width, layout.width, device=channel_max.device)
            for tp_rank, tensors in enumerate(by_tp_rank):
                for span, panels in layout.panel_views(tp_rank, tensors):
                    hessian[:, span.start : span.stop, span.start :] = panels.mT
                    hessian[:, span.start :, span.start : span.stop] = panels
            if self.has_prior:
                pooled = self.pooled.assemble([0]).hessian if self.pooled else None
                add_prior(hessian, by_tp_rank[0][0], None if pooled is None else pooled[0])
        drift = torch.cat(list(map(layout.drift_view, by_tp_rank)), dim=1) if layout.drift_width else None
        tokens = tuple(self.tokens[member] for member in members)
        return InputStatistics(tokens, channel_max, hessian, drift, layout.drift_is_of_outputs)


class Accumulator:
    """Holds one TP rank's running statistics of a stack's inputs."""

    def __init__(self, layout: StatisticsLayout, tp_rank: int, device: torch.device) -> None:
        self.layout, self.parts = layout, layout.parts(tp_rank)
        self.tensors = [torch.zeros(part.shape, dtype=part.dtype, device=device) for part in self.parts]
        self.channels = layout.channels(tp_rank)
        self.panels = layout.panel_views(tp_rank, self.tensors)
        self.drift = layout.drift_view(self.tensors) if layout.drift_width else None
        self.histograms = self.tensors[-1] if layout.has_histogram(tp_rank) else None

    def add_channels(self, local: torch.Tensor, member: int = 0) -> None:
        """Update a member's token count and channel maxima. `local` is [tokens, this TP rank's channels]."""
        tokens, channel_max = (tensor[member] for tensor in self.tensors[:2])
        tokens += len(local)
        # A CPU reduces a few long rows three times as fast as many short ones.
        bands = local.unflatten(0, (_BANDS if local.is_cpu and not len(local) % _BANDS else len(local), -1))
        torch.maximum(channel_max, torch.maximum(bands.amax(dim=0), -bands.amin(dim=0)).amax(dim=0), out=channel_max)

    def add_hessian(self, whole: torch.Tensor, member: int = 0) -> None:
        """Update a member's panels, if any. `whole` is [tokens, all channels], as a panel spans all TP ranks."""
        whole = whole.float() if self.panels and not on_tensor_cores(whole) else whole
        for span, panels in self.panels:
            _add_product(panels[member], whole[:, span.start :].T, whole[:, span.start : span.stop])

    def add_histograms(self, whole: torch.Tensor, members: torch.Tensor | int = 0) -> None:
        """Count the block maxima of `whole` [tokens, all channels] in the histograms, if there are any.

        `members` is the member of all rows, or that of each row. Rows of a member that is not in the stack are skipped.
        """
        if self.histograms is None:
            return
        if isinstance(members, int):
            members = torch.full((len(whole),), members, device=whole.device)
        bins, known = histogram_bins(whole), members.clamp(0, len(self.histograms) - 1)
        counts = (known == members).long()[:, None].expand_as(bins)
        self.histograms.view(-1).index_add_(0, bins.add_(known[:, None] * HISTOGRAM_BINS).flatten(), counts.flatten())

    def add_drift(self, local: torch.Tensor, lacking: torch.Tensor, member: int = 0) -> None:
        """Update a member's drift. `local` is [tokens, this TP rank's channels], and `lacking` [tokens, width]."""
        assert self.drift is not None
        _add_product(self.drift[member], local.T, lacking.to(local.dtype))


def _add_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    else:
        total.add_(product_in_float32(left, right))
