"""The Triton kernel that rounds a block of GPTQ's columns in one launch. `gptq.py` has the same in plain torch."""

import torch
import triton
import triton.language as tl

from quantrun.quant.schemes import NumberFormat

# Rows of the weight are independent, and each program takes this many.
_OUTPUTS_PER_PROGRAM = 32


def round_block(
    weights: torch.Tensor,
    targets: torch.Tensor,
    factor: torch.Tensor,
    steps: torch.Tensor,
    zeros: torch.Tensor | None,
    number_format: NumberFormat,
) -> torch.Tensor:
    """Round a block's columns from last to first. Returns the codes in `targets`, and turns `weights` into W - Q.

    Both must be float32, and contiguous but for the members of `weights`. They, `steps` and `zeros` are [members,
    columns, outputs], and `factor` is the block's part of each L / diag(L).
    """
    assert all(tensor.is_contiguous() and tensor.dtype == torch.float32 for tensor in (weights[0], targets))
    members, columns, outputs = weights.shape
    _round_block[(triton.cdiv(outputs, _OUTPUTS_PER_PROGRAM), members)](
        *(weights, targets, factor.contiguous(), steps.contiguous(), None if zeros is None else zeros.contiguous()),
        *(columns, outputs, weights.stride(0) // outputs),
        *map(float, (*number_format.code_range, *number_format.spacings)),
        COLUMNS=max(128, triton.next_power_of_2(columns)),
        OUTPUTS=_OUTPUTS_PER_PROGRAM,
        num_warps=4,
    )
    return targets


# Sizes and formats are values at run time, so a job runs the same machine code as the trial before it.
@triton.jit(
    do_not_specialize=["columns", "outputs", "inputs"],
    do_not_specialize_on_alignment=["weights", "targets", "factor", "steps", "zeros"],
)
def _round_block(
    weights: tl.tensor,
    targets: tl.tensor,
    factor: tl.tensor,
    steps: tl.tensor,
    zeros: tl.tensor,
    columns: tl.tensor,
    outputs: tl.tensor,
    inputs: tl.tensor,
    lowest: tl.tensor,
    highest: tl.tensor,
    relative_spacing: tl.tensor,
    least_spacing: tl.tensor,
    COLUMNS: tl.constexpr,
    OUTPUTS: tl.constexpr,
) -> None:
    """Round OUTPUTS rows of one member's block. The members of `weights` are `inputs` columns apart.

    The targets stay in registers, where each column's error is added to the targets of the columns before it.
    """
    member = tl.program_id(1).to(tl.int64)
    weights += member * inputs * outputs
    factor += member * columns * columns
    first = member * columns * outputs
    targets += first
    steps += first
    column = tl.arange(0, COLUMNS)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    is_output = output < outputs
    tile = column[:, None] * outputs + output[None, :]
    in_tile = (column[:, None] < columns) & is_output[None, :]
    pending = tl.load(targets + tile, in_tile, 0.0)
    # Codes overwrite the targets, and another warp may not have read them yet.
    tl.debug_barrier()
    for done in range(columns):
        current = columns - 1 - done
        places = current * outputs + output
        weight = tl.load(weights + places, is_output, 0.0)
        step = tl.load(steps + places, is_output, 1.0)
        zero = tl.zeros_like(step)
        if zeros is not None:
            zero = tl.load(zeros + first + places, is_output, 0.0)
        coefficients = tl.load(factor + current * columns + column, column < current, 0.0)

        target = tl.sum(tl.where(column[:, None] == current, pending, 0.0), 0)
        scaled = tl.minimum(tl.maximum(tl.div_rn(target, step) + zero, lowest), highest)
        power_of_two = (scaled.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
        # Around 1.5 * 2^23 spacings, float32 itself has that spacing, and rounds ties to even.
        shift = tl.maximum(power_of_two * relative_spacing, least_spacing) * 12582912.0
        code = (scaled + shift) - shift
        error = weight - (code - zero) * step
        pending += coefficients[:, None] * error[None, :]

        # Every warp reads this column's weights, and one of them overwrites them.
        tl.debug_barrier()
        tl.store(weights + places, error, is_output)
        tl.store(targets + places, code, is_output)
