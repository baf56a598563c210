"""GPTQ (Frantar et al., arXiv:2210.17323), computed without inverting the Hessian H.

With H = L Lᵀ and E = W - Q, the output error is ‖E L‖², and column k of E L involves only the
columns of E from k on. So columns are rounded from last to first, each towards

    W[:, k] + Σ_{j > k} E[:, j] L[j, k] / L[k, k],

which cancels as much as it can of the errors already made.

A block of columns is rounded by a plain loop, or by the Triton kernel on a GPU where that passes a trial.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from quantrun.errors import RunFailure, last_line
from quantrun.quant.algorithms import Recipe
from quantrun.quant.grid import code_dtype, round_in_place
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.statistics import channel_importance
from quantrun.quant.tensors import Grid

_SMALLEST_RETRY_DAMPING = 1e-4
_LARGEST_RETRY_DAMPING = 1e3
_TRIAL_FORMATS = (
    NumberFormat("int", 4, "group"),
    NumberFormat("int", 3, "group", symmetric=False),
    NumberFormat("float", 4, "group"),
    NumberFormat("float", 8, "channel"),
)
# More rows than one program of the kernel takes, and not a multiple of that, so that the last program is partly masked.
_TRIAL_OUTPUTS = 40

Tensor = torch.Tensor


class BlockRounding(NamedTuple):
    """A way to round a block of columns, and how many columns it takes at once.

    `run` has the arguments and the effects of `gptq_kernel.round_block`.
    """

    columns: int
    run: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, NumberFormat], Tensor]


def gptq_codes(
    weight: torch.Tensor, hessian: torch.Tensor, grid: Grid, recipe: Recipe, rounding: BlockRounding | None = None
) -> tuple[torch.Tensor, float]:
    """Return GPTQ's codes [outputs, inputs] on a fixed grid, and the damping that it took to factorize H."""
    outputs, inputs = weight.shape
    number_format = recipe.weight_format
    rounding = rounding or block_rounding(weight.device)
    if recipe.activation_order:
        order = hessian.diagonal().argsort(stable=True)
    else:
        order = torch.arange(inputs - 1, -1, -1, device=weight.device)
    factor, damping = _unit_factor(hessian, order, recipe.damping)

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


def _unit_factor(hessian: torch.Tensor, order: torch.Tensor, damping: float) -> tuple[torch.Tensor, float]:
    """Return L / diag(L) for the reordered, damped H, and the damping, which is raised until H has a factor.

    Each channel is damped by a fraction of its own diagonal. The usual fraction of the mean is set by a few outlier
    channels, and drowns the others.
    """
    damped = hessian.index_select(0, order).index_select(1, order)
    diagonal, importance = hessian.diagonal()[order], channel_importance(hessian.diagonal())[order]
    while damping <= _LARGEST_RETRY_DAMPING:
        # A dead channel's row and column are zero, so any positive pivot leaves the others as they are.
        damped.diagonal().copy_(torch.where(diagonal > 0, diagonal + damping * importance, importance))
        factor, failed_at = torch.linalg.cholesky_ex(damped)
        if not failed_at:
            return factor.div_(factor.diagonal().clone()), damping
        del factor
        damping = max(10 * damping, _SMALLEST_RETRY_DAMPING)
    raise RunFailure(f"H has no Cholesky factor, even with a damping of {_LARGEST_RETRY_DAMPING:g}.")


def _stepwise(
    weights: Tensor, targets: Tensor, factor: Tensor, steps: Tensor, zeros: Tensor | None, number_format: NumberFormat
) -> Tensor:
    """Round a block one column at a time in plain torch, as `gptq_kernel.round_block` does in one launch."""
    # Zero on and below the diagonal, so the rows of `weights` that are not yet errors add nothing.
    feedback = factor.T.triu(1).contiguous()
    transposed = weights.T
    columns = zip(weights, targets, feedback, steps, [None] * len(steps) if zeros is None else zeros, strict=True)
    for weight, target, coefficients, step, zero in reversed(list(columns)):
        target.addmv_(transposed, coefficients).div_(step)
        if zero is None:
            weight.addcmul_(round_in_place(target, number_format), step, value=-1)
        else:
            weight.addcmul_(round_in_place(target.add_(zero), number_format) - zero, step, value=-1)
    return targets


def _fused(
    weights: Tensor, targets: Tensor, factor: Tensor, steps: Tensor, zeros: Tensor | None, number_format: NumberFormat
) -> Tensor:
    from quantrun.quant.gptq_kernel import round_block  # A torch for CPU comes without Triton.

    return round_block(weights, targets, factor, steps, zeros, number_format)


STEPWISE = BlockRounding(32, _stepwise)
FUSED = BlockRounding(128, _fused)


def block_rounding(device: torch.device) -> BlockRounding:
    """Choose the kernel on a GPU where it has passed its trial, and otherwise the plain loop."""
    return FUSED if device.type == "cuda" and not gptq_kernel_failure(device) else STEPWISE


@cache
def gptq_kernel_failure(device: torch.device) -> str | None:
    """Return why the kernel cannot be used on `device`, or None if it gives the codes and errors of the plain loop.

    Triton builds it on first use, for which a node may lack a C compiler.
    """
    try:
        for number_format in _TRIAL_FORMATS:
            got, expected = _trial(FUSED, number_format, device), _trial(STEPWISE, number_format, torch.device("cpu"))
            if not got.equal(expected):
                return f"it gave a wrong result in a trial with {number_format}"
    except Exception as error:  # Imports, Triton and the compiler each have errors of their own.
        return last_line(error)
    return None


def _trial(rounding: BlockRounding, number_format: NumberFormat, device: torch.device) -> Tensor:
    """Round a fixed random block, and return its codes and errors.

    All values are short binary fractions, so each sum is exact in any order.
    """
    generator, shape = torch.Generator().manual_seed(0), (FUSED.columns, _TRIAL_OUTPUTS)

    def drawn(limit: int, size: tuple[int, int] = shape) -> Tensor:
        return torch.randint(-limit, limit + 1, size, generator=generator, dtype=torch.float32)

    # Some lie beyond the range of the codes, and some halfway between two.
    weights, steps = drawn(72) / 8, drawn(1).abs() + 1
    targets, zeros = weights + drawn(4) / 8, None if number_format.symmetric else drawn(2).to(device)
    factor = (drawn(1, (FUSED.columns, FUSED.columns)) / 16).tril(-1).fill_diagonal_(1)
    errors = weights.to(device)
    codes = rounding.run(errors, targets.to(device), factor.to(device), steps.to(device), zeros, number_format)
    return torch.stack([codes, errors]).cpu()
