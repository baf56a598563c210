"""GPTQ (Frantar et al., arXiv:2210.17323), computed without inverting H.

With H = L Lᵀ and E = W - Q, the output error is ‖E L‖², and column k of E L involves only the
columns of E from k on. So columns are rounded from last to first, each towards

    W[:, k] + Σ_{j > k} E[:, j] L[j, k] / L[k, k],

which cancels as much as it can of the errors already made.
"""

import torch

from quantrun.algorithms import Recipe
from quantrun.errors import RunFailure
from quantrun.quantized import Grid
from quantrun.solvers.gptq_blocks import BlockRounding, block_rounding
from quantrun.solvers.rounding import code_dtype
from quantrun.solvers.statistics import channel_importance

_SMALLEST_RETRY_DAMPING = 1e-4
_LARGEST_RETRY_DAMPING = 1e3


def gptq_codes(
    weight: torch.Tensor, gram: torch.Tensor, grid: Grid, recipe: Recipe, rounding: BlockRounding | None = None
) -> tuple[torch.Tensor, float]:
    """Codes [outputs, inputs] on a fixed grid, and the damping that it took to factorize H."""
    outputs, inputs = weight.shape
    number_format = recipe.weight_format
    rounding = rounding or block_rounding(weight.device)
    if recipe.activation_order:
        order = gram.diagonal().argsort(stable=True)
    else:
        order = torch.arange(inputs - 1, -1, -1, device=weight.device)
    factor, damping = _unit_factor(gram, order, recipe.damping)

    def by_column(values: torch.Tensor) -> torch.Tensor:
        return values.float().repeat_interleave(outputs // len(values), dim=0).T.contiguous()

    # All transposed, so that a column is contiguous. `errors` holds W until it is overwritten.
    errors = weight.T[order].contiguous()
    steps = by_column(grid.step)
    zeros = None if grid.zero_point is None else by_column(grid.zero_point)
    group_of_column = order // (inputs // len(steps))
    codes = torch.empty(inputs, outputs, dtype=code_dtype(number_format), device=weight.device)
    # Errors reach later blocks by one matrix product, and a block's own columns one by one.
    for stop in range(inputs, 0, -rounding.columns):
        block = slice(max(0, stop - rounding.columns), stop)
        targets = torch.addmm(errors[block], factor[stop:, block].T, errors[stop:])
        groups = group_of_column[block]
        block_zeros = None if zeros is None else zeros[groups]
        codes[block] = rounding.run(
            errors[block], targets, factor[block, block], steps[groups], block_zeros, number_format
        )
    # Indexed as bytes, since not every device can index FP8.
    return codes.view(torch.int8)[order.argsort()].T.contiguous().view(codes.dtype), damping


def _unit_factor(gram: torch.Tensor, order: torch.Tensor, damping: float) -> tuple[torch.Tensor, float]:
    """L / diag(L) of the reordered, damped H.

    Each channel is damped by a share of its own diagonal. The usual share of the mean is set by a few
    outlier channels, and drowns the others.
    """
    damped = gram.index_select(0, order).index_select(1, order)
    diagonal, importance = gram.diagonal()[order], channel_importance(gram.diagonal())[order]
    while damping <= _LARGEST_RETRY_DAMPING:
        # A dead channel's row and column are zero, so any positive pivot leaves the others as they are.
        damped.diagonal().copy_(torch.where(diagonal > 0, diagonal + damping * importance, importance))
        factor, failed_at = torch.linalg.cholesky_ex(damped)
        if not failed_at:
            return factor.div_(factor.diagonal().clone()), damping
        del factor
        damping = max(10 * damping, _SMALLEST_RETRY_DAMPING)
    raise RunFailure(f"H has no Cholesky factor, even with a damping of {_LARGEST_RETRY_DAMPING:g}.")
