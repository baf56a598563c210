"""A mixture of experts of which each shard holds some whole experts, and computes only the rows routed to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import nn

from quantrun.errors import last_line
from quantrun.forward.routed_rows import RoutedRows
from quantrun.forward.statistics import Accumulator, StatisticsLayout
from quantrun.forward.transfers import to_device
from quantrun.models.architecture import Architecture
from quantrun.models.families import Experts
from quantrun.models.weights import HOST
from quantrun.quant.grid import rounded_activations, tensor_scales
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.tensors import Rounding

# Rounding makes several copies in float32, which for all routed rows would be gigabytes.
_ELEMENTS_AT_ONCE = 2**24

# Runs that span tiles, share one, and are empty. The last rows are no expert's.
_RUNS = (150, 0, 3, 40, 7)
# A multiple of 16 as in real models, for which Triton builds other code, but not of a tile.
_WIDTH = 160


class ExpertLinear(nn.Linear):
    """Is never called, as its block runs all experts together. So it holds what another linear's hooks would do."""

    rounding = Rounding(None)
    share: Accumulator | None = None


class ExpertBlock(nn.Module):
    """Takes the place of transformers' block, whose router and shared expert it keeps under their names."""

    def __init__(
        self,
        block: Any,
        architecture: Architecture,
        own: range,
        tp_all_reduce: Callable[[torch.Tensor], None],
        routed_rows: type[RoutedRows] = RoutedRows,
    ) -> None:
        """`own` is every n-th expert, from one of the first n."""
        super().__init__()
        assert architecture.family.experts
        self._kind: Experts = architecture.family.experts
        self._own, self._per_token, self._routed_rows = own, architecture.experts_per_token, routed_rows
        self._tp_all_reduce, self._activation = tp_all_reduce, block.experts.act_fn
        # Which of a flattened batch's rows are tokens. Padding goes to no expert.
        self.real_rows: torch.Tensor | None = None
        for name in filter(None, (self._kind.router, self._kind.shared)):
            self.add_module(name, block.get_submodule(name))
        hidden, width = architecture.hidden, architecture.expert_width
        sizes = dict(zip(self._kind.linears, [(hidden, width), (hidden, width), (width, hidden)], strict=True))
        self.experts = nn.ModuleDict(
            {
                str(number): nn.ModuleDict(
                    {name: ExpertLinear(*size, bias=False, device="meta") for name, size in sizes.items()}
                )
                for number in own
            }
        )

    def forward(self, hidden: torch.Tensor) -> Any:
        rows, kind = hidden.flatten(0, -2), self._kind
        weights, chosen = self._route(rows)
        if (real := self.real_rows) is None:
            output = self._mix(rows, weights, chosen)
        else:
            output = torch.zeros_like(rows, dtype=torch.float32)
            output.index_copy_(0, real, self._mix(rows[real], weights[real], chosen[real]))
        self._tp_all_reduce(output)
        mixed = output.to(hidden.dtype).view_as(hidden)
        mixed = mixed + self.get_submodule(kind.shared)(hidden) if kind.shared else mixed
        return (mixed, None) if kind.weighs_inputs else mixed

    def _mix(self, rows: torch.Tensor, weights: torch.Tensor, chosen: torch.Tensor) -> torch.Tensor:
        """What this shard's experts add to each row, in float32."""
        own, kind, per_token = self._own, self._kind, chosen.shape[1]
        if not own:
            return torch.zeros_like(rows, dtype=torch.float32)
        # Experts are numbered within the shard, and a pick is a place in the flattened `chosen`.
        on_shard = torch.where(chosen % own.step == own.start, chosen // own.step, len(own))
        owners, picks = on_shard.flatten().sort(stable=True)
        routed = self._routed_rows(owners[: len(rows) * min(per_token, len(own))], len(own))
        picks = picks[: len(routed.owners)]
        inputs, weight = rows[picks // per_token], weights.flatten()[picks, None].to(rows.dtype)
        gate, up = self._through(kind.linears[:2], routed, inputs.mul_(weight) if kind.weighs_inputs else inputs)
        inner = self._activation(gate).mul_(up)
        del inputs, gate, up  # Rounding needs the room.
        (result,) = self._through(kind.linears[2:], routed, inner)
        # Each pick has a place of its own. A GPU that added them to their rows would do so in no fixed order.
        by_pick = rows.new_zeros(chosen.numel(), rows.shape[1])
        by_pick.index_copy_(0, picks, result if kind.weighs_inputs else result.mul_(weight))
        return by_pick.view(len(rows), per_token, -1).sum(dim=1, dtype=torch.float32)

    def _through(self, names: Sequence[str], routed: RoutedRows, inputs: torch.Tensor) -> Iterator[torch.Tensor]:
        """The outputs of linears that share an input. Where they round it alike, that is done once."""
        linears: list[list[ExpertLinear]] = [[getattr(own, name) for own in self.experts.values()] for name in names]
        routed.measure(inputs, [own.share for own in linears[0]])
        roundings = [[own.rounding for own in of_name] for of_name in linears]
        is_shared = all(own.multiplier is None for of_name in roundings for own in of_name)
        is_shared = is_shared and roundings.count(roundings[0]) == len(names)
        for number, of_name in enumerate(linears):
            if not number or not is_shared:
                rounded = rounded_by_expert(inputs, routed.owners, roundings[number])
            yield routed.times(rounded, [own.weight for own in of_name])

    def _route(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's weights and experts, as [rows, experts for a token]."""
        routing = self.get_submodule(self._kind.router)(rows)
        if not self._kind.weighs_inputs:
            return routing[1], routing[2]
        scores, logits = routing
        chosen = logits.topk(self._per_token, dim=1).indices
        return scores.gather(1, chosen), chosen


def with_local_experts(
    layer: nn.Module,
    architecture: Architecture,
    own: range,
    tp_all_reduce: Callable[[torch.Tensor], None],
    routed_rows: type[RoutedRows] = RoutedRows,
) -> None:
    """Afterwards the layer's parameters have the names that they have on disk."""
    kind = architecture.family.experts
    assert kind
    block = ExpertBlock(layer.get_submodule(kind.module), architecture, own, tp_all_reduce, routed_rows)
    delattr(layer, kind.module)
    layer.add_module(kind.block, block)
    # The layer's forward pass still finds it under transformers' name, which must not count as a second module.
    vars(layer)[kind.module] = block


def route_only(layers: Iterable[nn.Module], real_rows: torch.Tensor | None) -> None:
    for block in (module for layer in layers for module in layer.children() if isinstance(module, ExpertBlock)):
        block.real_rows = real_rows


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


def routed_rows_on(device: torch.device, dtype: torch.dtype) -> type[RoutedRows]:
    """The kernels, on a GPU where they have passed their trial. Otherwise the plain loop over the experts."""
    if device == HOST or expert_kernels_failure(device, dtype):
        return RoutedRows
    from quantrun.forward.expert_kernels import RoutedOnDevice

    return RoutedOnDevice


@cache
def expert_kernels_failure(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot be used on `device`, or None if they give the products and statistics of the plain loop.

    Triton builds them on first use, for which a node may lack a C compiler or a GPU a number format.
    """
    try:
        from quantrun.forward.expert_kernels import RoutedOnDevice

        results = zip(_trial(RoutedOnDevice, device, dtype), _trial(RoutedRows, HOST, dtype), strict=True)
        return None if all(got.equal(expected) for got, expected in results) else "they gave a wrong result in a trial"
    except Exception as error:  # Imports, Triton and the compiler each have errors of their own.
        return last_line(error)


def _trial(kind: type[RoutedRows], device: torch.device, dtype: torch.dtype) -> list[torch.Tensor]:
    """With -1, 0 and 1 every sum is exact, in any order and in any dtype."""
    experts, generator = len(_RUNS) - 1, torch.Generator().manual_seed(0)

    def drawn(rows: int) -> torch.Tensor:
        return torch.randint(-1, 2, (rows, _WIDTH), generator=generator).to(device, dtype)

    routed = kind(torch.arange(len(_RUNS)).repeat_interleave(torch.tensor(_RUNS)).to(device), experts)
    inputs, weights = drawn(sum(_RUNS))[: len(routed.owners)], [drawn(_WIDTH) for _ in range(experts)]
    shares = [Accumulator(StatisticsLayout(_WIDTH, 1, True, device.type), 0, device) for _ in range(experts)]
    routed.measure(inputs, shares)
    outputs = routed.times(inputs, weights)[: sum(_RUNS[:-1])]
    return [own.cpu() for own in (outputs, *(tensor for share in shares for tensor in share.tensors))]
