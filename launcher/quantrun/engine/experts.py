"""A mixture of experts of which each shard holds some whole experts, and computes only the rows routed to them."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from quantrun.families import Experts
from quantrun.sources.architecture import Architecture


class ExpertBlock(nn.Module):
    """Takes the place of transformers' block, whose router and shared expert it keeps under their names."""

    def __init__(
        self, block: Any, architecture: Architecture, own: range, sum_over_shards: Callable[[torch.Tensor], None]
    ) -> None:
        super().__init__()
        assert architecture.family.experts
        self._kind: Experts = architecture.family.experts
        self._count, self._per_token = architecture.experts, architecture.experts_per_token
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
                    {name: nn.Linear(*size, bias=False, device="meta") for name, size in sizes.items()}
                )
                for number in own
            }
        )

    def forward(self, hidden: torch.Tensor) -> Any:
        rows, kind = hidden.flatten(0, -2), self._kind
        weights, chosen = self._route(rows)
        places = torch.arange(len(rows), device=rows.device) if self.real_rows is None else self.real_rows
        weights, chosen = weights[places].flatten(), chosen[places].flatten()
        counts = chosen.new_zeros(self._count).index_add_(0, chosen, torch.ones_like(chosen))
        # The one wait for the device in a layer: how many rows each expert gets. bincount would add two more.
        by_expert = chosen.argsort(stable=True).split(counts.tolist())
        output = torch.zeros_like(rows, dtype=torch.float32)
        for number, expert in self.experts.items():
            if len(picks := by_expert[int(number)]):
                gate, up, down = (expert.get_submodule(name) for name in kind.linears)
                tokens, weight = places[picks // self._per_token], weights[picks, None].to(rows.dtype)
                inputs = rows[tokens] * weight if kind.weighs_inputs else rows[tokens]
                result = down(self._activation(gate(inputs)) * up(inputs))
                output.index_add_(0, tokens, (result if kind.weighs_inputs else result * weight).float())
        self._sum_over_shards(output)
        mixed = output.to(hidden.dtype).view_as(hidden)
        mixed = mixed + self.get_submodule(kind.shared)(hidden) if kind.shared else mixed
        return (mixed, None) if kind.weighs_inputs else mixed

    def _route(self, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each row's weights and experts, as [rows, experts for a token]."""
        routing = self.get_submodule(self._kind.router)(rows)
        if not self._kind.weighs_inputs:
            return routing[1], routing[2]
        scores, logits = routing
        chosen = logits.topk(self._per_token, dim=1).indices
        return scores.gather(1, chosen), chosen


def with_own_experts(
    layer: nn.Module, architecture: Architecture, own: range, sum_over_shards: Callable[[torch.Tensor], None]
) -> None:
    """Afterwards the layer's parameters have the names that they have on disk."""
    kind = architecture.family.experts
    assert kind
    block = ExpertBlock(layer.get_submodule(kind.module), architecture, own, sum_over_shards)
    delattr(layer, kind.module)
    layer.add_module(kind.block, block)
    # The layer's forward pass still finds it under transformers' name, which must not count as a second module.
    vars(layer)[kind.module] = block


def route_only(layers: Iterable[nn.Module], real_rows: torch.Tensor | None) -> None:
    for block in (module for layer in layers for module in layer.children() if isinstance(module, ExpertBlock)):
        block.real_rows = real_rows
