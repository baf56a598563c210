"""Searching for the scales that leave the least output error, among some fractions of each block's range."""

from dataclasses import replace
from functools import cache
from itertools import product

import torch

from quantrun.quant.algorithms import Recipe
from quantrun.quant.grid import block_ranges, global_scale_of, round_in_place, spanning_grid, storable_scale
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.statistics import channel_importance, diagonals
from quantrun.quant.tensors import Grid, as_blocks, per_block

# The search makes many passes over its weights, so on CPU it takes as many as stay in cache.
_CPU_SEARCH_ELEMENTS = 2**17
# Of a small weight, several grids are tried in one operation, up to this many elements on a CPU and on a GPU.
_ELEMENTS_AT_ONCE = {True: 2**18, False: 2**24}
# The multiple of its diagonal that is added to a group's Hessian. With less, the scales fit common inputs at the cost
# of rare ones, such as a text's first token, from which a model makes its attention sink.
_BLOCK_DAMPING = 1.0


def searched_grid(
    weight: torch.Tensor,
    weighting: torch.Tensor,
    recipe: Recipe,
    dtype: torch.dtype,
    global_scale: torch.Tensor | None = None,
) -> Grid:
    """Return the grid on which plain rounding of a stack has the least weighted error.

    `weighting` is each input's importance as [members, inputs], or each group's Hessian as [members, groups, size,
    size]. `global_scale` is given where the weight is only a part of the one that shares it.
    """
    number_format = recipe.weight_format
    low, high = block_ranges(weight, number_format)
    global_scale = global_scale_of(low, high, number_format) if global_scale is None else global_scale
    fractions = _fractions_on(weight.device, number_format, recipe.negative_scales)[:, None, None, None]
    if recipe.negative_scales:
        options = _signed_options(low, high, fractions, number_format, dtype)
    else:
        options = spanning_grid(low * fractions, high * fractions, number_format, dtype, global_scale)
    losses = _losses(as_blocks(weight, low.shape), options, number_format, weighting)
    best = losses.min(dim=0, keepdim=True).indices
    return replace(
        options,
        scale=options.scale.float().gather(0, best)[0].to(options.scale.dtype),
        zero_point=None if options.zero_point is None else options.zero_point.gather(0, best)[0],
    )


def weighting_of(hessian: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    """Return `searched_grid`'s weighting for plain rounding: H's block for each group, or else its diagonal."""
    importance, size = channel_importance(diagonals(hessian)), number_format.group_size
    if number_format.granularity != "group" or not size:
        return importance
    by_group = hessian.view(len(hessian), -1, size, hessian.shape[1] // size, size)
    blocks = by_group.diagonal(dim1=1, dim2=3).permute(0, 3, 1, 2)
    return blocks + torch.diag_embed(_BLOCK_DAMPING * importance.view(len(hessian), -1, size))


def _signed_options(
    low: torch.Tensor, high: torch.Tensor, fractions: torch.Tensor, number_format: NumberFormat, dtype: torch.dtype
) -> Grid:
    """Return grids whose sign puts each block's largest weight on the side that has one code more, as -8 in int4."""
    lowest, highest = number_format.code_range
    larger, smaller = torch.maximum(-low, high), torch.minimum(-low, high)
    spanning = torch.maximum(larger / (0.5 - lowest), smaller / (0.5 + highest))
    scale = storable_scale(spanning * fractions, dtype)
    return Grid(scale=torch.where(high > -low, -scale, scale))


@cache
def _fractions_on(device: torch.device, number_format: NumberFormat, is_signed: bool) -> torch.Tensor:
    return _searched_fractions(number_format, is_signed).to(device)


def _searched_fractions(number_format: NumberFormat, is_signed: bool) -> torch.Tensor:
    """Return the fractions of a block's range that the search tries.

    Below 1 they clip the block's extremes to resolve the rest better.
    """
    if number_format.scale_format == "e8m0":
        return torch.tensor([1.0, 0.5, 2.0])
    if number_format.kind == "float":
        # Above 1, the extreme lands on 4 rather than 6, clear of FP4's widest step.
        return torch.tensor([1.0, 0.87, 0.93, 1.07, 1.14, 1.21, 1.29, 1.37, 1.45, 1.53, 1.62, 1.72])
    if number_format.bits > 4:
        return torch.linspace(1, 0.85, 4)
    if is_signed:
        most, least = {2: (1.0, 0.35), 3: (1.05, 0.6), 4: (1.07, 0.77)}[number_format.bits]
    else:
        most, least = 1, {2: 0.25, 3: 0.45, 4: 0.65}[number_format.bits]
    if number_format.granularity == "channel":
        least *= 0.6
    return torch.linspace(most, least, round((most - least) / 0.05) + 1)


def _losses(blocks: torch.Tensor, options: Grid, number_format: NumberFormat, weighting: torch.Tensor) -> torch.Tensor:
    """Return the weighted squared error of plain rounding, as [options, members, row blocks, column blocks]."""
    steps, (members, rows) = options.step, blocks.shape[:2]
    losses = torch.empty_like(steps)
    at_once = max(1, _CPU_SEARCH_ELEMENTS // blocks.shape[3:].numel()) if blocks.is_cpu else members * rows
    together = max(1, at_once // rows)
    for member, row in product(range(0, members, together), range(0, rows, at_once)):
        part = slice(member, member + together), slice(row, row + at_once)
        chunk, weights = blocks[part], weighting[part[0]]
        count = max(1, _ELEMENTS_AT_ONCE[blocks.is_cpu] // chunk.numel())
        for tried in (slice(first, first + count) for first in range(0, len(steps), count)):
            error = chunk / (step := per_block(steps[tried, *part]))
            if options.zero_point is None:
                round_in_place(error, number_format)
            else:
                zero = per_block(options.zero_point[tried, *part])
                round_in_place(error.add_(zero), number_format).sub_(zero)
            torch.addcmul(chunk, error, step, value=-1, out=error)
            if weights.dim() == 2:
                error.square_().mul_(weights.view(-1, 1, 1, *chunk.shape[3:]))
            else:
                error *= torch.einsum("omrxgi,mgij->omrxgj", error, weights)
            losses[tried, *part] = error.sum(dim=(3, 5))
            del error
    return losses
