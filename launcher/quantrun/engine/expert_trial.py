"""The experts' kernels are used on a GPU once they have given the host's result there."""

from functools import cache

import torch

from quantrun.engine.routed_rows import RoutedRows
from quantrun.engine.shares import Share, Sharing
from quantrun.errors import last_line
from quantrun.sources.weights import HOST

# Runs that span tiles, share one, and are empty. The last rows are no expert's.
_RUNS = (150, 0, 3, 40, 7)
# A multiple of 16 as in real models, for which Triton builds other code, but not of a tile.
_WIDTH = 160


def routed_rows_on(device: torch.device, dtype: torch.dtype) -> type[RoutedRows]:
    """The kernels, on a GPU where they have passed their trial. Otherwise the plain loop over the experts."""
    if device == HOST or expert_kernels_failure(device, dtype):
        return RoutedRows
    from quantrun.engine.expert_kernels import RoutedOnDevice

    return RoutedOnDevice


@cache
def expert_kernels_failure(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels cannot be used on `device`, or None if they give the products and statistics of the plain loop.

    Triton builds them on first use, for which a node may lack a C compiler or a GPU a number format.
    """
    try:
        from quantrun.engine.expert_kernels import RoutedOnDevice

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
    shares = [Share(Sharing(_WIDTH, 1, True, device.type), 0, device) for _ in range(experts)]
    routed.measure(inputs, shares)
    outputs = routed.times(inputs, weights)[: sum(_RUNS[:-1])]
    return [own.cpu() for own in (outputs, *(tensor for share in shares for tensor in share.tensors))]
