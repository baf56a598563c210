"""A batch's rows in the order of their experts, and what each expert does with its run of them."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from quantrun.forward.statistics import Accumulator


class RoutedRows:
    """Reads the length of each run, which costs nothing on a CPU. A GPU would have to finish its queue first."""

    def __init__(self, owners: torch.Tensor, experts: int) -> None:
        """`owners` has each row's expert, ascending. Rows of no expert on this shard come last, as `experts`."""
        self._runs = [slice(*ends) for ends in pairwise(run_edges(owners, experts).tolist())]
        # Of the rows that the methods take. A subclass may keep some that are no expert's.
        self.owners = owners[: self._runs[-1].stop]

    def times(self, inputs: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each row through its expert's weight, which is [outputs, inputs]. A row of no expert gives zeros."""
        outputs = inputs.new_empty(len(inputs), len(weights[0]))
        for run, weight in zip(self._runs, weights, strict=True):
            if run.stop > run.start:
                torch.mm(inputs[run], weight.T, out=outputs[run])
        return outputs

    def measure(self, inputs: torch.Tensor, shares: Sequence[Accumulator | None]) -> None:
        for run, share in zip(self._runs, shares, strict=True):
            if share and run.stop > run.start:
                share.add_channels(inputs[run])
                if share.panels:
                    share.add_hessian(inputs[run])


def run_edges(owners: torch.Tensor, experts: int) -> torch.Tensor:
    """Expert n has the rows from edge n to edge n + 1."""
    return torch.searchsorted(owners, torch.arange(experts + 1, device=owners.device))
