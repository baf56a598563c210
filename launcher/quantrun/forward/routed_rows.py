"""A batch's rows sorted by expert, so that each expert multiplies and measures one consecutive run of them."""

from collections.abc import Sequence
from itertools import pairwise

import torch

from quantrun.forward.statistics import Accumulator


class RoutedRows:
    """Serves the experts one by one, in a plain loop.

    It reads the length of each run on the host, which costs nothing on a CPU. A GPU would have to finish its queue
    first.
    """

    def __init__(self, owners: torch.Tensor, experts: int) -> None:
        """`owners` has each row's expert, ascending. Rows with no expert on this TP rank come last, as `experts`."""
        self._runs = [slice(*ends) for ends in pairwise(run_edges(owners, experts).tolist())]
        # The expert of each row that the methods take. A subclass may keep the rows that have no local expert.
        self.owners = owners[: self._runs[-1].stop]

    def times(self, inputs: torch.Tensor, weights: Sequence[torch.Tensor]) -> torch.Tensor:
        """Multiply each row by its expert's weight, which is [outputs, inputs].

        Where a subclass keeps rows that have no local expert, they give zeros.
        """
        outputs = inputs.new_empty(len(inputs), len(weights[0]))
        for run, weight in zip(self._runs, weights, strict=True):
            if run.stop > run.start:
                outputs[run] = torch.mm(inputs[run], weight.T)
        return outputs

    def measure(self, inputs: torch.Tensor, accumulators: Sequence[Accumulator | None]) -> None:
        """Add each expert's rows to its accumulator, if it has one."""
        for run, accumulator in zip(self._runs, accumulators, strict=True):
            if accumulator and run.stop > run.start:
                accumulator.add_channels(inputs[run])
                if accumulator.panels:
                    accumulator.add_hessian(inputs[run])


def run_edges(owners: torch.Tensor, experts: int) -> torch.Tensor:
    """Return the edges of the runs: expert n has the rows from edge n to edge n + 1."""
    return torch.searchsorted(owners, torch.arange(experts + 1, device=owners.device))
