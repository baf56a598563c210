"""Triton kernels that serve all of a shard's experts in one launch, and find each one's rows on the device.

torch's grouped product will not do: it rounds H to 16 bits, and outside bfloat16 on the newest GPUs it reads the rows'
counts on the host. The experts' tensors are reached through tables of addresses, in which 0 stands for none. So they
need not be stacked, and each can be freed alone.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from quantrun.forward.routed_rows import RoutedRows, run_edges
from quantrun.forward.statistics import Accumulator
from quantrun.forward.transfers import to_device

# So many tiles of rows run side by side, and share a weight's tile while it is in the L2 cache.
_BAND = 8


class RoutedOnDevice(RoutedRows):
    """The host never learns which rows are an expert's, so it keeps them all."""

    def __init__(self, owners: torch.Tensor, experts: int) -> None:
        self.owners, self._edges = owners, run_edges(owners, experts)

    def times(self, inputs: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        inputs, weights = inputs.contiguous(), [weight.contiguous() for weight in weights]
        # An address says nothing of what lies there.
        assert {(own.dtype, *own.shape) for own in weights} == {(inputs.dtype, len(weights[0]), inputs.shape[1])}
        outputs, tiling = inputs.new_empty(len(inputs), len(weights[0])), _tiling(inputs)
        (rows, width), side = outputs.shape, tiling["SIDE"]
        band = min(_BAND, triton.cdiv(rows, side))
        _multiply[band, triton.cdiv(width, side), triton.cdiv(rows, side * band)](
            *(inputs, self._addresses(weights), outputs, self.owners, self._edges),
            *(rows, len(weights), inputs.shape[1], width),
            **tiling,
        )
        return outputs

    def measure(self, inputs: torch.Tensor, shares: Sequence[Accumulator | None]) -> None:
        if not any(shares):
            return
        inputs, tiling = inputs.contiguous(), _tiling(inputs)
        width, side = inputs.shape[1], tiling["SIDE"]
        tokens, maxima = (self._addresses([own.tensors[part] if own else None for own in shares]) for part in (0, 1))
        _add_channels[triton.cdiv(width, side), len(shares)](inputs, tokens, maxima, self._edges, width, **tiling)
        # All that have panels have the same ones.
        if panels := next((own.panels for own in shares if own and own.panels), None):
            hessians = self._addresses([own.tensors[2] if own and own.panels else None for own in shares])
            for span, panel in panels:
                _add_panel[triton.cdiv(len(span), side), triton.cdiv(panel.shape[1], side), len(shares)](
                    inputs, hessians, self._edges, width, panel.storage_offset(), span.start, len(span), **tiling
                )

    def _addresses(self, tensors: Sequence[torch.Tensor | None]) -> torch.Tensor:
        """Each has an allocation of its own, which a GPU aligns."""
        return to_device(torch.tensor([0 if own is None else own.data_ptr() for own in tensors]), self.owners.device)


def _tiling(inputs: torch.Tensor) -> dict[str, int]:
    """A result's tile is SIDE x SIDE, and takes DEPTH terms at a time. It fits the shared memory of any Ampere GPU."""
    side, depth, warps = (64, 32, 4) if inputs.dtype == torch.float32 else (128, 64, 8)
    return {"SIDE": side, "DEPTH": depth, "num_warps": warps, "num_stages": 3}


@triton.jit(do_not_specialize=["rows", "experts"])
def _multiply(
    inputs: tl.tensor,
    weights: tl.tensor,
    outputs: tl.tensor,
    owners: tl.tensor,
    edges: tl.tensor,
    rows: tl.tensor,
    experts: tl.tensor,
    input_width: tl.tensor,
    output_width: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """A tile whose rows belong to several experts takes them in turn, with the others' rows as zeros."""
    top = (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * SIDE
    row = top + tl.arange(0, SIDE)
    column = tl.program_id(1).to(tl.int64) * SIDE + tl.arange(0, SIDE)
    first = tl.load(owners + tl.minimum(top, rows - 1))
    last = tl.load(owners + tl.minimum(top + SIDE, rows) - 1)
    total = tl.zeros((SIDE, SIDE), tl.float32)
    for expert in range(first, tl.minimum(last + 1, experts)):
        start = tl.maximum(tl.load(edges + expert), top)
        stop = tl.load(edges + expert + 1)
        weight = tl.multiple_of(tl.load(weights + expert).to(inputs.dtype), 16)
        is_own = (row >= start) & (row < stop)
        for done in range(0, tl.where(start < stop, input_width, 0), DEPTH):
            term = done + tl.arange(0, DEPTH)
            is_term = term < input_width
            left = tl.load(inputs + row[:, None] * input_width + term[None, :], is_own[:, None] & is_term[None, :], 0.0)
            in_weight = is_term[:, None] & (column[None, :] < output_width)
            right = tl.load(weight + column[None, :] * input_width + term[:, None], in_weight, 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
    in_outputs = (row[:, None] < rows) & (column[None, :] < output_width)
    tl.store(outputs + row[:, None] * output_width + column[None, :], total.to(outputs.dtype.element_ty), in_outputs)


@triton.jit
def _add_channels(
    inputs: tl.tensor,
    tokens: tl.tensor,
    maxima: tl.tensor,
    edges: tl.tensor,
    width: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    expert = tl.program_id(1)
    start = tl.load(edges + expert)
    stop = tl.load(edges + expert + 1)
    address = tl.load(maxima + expert)
    if (address != 0) & (start < stop):
        column = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
        is_column = column < width
        places = address.to(tl.pointer_type(tl.float32)) + column
        largest = tl.load(places, is_column, 0.0)
        for done in range(0, (stop - start).to(tl.int32), DEPTH):
            row = start + done + tl.arange(0, DEPTH)
            is_own = (row[:, None] < stop) & is_column[None, :]
            values = tl.load(inputs + row[:, None] * width + column[None, :], is_own, 0.0).to(tl.float32)
            # A maximum would drop NaN, and the run must stop at it.
            largest = tl.maximum(largest, tl.max(tl.where(values == values, tl.abs(values), float("inf")), 0))
        tl.store(places, largest, is_column)
        if tl.program_id(0) == 0:
            tl.atomic_add(tl.load(tokens + expert).to(tl.pointer_type(tl.int64)), stop - start)


@triton.jit
def _add_panel(
    inputs: tl.tensor,
    hessians: tl.tensor,
    edges: tl.tensor,
    width: tl.tensor,
    offset: tl.tensor,
    corner: tl.tensor,
    height: tl.tensor,
    SIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The panel is H[corner : corner + height, corner :], and starts at `offset` among the expert's panels."""
    expert = tl.program_id(2)
    start = tl.load(edges + expert)
    stop = tl.load(edges + expert + 1)
    address = tl.load(hessians + expert)
    if (address != 0) & (start < stop):
        down = tl.program_id(0) * SIDE + tl.arange(0, SIDE)
        across = tl.program_id(1) * SIDE + tl.arange(0, SIDE)
        is_down = down < height
        is_across = across < width - corner
        total = tl.zeros((SIDE, SIDE), tl.float32)
        for done in range(0, (stop - start).to(tl.int32), DEPTH):
            row = start + done + tl.arange(0, DEPTH)
            corners = inputs + row * width + corner
            left = tl.load(corners[None, :] + down[:, None], (row[None, :] < stop) & is_down[:, None], 0.0)
            right = tl.load(corners[:, None] + across[None, :], (row[:, None] < stop) & is_across[None, :], 0.0)
            total = tl.dot(left, right, total, input_precision="ieee")
        panel = tl.multiple_of(address.to(tl.pointer_type(tl.float32)), 16) + offset
        places = panel + down[:, None].to(tl.int64) * (width - corner) + across[None, :]
        in_panel = is_down[:, None] & is_across[None, :]
        tl.store(places, tl.load(places, in_panel) + total, in_panel)
