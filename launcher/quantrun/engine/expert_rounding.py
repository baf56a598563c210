"""Rounding the rows of all experts at once, each as a server does for its own expert."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from quantrun.engine.transfers import to_device
from quantrun.quantized import Rounding
from quantrun.schemes import NumberFormat
from quantrun.solvers.activations import rounded_activations
from quantrun.solvers.grid import tensor_scales

# Rounding makes several copies in float32, which for all routed rows would be gigabytes.
_ELEMENTS_AT_ONCE = 2**24


def rounded_by_expert(values: torch.Tensor, owners: torch.Tensor, roundings: Sequence[Rounding]) -> torch.Tensor:
    """Another tool's checkpoint may give each expert a scale, a multiplier and even a format of its own."""
    if not len(values):
        return values

    def by_row(by_expert: torch.Tensor) -> torch.Tensor:
        return to_device(by_expert, values.device)[owners.clamp(max=len(roundings) - 1)]

    if any(own.multiplier is not None for own in roundings):
        ones = torch.ones(values.shape[1])
        multipliers = torch.stack([ones if own.multiplier is None else own.multiplier for own in roundings])
        values = values * by_row(multipliers.to(values.dtype))
    kinds, result = [(own.number_format, own.scale is not None) for own in roundings], values
    for kind in dict.fromkeys(kinds):
        number_format, is_calibrated = kind
        if number_format is None:
            continue
        if is_calibrated:
            scales = by_row(torch.tensor([1.0 if own.scale is None else own.scale for own in roundings]))
            rounded = _in_parts(number_format, values, scales)
        elif not number_format.has_tensor_scale:
            rounded = _in_parts(number_format, values)
        else:
            rounded = _to_each_experts_range(number_format, values, owners, len(roundings))
        alike = [own == kind for own in kinds]
        result = rounded if all(alike) else rounded.where(by_row(torch.tensor(alike))[:, None], result)
    return result


def _in_parts(number_format: NumberFormat, values: torch.Tensor, scales: torch.Tensor | None = None) -> torch.Tensor:
    rounded, rows = torch.empty_like(values), max(1, _ELEMENTS_AT_ONCE // values.shape[1])
    for start in range(0, len(values), rows):
        part = slice(start, start + rows)
        rounded[part] = rounded_activations(number_format, None if scales is None else scales[part])(values[part])
    return rounded


def _to_each_experts_range(
    number_format: NumberFormat, values: torch.Tensor, owners: torch.Tensor, experts: int
) -> torch.Tensor:
    least, greatest = (
        values.new_zeros(experts + 1).scatter_reduce_(0, owners, of_rows, reduction, include_self=False)[owners]
        for of_rows, reduction in ((values.amin(1), "amin"), (values.amax(1), "amax"))
    )
    if number_format.scale_format == "e4m3":
        scales = tensor_scales(torch.maximum(-least, greatest), number_format, torch.float32)
        return _in_parts(number_format, values, scales)
    # A row that is joined by its expert's least and greatest value has that expert's range as its own.
    joined = torch.cat([values, least[:, None], greatest[:, None]], dim=1)
    return _in_parts(replace(number_format, granularity="token"), joined)[:, :-2]
