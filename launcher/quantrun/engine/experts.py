"""A mixture of experts of which each shard holds some whole experts, and computes only the rows routed to them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import nn

from quantrun.engine.expert_rounding import rounded_by_expert
from quantrun.engine.routed_rows import RoutedRows
from quantrun.engine.shares import Share
from quantrun.families import Experts
from quantrun.quantized import Rounding
from quantrun.sources.architecture import Architecture


class ExpertLinear(nn.Linear):
    """Is never called, as its block runs all experts together. So it holds what another linear's hooks would do."""

    rounding = Rounding(None)
    share: Share | None = None


class ExpertBlock(nn.Module):
    """Takes the place of transformers' block, whose router and shared expert it keeps under their names."""

    def __init__(
        self,
        block: Any,
        architecture: Architecture,
        own: range,
        sum_over_shards: Callable[[torch.Tensor], None],
        routed_rows: type[RoutedRows] = RoutedRows,
    ) -> None:
        """`own` is every n-th expert, from one of the first n."""
        super().__init__()
        assert architecture.family.experts
        self._kind: Experts = architecture.family.experts
        self._own, self._per_token, self._routed_rows = own, architecture.experts_per_token, routed_rows
        self._sum_over_shards, self._activation = sum_over_shards, block.experts.act_fn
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
        self._sum_over_shards(output)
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


def with_own_experts(
    layer: nn.Module,
    architecture: Architecture,
    own: range,
    sum_over_shards: Callable[[torch.Tensor], None],
    routed_rows: type[RoutedRows] = RoutedRows,
) -> None:
    """Afterwards the layer's parameters have the names that they have on disk."""
    kind = architecture.family.experts
    assert kind
    block = ExpertBlock(layer.get_submodule(kind.module), architecture, own, sum_over_shards, routed_rows)
    delattr(layer, kind.module)
    layer.add_module(kind.block, block)
    # The layer's forward pass still finds it under transformers' name, which must not count as a second module.
    vars(layer)[kind.module] = block


def route_only(layers: Iterable[nn.Module], real_rows: torch.Tensor | None) -> None:
    for block in (module for layer in layers for module in layer.children() if isinstance(module, ExpertBlock)):
        block.real_rows = real_rows
