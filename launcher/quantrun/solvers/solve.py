"""Quantizing one fused group as a recipe says."""

import torch

from quantrun.algorithms import Recipe
from quantrun.quantized import LinearRecord, QuantizedLinear, SolvedGroup
from quantrun.solvers.gptq import channel_importance, gptq_codes
from quantrun.solvers.grid import block_maxima, covering_scale, nearest_codes, search_scale, storable_scale
from quantrun.solvers.statistics import InputStatistics, output_energy


def solve_group(
    weights: dict[str, torch.Tensor], statistics: InputStatistics, recipe: Recipe, scale_dtype: torch.dtype
) -> SolvedGroup:
    """The weights are stacked as a server fuses them, so a per-tensor scale is one for all of them."""
    stacked = torch.cat(list(weights.values())).float()
    scale = _weight_scale(stacked, statistics, recipe, scale_dtype)
    codes, fallbacks = _codes(stacked, scale, statistics, recipe)
    input_scale = None
    if recipe.scheme.activations:
        largest = statistics.channel_max.max().view(1)
        input_scale = storable_scale(covering_scale(largest, recipe.scheme.activations), scale_dtype)
        if largest == 0:
            input_scale = torch.ones_like(input_scale)
            fallbacks.append("the input was zero throughout calibration, so its scale is 1")

    sizes = [weight.shape[0] for weight in weights.values()]
    scales = scale.split(sizes) if scale.shape[0] > 1 else [scale] * len(sizes)
    linears, records = {}, {}
    for name, weight, own_codes, own_scale in zip(
        weights, stacked.split(sizes), codes.split(sizes), scales, strict=True
    ):
        linears[name] = QuantizedLinear(own_codes, own_scale, input_scale)
        error = _relative_error(weight, linears[name], statistics.gram)
        records[name] = LinearRecord(statistics.tokens, error, tuple(fallbacks))
    return SolvedGroup(linears, records)


def _weight_scale(
    weight: torch.Tensor, statistics: InputStatistics, recipe: Recipe, dtype: torch.dtype
) -> torch.Tensor:
    number_format = recipe.scheme.weights
    if recipe.method == "gptq" and recipe.gptq.scale_search:
        assert statistics.gram is not None
        return search_scale(weight, channel_importance(statistics.gram), number_format, dtype)
    return storable_scale(covering_scale(block_maxima(weight, number_format), number_format), dtype)


def _codes(
    weight: torch.Tensor, scale: torch.Tensor, statistics: InputStatistics, recipe: Recipe
) -> tuple[torch.Tensor, list[str]]:
    """The codes, and a sentence for each way in which they are not what the recipe asked for."""
    if recipe.method == "round":
        return nearest_codes(weight, scale, recipe.scheme.weights), []
    assert statistics.gram is not None
    codes, damping = gptq_codes(weight, statistics.gram, scale, recipe.scheme.weights, recipe.gptq)
    fallbacks = []
    if dead := int((statistics.gram.diagonal() == 0).sum()):
        fallbacks.append(f"{dead} of {weight.shape[1]} input channels were dead, and are plainly rounded")
    if damping != recipe.gptq.damping:
        fallbacks.append(
            f"the Cholesky factorization failed, so damping rose from {recipe.gptq.damping:g} to {damping:g}"
        )
    return codes, fallbacks


def _relative_error(weight: torch.Tensor, quantized: QuantizedLinear, gram: torch.Tensor | None) -> float | None:
    if gram is None:
        return None
    signal = output_energy(weight, gram).double().sum()
    ratio = output_energy(quantized.decode().sub_(weight), gram).double().sum() / signal
    return float(ratio.sqrt()) if ratio.isfinite() else None
