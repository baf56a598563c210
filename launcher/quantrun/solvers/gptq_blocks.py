"""GPTQ's sequential core, the columns of one block: step by step on CPU, in a Triton kernel on CUDA.

Both take [columns, outputs] tensors and the block's part of the unit factor. They return the codes as floats,
and turn `weights` into W - Q.
"""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from quantrun.errors import last_line
from quantrun.schemes import NumberFormat
from quantrun.solvers.rounding import round_in_place

Tensor = torch.Tensor

_TRIAL_FORMATS = (
    NumberFormat("int", 4, "group"),
    NumberFormat("int", 3, "group", symmetric=False),
    NumberFormat("float", 4, "group"),
    NumberFormat("float", 8, "channel"),
)
# More than one of the kernel's programs takes, and no multiple of that.
_TRIAL_OUTPUTS = 40


class BlockRounding(NamedTuple):
    columns: int
    run: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None, NumberFormat], Tensor]


def _stepwise(
    weights: Tensor, targets: Tensor, factor: Tensor, steps: Tensor, zeros: Tensor | None, number_format: NumberFormat
) -> Tensor:
    # Zero on and below the diagonal, so the rows of `weights` that are not yet errors add nothing.
    feedback = factor.T.triu(1).contiguous()
    transposed = weights.T
    columns = zip(weights, targets, feedback, steps, [None] * len(steps) if zeros is None else zeros, strict=True)
    for weight, target, shares, step, zero in reversed(list(columns)):
        target.addmv_(transposed, shares).div_(step)
        if zero is None:
            weight.addcmul_(round_in_place(target, number_format), step, value=-1)
        else:
            weight.addcmul_(round_in_place(target.add_(zero), number_format) - zero, step, value=-1)
    return targets


def _fused(
    weights: Tensor, targets: Tensor, factor: Tensor, steps: Tensor, zeros: Tensor | None, number_format: NumberFormat
) -> Tensor:
    from quantrun.solvers.gptq_kernel import round_block  # A torch for CPU comes without Triton.

    return round_block(weights, targets, factor, steps, zeros, number_format)


STEPWISE = BlockRounding(32, _stepwise)
FUSED = BlockRounding(128, _fused)


def block_rounding(device: torch.device) -> BlockRounding:
    """The kernel, on a GPU where it has passed its trial. Otherwise the plain loop."""
    return FUSED if device.type == "cuda" and not gptq_kernel_failure(device) else STEPWISE


@cache
def gptq_kernel_failure(device: torch.device) -> str | None:
    """Why the kernel cannot be used on `device`, or None if it gives the codes and errors of the plain loop.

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
    """A block's codes and errors. All values are short binary fractions, so each sum is exact in any order."""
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
