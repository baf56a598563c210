"""GPTQ (Frantar et al., arXiv:2210.17323), computed without inverting H.

With H = L Lᵀ and E = W - Q, the output error is ‖E L‖², and column k of E L involves only the
columns of E from k on. So columns are rounded from last to first, each towards

    W[:, k] + Σ_{j > k} E[:, j] L[j, k] / L[k, k],

which cancels as much as it can of the errors already made.
"""

import torch

from quantrun.algorithms import GptqSettings
from quantrun.errors import RunFailure
from quantrun.schemes import NumberFormat
from quantrun.solvers.grid import code_dtype, round_in_place

# No channel counts for less than this share of the mean, so that a quiet one is not given up entirely.
_IMPORTANCE_FLOOR = 0.1
_SMALLEST_RETRY_DAMPING = 1e-4
_LARGEST_RETRY_DAMPING = 1e3
# Errors reach later blocks by one matrix product, and a block's own columns one by one.
_BLOCK_COLUMNS = 32


def channel_importance(gram: torch.Tensor) -> torch.Tensor:
    """H's diagonal, floored. A dead channel keeps its weight, plainly rounded: other data may use it."""
    diagonal = gram.diagonal()
    mean = diagonal.mean()
    return diagonal.clamp(min=_IMPORTANCE_FLOOR * mean) if mean > 0 else torch.ones_like(diagonal)


def gptq_codes(
    weight: torch.Tensor,
    gram: torch.Tensor,
    scale: torch.Tensor,
    number_format: NumberFormat,
    settings: GptqSettings,
) -> tuple[torch.Tensor, float]:
    """Codes [outputs, inputs] for a fixed `scale`, and the damping that it took to factorize H."""
    outputs, inputs = weight.shape
    if settings.activation_order:
        order = gram.diagonal().argsort(stable=True)
    else:
        order = torch.arange(inputs - 1, -1, -1, device=weight.device)
    factor, damping = _unit_factor(gram, order, settings.damping)

    # Transposed, so that each step works on contiguous memory. `errors` holds W until it is overwritten.
    errors = weight.T[order].contiguous()
    scales = scale.float().repeat_interleave(outputs // scale.shape[0], dim=0).T.contiguous()
    scale_rows = scales.unbind()
    scale_of_column = (order // (inputs // scale.shape[1])).tolist()
    codes = torch.empty(inputs, outputs, dtype=code_dtype(number_format), device=weight.device)
    for stop in range(inputs, 0, -_BLOCK_COLUMNS):
        start = max(0, stop - _BLOCK_COLUMNS)
        block = errors[start:stop]
        targets = torch.addmm(block, factor[stop:, start:stop].T, errors[stop:])
        # Zero on and below the diagonal, so the rows of `block` that still hold W add nothing.
        feedback = factor[start:stop, start:stop].T.triu(1).contiguous()
        columns = zip(targets, block, feedback, scale_of_column[start:stop], strict=True)
        transposed = block.T
        for target, error, shares, scale_index in reversed(list(columns)):
            step = scale_rows[scale_index]
            round_in_place(target.addmv_(transposed, shares).div_(step), number_format)
            error.addcmul_(target, step, value=-1)
        codes[start:stop] = targets
    return codes[order.argsort()].T.contiguous(), damping


def _unit_factor(gram: torch.Tensor, order: torch.Tensor, damping: float) -> tuple[torch.Tensor, float]:
    """L / diag(L) of the reordered, damped H.

    Each channel is damped by a share of its own diagonal. The usual share of the mean is set by a few
    outlier channels, and drowns the others.
    """
    damped = gram[order[:, None], order]
    diagonal, importance = gram.diagonal()[order], channel_importance(gram)[order]
    while damping <= _LARGEST_RETRY_DAMPING:
        # A dead channel's row and column are zero, so any positive pivot leaves the others as they are.
        damped.diagonal().copy_(torch.where(diagonal > 0, diagonal + damping * importance, importance))
        factor, failed_at = torch.linalg.cholesky_ex(damped)
        if not failed_at:
            return factor.div_(factor.diagonal().clone()), damping
        del factor
        damping = max(10 * damping, _SMALLEST_RETRY_DAMPING)
    raise RunFailure(f"H has no Cholesky factor, even with a damping of {_LARGEST_RETRY_DAMPING:g}.")
