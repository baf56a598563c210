"""GPTQ's sequential core, the columns of one block: step by step on CPU, in llmcompressor's kernel on CUDA.

Both take [columns, outputs] tensors and the block's part of the unit factor. They return the codes as floats,
and turn `weights` into W - Q.
"""

import logging
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import torch

from quantrun.errors import first_line
from quantrun.schemes import NumberFormat
from quantrun.solvers.rounding import round_in_place

log = logging.getLogger(__name__)

Tensor = torch.Tensor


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
    """The kernel takes GPTQ's usual form: columns first to last, and rows of the inverse factor U.

    Reversing the block makes its factor upper triangular, with inverse U. The correction D that earlier blocks
    added to the targets then has to enter as D U.
    """
    from compressed_tensors.quantization import QuantizationArgs
    from llmcompressor.modifiers.gptq.gptq_quantize import gptq_block_update

    def reversed_batch(values: Tensor) -> Tensor:
        return values.flip(0).T[None].contiguous()

    width, device = len(weights), weights.device
    identity = torch.eye(width, device=device)
    inverse = torch.linalg.solve_triangular(factor.flip(0, 1), identity, upper=True, unitriangular=True)
    work = reversed_batch(weights) + reversed_batch(targets - weights) @ inverse
    rounded, errors, losses = torch.zeros(3, *work.shape, device=device)
    gptq_block_update(
        work,
        inverse[None].contiguous(),
        rounded,
        errors,
        losses,
        scale=reversed_batch(steps),
        zero_point=reversed_batch(torch.zeros_like(steps) if zeros is None else zeros),
        global_scale=None,
        g_idx=torch.arange(width, device=device)[None],
        quant_args=QuantizationArgs(
            num_bits=number_format.bits,
            type=number_format.kind,
            symmetric=zeros is None,
            strategy="group",
            group_size=1,
        ),
        i1=0,
    )
    values = rounded[0].T.flip(0)
    weights -= values
    return round_in_place(values / steps if zeros is None else values / steps + zeros, number_format)


STEPWISE = BlockRounding(32, _stepwise)
FUSED = BlockRounding(128, _fused)


def block_rounding(device: torch.device, number_format: NumberFormat) -> BlockRounding:
    return fused_if_it_works(device, number_format) if device.type == "cuda" else STEPWISE


@cache
def fused_if_it_works(device: torch.device, number_format: NumberFormat) -> BlockRounding:
    """Triton builds the kernel on first use, for which a node may lack a C compiler or a GPU a number format."""
    ones = torch.ones(FUSED.columns, FUSED.columns, device=device)
    zeros = None if number_format.symmetric else torch.zeros_like(ones)
    try:
        FUSED.run(ones.clone(), ones.clone(), torch.eye(FUSED.columns, device=device), ones, zeros, number_format)
    except Exception as error:  # Imports, Triton and the compiler each have errors of their own.
        log.warning("GPTQ runs column by column, which is slower, as its kernel failed: %s", first_line(error))
        return STEPWISE
    return FUSED
