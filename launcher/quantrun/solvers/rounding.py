"""Rounding to the nearest value of a grid."""

import torch

from quantrun.quantized import Grid, as_blocks, per_block
from quantrun.schemes import NumberFormat


def code_dtype(number_format: NumberFormat) -> torch.dtype:
    return torch.int8 if number_format.kind == "int" else torch.float8_e4m3fn


def round_in_place(scaled: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    """Move float32 values, in units of their scale, to the nearest code. Ties go to the even one."""
    scaled.clamp_(*number_format.code_range)
    if number_format.kind == "int":
        return scaled.round_()
    if number_format.bits == 8:
        return scaled.copy_(scaled.to(torch.float8_e4m3fn))
    # E2M1 has steps of 0.5 up to 2, of 1 up to 4, and of 2 beyond.
    step = scaled.abs().mul_(0.5).floor_().clamp_(0.5, 2)
    return scaled.div_(step).round_().mul_(step)


def nearest_codes(weight: torch.Tensor, grid: Grid, number_format: NumberFormat) -> torch.Tensor:
    scaled = as_blocks(weight, grid.scale.shape) / per_block(grid.step)
    if grid.zero_point is not None:
        scaled += per_block(grid.zero_point)
    return round_in_place(scaled, number_format).view(weight.shape).to(code_dtype(number_format))
