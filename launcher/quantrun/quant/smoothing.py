"""Choosing the smoothing vector s, by which a group's input is divided and its weight's columns are multiplied.

SmoothQuant is Xiao et al., arXiv:2211.10438; AWQ is Lin et al., arXiv:2306.00978.
"""

import torch

from quantrun.quant.algorithms import Recipe
from quantrun.quant.grid import fit_grid, nearest_codes
from quantrun.quant.scale_search import searched_grid
from quantrun.quant.statistics import InputStatistics, channel_importance, diagonals, medians, output_energy

# s is clamped to between 1 / _LIMIT and _LIMIT.
_LIMIT = 1e4
# Rounding noise is least, in theory, at 0.5. With 0 among them, smoothing is never worse than none.
_AWQ_EXPONENTS = (0.0, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7)
# Rows are rounded independently, so a sample of them ranks the exponents as all would.
_AWQ_ROWS = 256


def choose_smoothing(
    weight: torch.Tensor, statistics: InputStatistics, recipe: Recipe, feeders: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return s for each channel of the norm or linear that feeds each group of a stack, by SmoothQuant or AWQ.

    `feeders` [inputs], on the host, says which of those channels feeds each input.
    """
    if recipe.smoothing == "awq":
        return _awq(weight, statistics, recipe, feeders, dtype)
    activations = _by_feeder(statistics.channel_max, feeders).amax(dim=2)
    weights = _by_feeder(weight.abs().amax(dim=1), feeders).amax(dim=2)
    smoothing = (activations**recipe.alpha / weights ** (1 - recipe.alpha)).clamp(1 / _LIMIT, _LIMIT)
    return torch.where((activations > 0) & (weights > 0), smoothing, 1)


def for_inputs(smoothing: torch.Tensor, feeders: torch.Tensor) -> torch.Tensor:
    """Spread s over the inputs that each channel feeds: [members, feeding channels] -> [members, inputs]."""
    return smoothing if smoothing.shape[1] == len(feeders) else smoothing[:, feeders]


def _by_feeder(values: torch.Tensor, feeders: torch.Tensor) -> torch.Tensor:
    """Group values by the channel that feeds them: [members, inputs] -> [members, channels, inputs that each feeds]."""
    if (channels := int(feeders.max()) + 1) < len(feeders):
        values = values[:, feeders.argsort(stable=True)]
    return values.reshape(len(values), channels, -1)


def _awq(
    weight: torch.Tensor, statistics: InputStatistics, recipe: Recipe, feeders: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    """Return s = (RMS of the input / RMS of the weight column)^a, with the a that leaves the least output error.

    Without `duo_scaling` there is no division.
    """
    hessian, number_format = statistics.hessian, recipe.weight_format
    assert hessian is not None
    input_power, weight_power = (
        _floored(_by_feeder(power, feeders).mean(dim=2)) for power in (diagonals(hessian), weight.square().mean(dim=1))
    )
    ratio = (input_power / weight_power if recipe.duo_scaling else input_power).sqrt()
    ratio /= ratio.log().mean(dim=1, keepdim=True).exp()
    sample = weight if number_format.granularity == "block" else weight[:, :: max(1, weight.shape[1] // _AWQ_ROWS)]
    options = [(ratio**exponent).clamp(1 / _LIMIT, _LIMIT) for exponent in _AWQ_EXPONENTS]
    losses = []
    for option in options:
        smoothing = for_inputs(option, feeders)
        smoothed = sample * smoothing[:, None]
        if recipe.scale_search:
            grid = searched_grid(smoothed, channel_importance(diagonals(hessian) / smoothing**2), recipe, dtype)
        else:
            grid = fit_grid(smoothed, number_format, dtype)
        error = grid.values(nearest_codes(smoothed, grid, number_format)).div_(smoothing[:, None]).sub_(sample)
        losses.append(output_energy(error, hessian).sum(dim=1))
    best = torch.stack(losses).nan_to_num(nan=torch.inf).argmin(dim=0)
    return torch.stack(options).take_along_dim(best[None, :, None], dim=0)[0]


def _floored(power: torch.Tensor) -> torch.Tensor:
    """Return each channel's power relative to the median one, with a floor.

    A channel that is silent in calibration must not be scaled out of existence.
    """
    return (power / medians(power)).nan_to_num(nan=1, posinf=1).clamp(1e-2, 1e12)


def outlier_caps(channel_max: torch.Tensor) -> torch.Tensor:
    """Return the s that brings outlier channels down to twice the median one, and leaves the others as they are."""
    return (channel_max / (2 * medians(channel_max))).nan_to_num(nan=1, posinf=1).clamp(1, _LIMIT)


def fit_to_norm(smoothing: torch.Tensor, norm: torch.Tensor, offset: float = 0) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the norm's weight divided by s, in its dtype, and the s for which that rounded weight is exact.

    The norm multiplies by its weight plus `offset`.
    """
    folded = ((norm.float() + offset) / smoothing - offset).to(norm.dtype)
    exact = (norm.float() + offset) / (folded.float() + offset)
    usable = exact.isfinite() & (exact > 0)
    return torch.where(usable, folded, norm), torch.where(usable, exact, 1)
