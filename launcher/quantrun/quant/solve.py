"""Quantizing one fused group, or a KV cache, as a recipe says."""

import torch

from quantrun.quant.algorithms import Recipe
from quantrun.quant.gptq import gptq_codes
from quantrun.quant.grid import fit_grid, nearest_codes, tensor_scale
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.statistics import InputStatistics, channel_importance, output_energy
from quantrun.quant.tensors import Grid, LinearRecord, QuantizedLinear, SolvedGroup

# The weight error in a linear's record is measured on about this many rows.
_SAMPLED_ROWS = 128


def solve_group(
    weights: dict[str, torch.Tensor],
    statistics: InputStatistics | None,
    recipe: Recipe,
    scale_dtype: torch.dtype,
    row_divisors: dict[str, torch.Tensor] | None = None,
) -> SolvedGroup:
    """Quantize the weights of a fused group, and record the error of each.

    They are stacked as a server fuses them, so a per-tensor or global scale is one for all of them. `row_divisors` are
    what smoothing has divided some weights' rows by. The output error is reported as before that.
    """
    stacked = torch.cat(list(weights.values())).float()
    hessian = statistics.hessian if statistics else None
    number_format = recipe.weight_format
    importance = channel_importance(hessian.diagonal()) if hessian is not None and recipe.scale_search else None
    grid = fit_grid(stacked, number_format, scale_dtype, importance)
    codes, fallbacks = _codes(stacked, grid, hessian, recipe)
    input_scale = None
    if recipe.scheme.has_input_scale:
        assert statistics and recipe.scheme.activations
        input_scale, fallback = activation_scale(statistics.channel_max, recipe.scheme.activations, scale_dtype)
        fallbacks += fallback

    sizes = [len(weight) for weight in weights.values()]
    linears, records = {}, {}
    input_range = _input_range(statistics)
    for name, weight, linear_codes, linear_grid in zip(
        weights, stacked.split(sizes), codes.split(sizes), _split(grid, sizes), strict=True
    ):
        linears[name] = QuantizedLinear(codes=linear_codes, input_scale=input_scale, **vars(linear_grid))
        error = (
            None if hessian is None else _relative_error(weight, linears[name], hessian, (row_divisors or {}).get(name))
        )
        records[name] = LinearRecord(
            statistics.tokens if statistics else 0, error, fallbacks, _weight_error(weight, linears[name]), *input_range
        )
    return SolvedGroup(linears, records)


def activation_scale(
    channel_max: torch.Tensor, number_format: NumberFormat, dtype: torch.dtype
) -> tuple[torch.Tensor, tuple[str, ...]]:
    """Return the static scale that covers `channel_max`, and a fallback sentence if the activations were all zero."""
    largest = channel_max.max()
    if largest > 0:
        return tensor_scale(largest, number_format, dtype), ()
    fallback = "the activations were zero throughout calibration, so their scale covers -1 to 1"
    return tensor_scale(largest + 1, number_format, dtype), (fallback,)


def _codes(
    weight: torch.Tensor, grid: Grid, hessian: torch.Tensor | None, recipe: Recipe
) -> tuple[torch.Tensor, tuple[str, ...]]:
    """Return the codes, and a sentence for each way in which they are not what the recipe asked for."""
    if not recipe.uses_gptq:
        return nearest_codes(weight, grid, recipe.weight_format), ()
    assert hessian is not None
    codes, damping = gptq_codes(weight, hessian, grid, recipe)
    fallbacks = []
    if dead := int((hessian.diagonal() == 0).sum()):
        fallbacks.append(f"{dead} of {weight.shape[1]} input channels were dead, and are plainly rounded")
    if damping != recipe.damping:
        fallbacks.append(f"the Cholesky factorization failed, so damping rose from {recipe.damping:g} to {damping:g}")
    return codes, tuple(fallbacks)


def _split(grid: Grid, sizes: list[int]) -> list[Grid]:
    if len(grid.scale) == 1:
        return [grid] * len(sizes)
    blocks = [size * len(grid.scale) // sum(sizes) for size in sizes]
    zero_points = [None] * len(sizes) if grid.zero_point is None else grid.zero_point.split(blocks)
    return [
        Grid(scale=scale, zero_point=zero_point, global_scale=grid.global_scale)
        for scale, zero_point in zip(grid.scale.split(blocks), zero_points, strict=True)
    ]


def _input_range(statistics: InputStatistics | None) -> tuple[float | None, float | None]:
    if statistics is None or not statistics.tokens:
        return None, None
    return _short(statistics.channel_max.max()), _short(statistics.channel_max.median())


def _weight_error(weight: torch.Tensor, quantized: QuantizedLinear) -> float | None:
    """Return ‖W - Q‖ / ‖W‖ over the first rows: `_SAMPLED_ROWS` of them, rounded up to whole blocks."""
    per_block = len(weight) // len(quantized.scale)
    blocks = -(-_SAMPLED_ROWS // per_block)
    rows = slice(_SAMPLED_ROWS if len(quantized.scale) == 1 else blocks * per_block)
    zero_point = None if quantized.zero_point is None else quantized.zero_point[:blocks]
    grid = Grid(scale=quantized.scale[:blocks], zero_point=zero_point, global_scale=quantized.global_scale)
    return _short((grid.values(quantized.codes[rows]) - weight[rows]).norm() / weight[rows].norm())


def _short(value: torch.Tensor) -> float | None:
    """Round to four significant digits, or return None if the value is not finite."""
    return float(f"{float(value):.4g}") if value.isfinite() else None


def _relative_error(
    weight: torch.Tensor, quantized: QuantizedLinear, hessian: torch.Tensor, row_divisor: torch.Tensor | None
) -> float | None:
    units = 1 if row_divisor is None else row_divisor.double() ** 2
    noise, signal = (
        (output_energy(part, hessian).double() * units).sum() for part in (quantized.decode() - weight, weight)
    )
    ratio = (noise / signal).sqrt()
    return float(ratio) if ratio.isfinite() else None
