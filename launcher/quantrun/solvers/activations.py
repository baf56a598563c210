"""Rounding activations as a server does."""

from collections.abc import Callable

import torch

from quantrun.quantized import Grid, as_blocks, per_block
from quantrun.schemes import NumberFormat
from quantrun.solvers.grid import fit_grid, storable_scale
from quantrun.solvers.rounding import round_in_place


def rounded_activations(
    number_format: NumberFormat, scale: float | torch.Tensor | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """`scale` is the calibrated one, or one for each row. Finer scales follow from each token's own values."""

    def rounded(values: torch.Tensor) -> torch.Tensor:
        rows = values.flatten(0, -2).float()
        if isinstance(scale, torch.Tensor):
            static: torch.Tensor | None = scale[:, None]
        else:
            static = None if scale is None else rows.new_full((1, 1), scale)
        if static is None and number_format.kind == "int" and number_format.symmetric:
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
            grid = Grid(scale=storable_scale(exact, torch.float8_e4m3fn), global_scale=static)
        step, offset = per_block(grid.step), None if grid.zero_point is None else per_block(grid.zero_point)
        scaled = as_blocks(rows, grid.scale.shape) / step
        codes = (
            round_in_place(scaled, number_format)
            if offset is None
            else round_in_place(scaled.add_(offset), number_format).sub_(offset)
        )
        return codes.mul_(step).reshape(values.shape).to(values.dtype)

    return rounded
