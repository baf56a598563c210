"""A mixture of experts in which each rank holds some whole experts, and computes only the rows routed to them.

It also rounds the experts' inputs as a server does, and tests the Triton kernels before they are used.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import nn

from quantrun.errors import last_line
from quantrun.forward.dispatch import NONE, Mix, Routed
from quantrun.forward.routed_rows import Measuring, RoutedRows
from quantrun.forward.statistics import Accumulator, StatisticsLayout
from quantrun.forward.transfers import to_device
from quantrun.models.architecture import Layer
from quantrun.models.binding import STACKS
from quantrun.models.weights import HOST
from quantrun.quant.grid import rounded_activations, tensor_scales
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.tensors import Rounding

# Rounding makes several copies in float32, which for all routed rows would be gigabytes.
_ELEMENTS_AT_ONCE = 2**24

# The rows of each expert in the kernels' trial: runs that span tiles, share one, or are empty. The last is no expert's.
_RUNS = (5, 150, 0, 3, 40, 7)
# The trial's width. As in real models it is a multiple of 16, for which Triton builds other code, but not of a tile.
_WIDTH = 160


class ExpertLinear(nn.Linear):
    """Holds one of an expert's weights, with the rounding of its input.

    It is never called, as `LocalExperts` runs all experts together. So it cannot have a hook, as other linears do.
    """

    rounding = Rounding(None)


class LocalExperts(nn.Module):
    """Computes this rank's experts, with the arguments of transformers' experts interface.

    Routing, shared experts and the gate's function stay the model's own code.
    """

    def __init__(
        self,
        layer: Layer,
        local: range,
        tp_all_reduce: Callable[[torch.Tensor], None],
        routed_rows: type[RoutedRows] = RoutedRows,
        weighs_inputs: bool = False,
        dispatch: Callable[[Routed, Mix], torch.Tensor] | None = None,
    ) -> None:
        """`local` are this rank's experts: every n-th, starting from one of the first n. EP needs a `dispatch`."""
        super().__init__()
        assert layer.experts
        self.names, self.weighs_inputs = layer.experts.linears, weighs_inputs
        # Which of a flattened batch's rows are tokens. Padding goes to no expert.
        self.real_rows: torch.Tensor | None = None
        # Where the statistics of an input go, by the name of the first linear that reads it.
        self.measuring: dict[str, Measuring] = {}
        # Where the Hessian of all the tokens goes, whichever experts they choose.
        self.pooled: Accumulator | None = None
        # Is called with a batch's real tokens in place of `run`, to record or to change what the experts get and give.
        self.intercept: Mix | None = None
        self._dispatch = dispatch or (lambda routed, mix: mix(routed))
        self._local, self._routed_rows, self._tp_all_reduce = local, routed_rows, tp_all_reduce
        # transformers' module, which `with_local_experts` sets. In a list, it is no child of this one.
        self.stacked: list[Any] = []
        first = {path: shape for group in layer.groups if group.expert == 0 for path, shape in group.shapes.items()}
        self._hidden = first[f"{layer.experts.path}.0.{self.names[0]}"][1]
        self.linears = nn.ModuleDict(
            {
                str(number): nn.ModuleDict(
                    {
                        path.rpartition(".")[2]: ExpertLinear(inputs, outputs, path in layer.biased, "meta")
                        for path, (outputs, inputs) in first.items()
                    }
                )
                for number in local
            }
        )

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        """Return the experts' weighted sum for rows [tokens, hidden], given their experts and weights [tokens, k]."""
        routed, real = Routed(hidden_states, top_k_index, top_k_weights), self.real_rows
        routed = routed if real is None else Routed(*(part[real] for part in routed))
        if self.pooled:
            self.pooled.add_hessian(routed.rows)
        output = (self.intercept or self.run)(routed).to(hidden_states.dtype)
        return output if real is None else torch.zeros_like(hidden_states).index_copy_(0, real, output)

    @property
    def ends_in_a_linear(self) -> bool:
        """Whether no norm follows an expert's down projection."""
        return not getattr(self.stacked[0], "has_post_expert_norm", False)

    def run(self, routed: Routed) -> torch.Tensor:
        """Return what the experts of all ranks add to each row, in float32."""
        self._tp_all_reduce(output := self._dispatch(routed, self.mix))
        return output

    def measure_drift(self, routed: Routed, paired: torch.Tensor) -> None:
        """Add the tokens to the statistics of the one input that is measured, with its drift, on all ranks.

        For the experts' own input, `paired` are the source's rows. For that of the down projection, they are what the
        experts' sum lacks, of which each answers for its weight's share.
        """
        self._dispatch(routed._replace(rows=torch.cat([routed.rows, paired.to(routed.rows.dtype)], dim=1)), self.mix)

    def activated(self, parts: list[torch.Tensor]) -> torch.Tensor:
        """Return the down projection's input, given the outputs of the gate, if there is one, and the up projection."""
        (stacked,) = self.stacked
        apply_gate = getattr(stacked, "_apply_gate", None)
        if len(parts) == 1:
            inner: torch.Tensor = stacked.act_fn(parts[0])
        elif apply_gate is None or apply_gate.__name__ == "_default_apply_gate":
            inner = stacked.act_fn(parts[0]).mul(parts[1])
        else:
            is_concatenated = getattr(stacked, "is_concatenated", True)
            inner = apply_gate(torch.cat(parts, dim=1) if is_concatenated else torch.stack(parts, dim=2).flatten(1))
        return inner

    def mix(self, tokens: Routed) -> torch.Tensor:
        """Return what this rank's experts add to each row, in float32. Rows from `measure_drift` give zeros."""
        rows, paired = tokens.rows[:, : self._hidden], tokens.rows[:, self._hidden :]
        chosen, weights = tokens.chosen, tokens.weights
        local, per_token, is_paired = self._local, chosen.shape[1], paired.shape[1] > 0
        if not local or (is_paired and not self.measuring):
            return torch.zeros_like(rows, dtype=torch.float32)
        # Experts are numbered within this rank, and a pick is an index into the flattened `chosen`.
        is_local = (chosen % local.step == local.start) & (chosen != NONE)
        local_numbers = torch.where(is_local, chosen // local.step, len(local))
        owners, picks = local_numbers.flatten().sort(stable=True)
        routed = self._routed_rows(owners, len(local))
        picks = picks[: len(routed.owners)]
        inputs, weight = rows[picks // per_token], weights.flatten()[picks, None].to(rows.dtype)
        inputs = inputs.mul_(weight) if self.weighs_inputs else inputs
        if is_paired:
            self._measure_paired(routed, inputs, paired[picks // per_token], weight)
            return torch.zeros_like(rows, dtype=torch.float32)
        inner = self.activated([*self._through(self.names[:-1], routed, inputs)])
        del inputs  # Rounding needs the memory.
        (result,) = self._through(self.names[-1:], routed, inner)
        if not self.ends_in_a_linear:
            result = self.stacked[0].post_expert_norm(result)
        # Each pick gets a row of its own first. A GPU that added them to their tokens would do so in no fixed order.
        by_pick = rows.new_zeros(chosen.numel(), rows.shape[1])
        weight = (routed.owners < len(local))[:, None] * (1 if self.weighs_inputs else weight)
        by_pick.index_copy_(0, picks, result.mul_(weight))
        return by_pick.view(len(rows), per_token, -1).sum(dim=1, dtype=torch.float32)

    def _measure_paired(
        self, routed: RoutedRows, inputs: torch.Tensor, paired: torch.Tensor, weight: torch.Tensor
    ) -> None:
        ((name, measuring),) = self.measuring.items()
        if is_down := name == self.names[-1]:
            inputs = self.activated([*self._through(self.names[:-1], routed, inputs)])
        roundings = [getattr(expert, name).rounding for expert in self.linears.values()]
        inputs = rounded_by_expert(inputs, routed.owners, roundings)
        # A token's weight applies either before an expert or after it.
        paired = paired.mul_(weight) if is_down != self.weighs_inputs else paired
        routed.measure(inputs, measuring, paired if is_down else paired.sub_(inputs))

    def _through(self, names: Sequence[str], routed: RoutedRows, inputs: torch.Tensor) -> Iterator[torch.Tensor]:
        """Measure `inputs`, and yield each named linear's output. If they all round it alike, that is done once."""
        linears: list[list[ExpertLinear]] = [
            [getattr(expert, name) for expert in self.linears.values()] for name in names
        ]
        if (measuring := self.measuring.get(names[0])) and measuring.accumulator.drift is None:
            routed.measure(inputs, measuring)
            if measuring.accumulator.histograms is not None:
                measuring.accumulator.add_histograms(inputs, routed.owners - measuring.first)
        roundings = [[linear.rounding for linear in of_name] for of_name in linears]
        is_shared = all(rounding.multiplier is None for of_name in roundings for rounding in of_name)
        is_shared = is_shared and roundings.count(roundings[0]) == len(names)
        for number, of_name in enumerate(linears):
            if not number or not is_shared:
                rounded = rounded_by_expert(inputs, routed.owners, roundings[number])
            output = routed.times(rounded, [linear.weight for linear in of_name])
            if of_name[0].bias is not None:
                output += torch.stack([linear.bias for linear in of_name])[routed.owners.clamp(max=len(of_name) - 1)]
            yield output


def with_local_experts(model: nn.Module, name: str, local: LocalExperts) -> None:
    """Have `local` do the work of the model's module that stacks a layer's experts, and drop the stacks."""
    stacked = model.get_submodule(name)
    for stack in STACKS:
        if hasattr(stacked, stack):
            setattr(stacked, stack, None)
    local.stacked = [stacked]
    stacked.add_module("local", local)
    if local.weighs_inputs:
        block = model.get_submodule(name.rpartition(".")[0])
        vars(block)["forward"] = partial(_llama4_block, block)
    vars(stacked)["forward"] = local.forward


def _llama4_block(block: Any, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Stand in for Llama 4's block, which is not on the interface, and sends every token through every expert."""
    rows = hidden.flatten(0, -2)
    scores, logits = block.router(rows)
    chosen = logits.topk(block.top_k, dim=1).indices
    return block.experts(rows, chosen, scores.gather(1, chosen)) + block.shared_expert(rows), logits


def rounded_by_expert(values: torch.Tensor, owners: torch.Tensor, roundings: Sequence[Rounding]) -> torch.Tensor:
    """Round each row as its expert's `Rounding` says.

    Another tool's checkpoint may give each expert a scale, a multiplier and even a format of its own.
    """
    if not len(values):
        return values

    def by_row(by_expert: torch.Tensor) -> torch.Tensor:
        return to_device(by_expert, values.device)[owners.clamp(max=len(roundings) - 1)]

    multipliers = None
    if any(each.multiplier is not None for each in roundings):
        ones = torch.ones(values.shape[1])
        multipliers = torch.stack([ones if each.multiplier is None else each.multiplier for each in roundings])
        values = values * by_row(multipliers.to(values.dtype))
    kinds, result = [(each.number_format, each.scale is not None) for each in roundings], values
    for kind in dict.fromkeys(kinds):
        number_format, is_calibrated = kind
        if number_format is None:
            continue
        if is_calibrated:
            scales = by_row(torch.tensor([1.0 if each.scale is None else each.scale for each in roundings]))
            rounded = _in_parts(number_format, values, scales)
        elif not number_format.has_tensor_scale:
            rounded = _in_parts(number_format, values)
        else:
            rounded = _to_each_experts_range(number_format, values, owners, len(roundings))
        alike = [other == kind for other in kinds]
        result = rounded if all(alike) else rounded.where(by_row(torch.tensor(alike))[:, None], result)
    if multipliers is not None and roundings[0].undoes_multiplier:
        return result / by_row(multipliers.to(values.dtype))
    return result


def _in_parts(number_format: NumberFormat, values: torch.Tensor, scales: torch.Tensor | None = None) -> torch.Tensor:
    """Round `values` some rows at a time, to bound the memory. `scales` has one for each row."""
    rounded, rows = torch.empty_like(values), max(1, _ELEMENTS_AT_ONCE // values.shape[1])
    for start in range(0, len(values), rows):
        part = slice(start, start + rows)
        rounded[part] = rounded_activations(number_format, None if scales is None else scales[part])(values[part])
    return rounded


def _to_each_experts_range(
    number_format: NumberFormat, values: torch.Tensor, owners: torch.Tensor, experts: int
) -> torch.Tensor:
    """Round with a dynamic tensor scale for each expert, taken from that expert's rows alone."""
    least, greatest = (
        values.new_zeros(experts + 1).scatter_reduce_(0, owners, of_rows, reduction, include_self=False)[owners]
        for of_rows, reduction in ((values.amin(1), "amin"), (values.amax(1), "amax"))
    )
    if number_format.scale_format == "e4m3":
        scales = tensor_scales(torch.maximum(-least, greatest), number_format, torch.float32)
        return _in_parts(number_format, values, scales)
    # With its expert's least and greatest value appended, a row's per-token scale is that of the whole expert.
    joined = torch.cat([values, least[:, None], greatest[:, None]], dim=1)
    return _in_parts(replace(number_format, granularity="token"), joined)[:, :-2]


def routed_rows_on(device: torch.device, dtype: torch.dtype) -> type[RoutedRows]:
    """Choose the kernels on a GPU where they have passed their trial, and otherwise the plain loop over the experts."""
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
    """Return the products and statistics that `kind` computes from fixed inputs.

    The inputs are -1, 0 and 1, so every sum is exact, in any order and in any dtype.
    """
    experts, generator = len(_RUNS) - 1, torch.Generator().manual_seed(0)

    def drawn(rows: int) -> torch.Tensor:
        return torch.randint(-1, 2, (rows, _WIDTH), generator=generator).to(device, dtype)

    routed = kind(torch.arange(len(_RUNS)).repeat_interleave(torch.tensor(_RUNS)).to(device), experts)
    inputs, weights = drawn(sum(_RUNS))[: len(routed.owners)], [drawn(_WIDTH) for _ in range(experts)]
    # As with a range of a layer's experts, the first is not measured.
    accumulator = Accumulator(StatisticsLayout(_WIDTH, 1, True, device.type, experts - 1, _WIDTH // 2), 0, device)
    routed.measure(inputs, Measuring(accumulator, 1), inputs[:, _WIDTH // 2 :])
    outputs = routed.times(inputs, weights)[: sum(_RUNS[:-1])]
    return [result.cpu() for result in (outputs, *accumulator.tensors)]
