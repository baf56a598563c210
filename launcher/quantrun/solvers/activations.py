"""Rounding activations as a server does."""

from collections.abc import Callable

import torch

from quantrun.quantized import Grid, as_blocks
from quantrun.schemes import NumberFormat
from quantrun.solvers.grid import fit_grid, storable_scale
from quantrun.solvers.rounding import nearest_codes


def rounded_activations(
    number_format: NumberFormat, scale: torch.Tensor | None
) -> Callable[[torch.Tensor], torch.Tensor]:
    """`scale` is the calibrated one, where the format has such. Finer ones follow from each token's own values."""
    static = None if scale is None else scale.float().clone()

    def rounded(values: torch.Tensor) -> torch.Tensor:
        rows = values.flatten(0, -2).float()
        if static is None:
            grid = fit_grid(rows, number_format, torch.float32)
        elif number_format.granularity == "tensor":
            grid = Grid(scale=static.to(rows.device).view(1, 1))
        else:
            overall = static.to(rows.device)
            largest = as_blocks(rows.abs(), number_format.scale_shape(*rows.shape)).amax(dim=(1, 3))
            exact = largest / number_format.code_range[1] / overall
            grid = Grid(scale=storable_scale(exact, torch.float8_e4m3fn), global_scale=overall)
        return grid.values(nearest_codes(rows, grid, number_format)).view(values.shape).to(values.dtype)

    return rounded
