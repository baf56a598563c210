"""Grids: choosing scales and zero points, and rounding weights and activations to them.

Each scale is rounded to what checkpoints store before any code is chosen.
"""

from collections.abc import Callable

import torch

from quantrun.quant.schemes import FP8_MAX, NumberFormat, SharedFormat
from quantrun.quant.tensors import Grid, as_blocks, per_block

# Keeps 1 / scale far from overflowing, also where a block is all zeros.
_SMALLEST_SCALE = 2.0**-64
_EXPONENT_BITS = 0x7F800000


def code_dtype(number_format: NumberFormat) -> torch.dtype:
    return torch.int8 if number_format.kind == "int" else torch.float8_e4m3fn


def round_in_place(scaled: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    """Move float32 values, in units of their scale, to the nearest code. Ties go to the even one."""
    scaled.clamp_(*number_format.code_range)
    if number_format.kind == "int":
        return scaled.round_()
    if number_format.bits == 8:
        return scaled.copy_(scaled.to(torch.float8_e4m3fn))
    relative, least = number_format.spacings
    power_of_two = (scaled.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
    step = power_of_two.mul_(relative).clamp_(min=least)
    return scaled.div_(step).round_().mul_(step)


def nearest_codes(weight: torch.Tensor, grid: Grid, number_format: NumberFormat) -> torch.Tensor:
    scaled = as_blocks(weight, grid.scale.shape) / per_block(grid.step)
    if grid.zero_point is not None:
        scaled += per_block(grid.zero_point)
    return round_in_place(scaled, number_format).view(weight.shape).to(code_dtype(number_format))


def storable_scale(exact: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round scales to the nearest finite, positive value of `dtype`."""
    limits = torch.finfo(dtype)
    subnormal_step = limits.tiny * limits.eps
    exact = exact.clamp(max(_SMALLEST_SCALE, subnormal_step), limits.max)
    nearest = exact.to(dtype).float()
    # Subnormals are so coarse that the one below could clip badly.
    clips = (nearest < limits.tiny) & (nearest < 0.99 * exact)
    return torch.where(clips, nearest + subnormal_step, nearest).to(dtype)


def tensor_scale(largest: torch.Tensor, number_format: NumberFormat, dtype: torch.dtype) -> torch.Tensor:
    """Return the one scale [1] of a tensor whose values reach ±`largest`, or the global scale above its FP8 ones."""
    return tensor_scales(largest.view(1), number_format, dtype)


def tensor_scales(largest: torch.Tensor, number_format: NumberFormat, dtype: torch.dtype) -> torch.Tensor:
    """Return `tensor_scale` for each element of `largest`."""
    exact = largest.float() / number_format.code_range[1]
    if number_format.scale_format == "e4m3":
        return storable_scale(exact / FP8_MAX, torch.float32)
    return storable_scale(exact, dtype)


def fit_grid(weight: torch.Tensor, number_format: NumberFormat, dtype: torch.dtype) -> Grid:
    """Return the grid that covers each block of a weight, or of each weight in a stack."""
    low, high = block_ranges(weight, number_format)
    return spanning_grid(low, high, number_format, dtype, global_scale_of(low, high, number_format))


def block_ranges(weight: torch.Tensor, number_format: NumberFormat) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the least and the greatest value of each block that shares a scale. Each range includes zero."""
    if isinstance(number_format, SharedFormat) and number_format.granularity == "tensor":
        high = weight.new_full((*weight.shape[:-2], 1, 1), number_format.largest)
        return -high, high
    blocks = as_blocks(weight, number_format.scale_shape(*weight.shape[-2:]))
    return blocks.amin(dim=(-3, -1)).clamp_(max=0), blocks.amax(dim=(-3, -1)).clamp_(min=0)


def global_scale_of(low: torch.Tensor, high: torch.Tensor, number_format: NumberFormat) -> torch.Tensor | None:
    """Return the scale above the FP8 scales of blocks with these ranges, or None if the format has none."""
    if number_format.scale_format != "e4m3":
        return None
    largest = torch.maximum(-low, high).amax(dim=(-2, -1))[..., None]
    if isinstance(number_format, SharedFormat):
        largest.fill_(number_format.largest)
    return tensor_scales(largest, number_format, torch.float32)


def spanning_grid(
    low: torch.Tensor,
    high: torch.Tensor,
    number_format: NumberFormat,
    dtype: torch.dtype,
    global_scale: torch.Tensor | None,
) -> Grid:
    """Return the grid whose codes span each block's range from `low` to `high`."""
    lowest, highest = number_format.code_range
    if not number_format.symmetric:
        # The lowest code is never the zero point, which GPTQ checkpoints could not store.
        levels = highest - lowest
        exact = torch.maximum(high / levels - low / levels, high / (levels - 1))
        # Rounded up: over 255 levels, the bfloat16 value below would clip a whole step.
        scale = storable_scale(exact * (1 + torch.finfo(dtype).eps / 2), dtype)
        return Grid(scale=scale, zero_point=(lowest - low / scale).round().clamp(lowest + 1, highest).to(torch.int8))
    exact = torch.maximum(-low, high) / highest
    if global_scale is not None:
        return Grid(
            scale=storable_scale(exact / global_scale[..., None], torch.float8_e4m3fn), global_scale=global_scale
        )
    if number_format.scale_format == "e8m0":
        return Grid(scale=storable_scale(exact, torch.float32).log2().ceil().exp2())
    return Grid(scale=storable_scale(exact, dtype))


def rounded_activations(
    number_format: NumberFormat, scale: float | torch.Tensor | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return a function that quantizes activations and decodes them again, as a server would round them.

    `scale` is the calibrated scale, or one for each row, or None for a dynamic format. Finer scales follow from each
    token's values.
    """

    def rounded(values: torch.Tensor) -> torch.Tensor:
        rows = values.flatten(0, -2).float()
        if isinstance(scale, torch.Tensor):
            static: torch.Tensor | None = scale[:, None]
        else:
            static = None if scale is None else rows.new_full((1, 1), scale)
        is_plain_int = number_format.kind == "int" and number_format.scale_format == "model"
        if static is None and is_plain_int and number_format.symmetric:
            # compressed-tensors and torchao spread the values over both ends of the range.
            largest = as_blocks(rows.abs(), number_format.scale_shape(*rows.shape)).amax(dim=(1, 3))
            grid = Grid(scale=storable_scale(largest / (number_format.code_range[1] + 0.5), torch.float32))
        elif static is None:
            grid = fit_grid(rows, number_format, torch.float32)
        elif number_format.granularity == "tensor":
            grid = Grid(scale=static)
        else:
            largest = as_blocks(rows.abs(), number_format.scale_shape(*rows.shape)).amax(dim=(1, 3))
            exact = largest / number_format.code_range[1] / static
            grid = Grid(scale=storable_scale(exact, torch.float8_e4m3fn).float() * static)
        step, offset = per_block(grid.step), None if grid.zero_point is None else per_block(grid.zero_point)
        scaled = as_blocks(rows, grid.scale.shape) / step
        codes = (
            round_in_place(scaled, number_format)
            if offset is None
            else round_in_place(scaled.add_(offset), number_format).sub_(offset)
        )
        return codes.mul_(step).reshape(values.shape).to(values.dtype)

    return rounded
