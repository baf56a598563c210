"""Expert parallelism: each rank of an EP group passes the tokens of all of them through its own experts."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch.nn import functional

if TYPE_CHECKING:
    from quantrun.distributed.collectives import Mesh

# The expert that rows of padding choose, and the layer that a rank without further batches names.
NONE = -1


class Routed(NamedTuple):
    """Tokens on their way to the experts."""

    # [tokens, hidden]
    rows: torch.Tensor
    # Both [tokens, k]: the experts that each token chose, and what their outputs are multiplied by.
    chosen: torch.Tensor
    weights: torch.Tensor


# Returns what a rank's experts of one layer add to each row, in float32.
Mix = Callable[[Routed], torch.Tensor]


class Dispatcher:
    """Gathers an EP group's tokens on each of its ranks, and returns to each the sum of all their experts' outputs.

    Sending each token only to its own experts would move less. But the host would need the routers' counts, and so wait
    for the GPU in every layer of every batch.
    """

    def __init__(self, mesh: "Mesh", dtype: torch.dtype) -> None:
        self._mesh, self._dtype = mesh, dtype

    def run(self, layer: int, routed: Routed, mix: Mix) -> torch.Tensor:
        """Return the output of all of a layer's experts for this rank's tokens."""
        calls = self._mesh.exchange_numbers("ep", layer, *routed.rows.shape, routed.chosen.shape[1])
        assert {call[0] for call in calls} <= {layer, NONE}, "the EP ranks are in different layers"
        return self._through(routed, max(call[1] for call in calls), mix)

    def serve(self, mixes: Mapping[int, Mix]) -> None:
        """Run the other ranks' tokens through the experts of these layers, until no rank has any batch left."""
        while (call := max(self._mesh.exchange_numbers("ep", NONE, 0, 0, 0)))[0] != NONE:
            layer, most_rows, width, per_token = call
            rows, weights = (torch.empty(0, n, dtype=self._dtype, device=self._mesh.device) for n in (width, per_token))
            self._through(Routed(rows, weights.long(), weights), most_rows, mixes[layer])

    def _through(self, routed: Routed, most_rows: int, mix: Mix) -> torch.Tensor:
        def gathered(local: torch.Tensor, padding: int) -> torch.Tensor:
            padded = functional.pad(local, (0, 0, 0, most_rows - len(local)), value=padding)
            return self._mesh.ep_all_gather(padded.contiguous())

        rows, chosen, weights = routed
        of_all = Routed(
            gathered(rows.to(self._dtype), 0), gathered(chosen.long(), NONE), gathered(weights.to(self._dtype), 0)
        )
        return self._mesh.ep_reduce_scatter(mix(of_all))[: len(rows)]
