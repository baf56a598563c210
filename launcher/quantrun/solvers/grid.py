"""Scales, and rounding to the values that they span."""

import torch

from quantrun.quantized import as_blocks, per_block
from quantrun.schemes import NumberFormat

# Keeps 1 / scale far from overflowing, also where a block is all zeros.
_SMALLEST_SCALE = 2.0**-64
# Fractions of the scale that just covers a group. Below 1 they clip its extremes to resolve the rest better.
_SEARCHED_FRACTIONS = (1.05, 1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7)
# The search makes many passes over its weights, so on CPU it takes as many as stay in cache.
_CPU_SEARCH_ELEMENTS = 2**17


def storable_scale(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The nearest finite, positive value of `dtype`. Codes are chosen for this, never for `exact`."""
    limits = torch.finfo(dtype)
    exact = exact.clamp(max(_SMALLEST_SCALE, limits.tiny * limits.eps), limits.max)
    nearest = exact.to(dtype)
    # float16's subnormals are so coarse that the one below would clip badly.
    return torch.where(nearest < 0.99 * exact, nearest + limits.tiny * limits.eps, nearest)


def covering_scale(largest: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    """The exact scale at which the codes span ±`largest`."""
    low, high = number_format.code_range
    return largest / ((high - low) / 2)


def block_maxima(weight: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    rows, columns = number_format.block_shape(*weight.shape)
    return as_blocks(weight, (weight.shape[0] // rows, weight.shape[1] // columns)).abs().amax(dim=(1, 3))


def round_in_place(scaled: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    """Move float32 values that were divided by their scale to the nearest code."""
    scaled.clamp_(*number_format.code_range)
    if number_format.kind == "int":
        return scaled.round_()
    return scaled.copy_(scaled.to(torch.float8_e4m3fn))


def code_dtype(number_format: NumberFormat) -> torch.dtype:
    return torch.int8 if number_format.kind == "int" else torch.float8_e4m3fn


def nearest_codes(weight: torch.Tensor, scale: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    scaled = as_blocks(weight, scale.shape) / per_block(scale)
    return round_in_place(scaled, number_format).view(weight.shape).to(code_dtype(number_format))


def search_scale(
    weight: torch.Tensor, importance: torch.Tensor, number_format: NumberFormat, dtype: torch.dtype
) -> torch.Tensor:
    """For each group, the scale with the least squared error, weighted by `importance` [inputs]."""
    rows = max(1, _CPU_SEARCH_ELEMENTS // weight.shape[1]) if weight.is_cpu else weight.shape[0]
    chosen = []
    for chunk in weight.split(rows):
        covering = covering_scale(block_maxima(chunk, number_format), number_format)
        blocks = as_blocks(chunk, covering.shape)
        weighting = importance.view(covering.shape[1], -1)
        candidates = storable_scale(torch.stack([covering * part for part in _SEARCHED_FRACTIONS]), dtype)
        losses = []
        for scale in map(per_block, candidates):
            error = round_in_place(blocks / scale, number_format).mul_(scale).sub_(blocks)
            losses.append(error.square_().mul_(weighting).sum(dim=(1, 3)))
        chosen.append(candidates.gather(0, torch.stack(losses, dim=-1).argmin(dim=-1)[None])[0])
    return torch.cat(chosen)
