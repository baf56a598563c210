"""How a format stores one linear and what its config declares: the base that each format's `read.py` builds on."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol

import torch

from quantrun.formats.verify.files import Findings
from quantrun.quant.schemes import FP8_MAX, NumberFormat

FLOATS = ("bfloat16", "float16", "float32")
# The relative error that is allowed for a cast to 16 bits.
CAST_ERROR = 0.01
# The shapes in which a single value may be stored.
ONE_VALUE = ((), (1,))
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
# The paths within the attention under which servers find the key scale, and the value scale.
KV_SCALES = (("k_scale", "k_proj.k_scale"), ("v_scale", "v_proj.v_scale"))


class Get(Protocol):
    """Reads a linear's tensor, or some rows of it, by the last part of its name. None if it is not stored."""

    def __call__(self, part: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor | None: ...


class TensorRule(NamedTuple):
    """The dtypes and shapes that a stored tensor may have, and whether it may be missing."""

    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    optional: bool = False


@dataclass(frozen=True)
class Encoding:
    """How a linear is stored and decoded. This base class is an unquantized one, and formats subclass it."""

    weights: NumberFormat | None = None
    # Set if activations have a calibrated scale.
    activations: NumberFormat | None = None
    # How servers round activations, also where no scale is calibrated. It has no bearing on what is stored.
    inputs: NumberFormat | None = field(default=None, kw_only=True, compare=False)
    # Whether servers take each column's group from a stored `g_idx`, as for activation order.
    reads_order: bool = False
    # Whether the weight is stored in floats, and rounded when it is used.
    is_fake_quantized: ClassVar[bool] = False
    # The stored names of parts that checks look up under a common name, such as `pre_quant_scale`.
    renamed: ClassVar[dict[str, str]] = {}

    def parts(self, outputs: int, inputs: int) -> dict[str, TensorRule]:
        """Return the rule for each tensor of a linear of this shape, keyed by the last part of its name."""
        return {"weight": TensorRule(FLOATS, ((outputs, inputs),))}

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        """Return those rows of the weight, in float32."""
        return required(get, "weight", rows).float()

    def shared_parts(self) -> dict[str, bool]:
        """Return the scales that a server keeps once for a fused group.

        Each maps to True if a difference within the group gives wrong results, and False if it only costs accuracy.
        """
        return {}

    def input_range(self, get: Get) -> tuple[str, float] | None:
        """Return the static input scale's name and the largest activation that it covers, if there is one."""
        return None

    def input_scale(self, get: Get) -> float | None:
        """Return the static input scale as a multiplier, however the format stores it, if there is one."""
        found = self.input_range(get)
        return found[1] / self._covered(1) if found else None

    def _covered(self, scale: float) -> float:
        """Return the largest activation that this input scale represents without clipping."""
        assert self.activations
        return scale * self.activations.code_range[1] * (FP8_MAX if self.activations.bits == 4 else 1)


@dataclass(frozen=True)
class Declared:
    """What a checkpoint's config says about how its linears and KV scales are stored."""

    # Gives a linear's encoding by its module's name.
    encoding: Callable[[str], Encoding] = lambda module: Encoding()
    # For each scale that a layer's KV cache needs, the paths within its attention under which servers find it.
    cache_scales: tuple[tuple[str, ...], ...] = ()
    cache_format: NumberFormat | None = None


# Reads what a folder's config.json declares, and reports where that disagrees with its other files.
ConfigReader = Callable[[Path, dict[str, Any], Findings], Declared]


def required(get: Get, part: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor:
    """Read a tensor that is known to be stored."""
    tensor = get(part, rows, axis)
    assert tensor is not None
    return tensor


def select_rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Return `tensor[rows]`. One-byte dtypes are indexed as bytes, since FP8 cannot be indexed."""
    return tensor.view(torch.uint8)[rows].view(tensor.dtype) if tensor.element_size() == 1 else tensor[rows]


def bit_fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """Unpack the first `count` unsigned fields of each row, read as one stream from the lowest bit, as floats."""
    stream = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        shifted = (stream[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8)).flatten(1)[:, :count]
    else:
        wide, starts = torch.nn.functional.pad(stream, (0, 1)).int(), torch.arange(count) * bits
        shifted = (wide[:, starts // 8] | wide[:, starts // 8 + 1] << 8) >> starts % 8
    return shifted.bitwise_and((1 << bits) - 1).float()


def fp4_values(packed: torch.Tensor) -> torch.Tensor:
    """Unpack bytes of two E2M1 codes each into their float32 values."""
    return _FP4_VALUES[bit_fields(packed, 4, 2 * packed.shape[1]).long()]


def scale_blocks(weights: NumberFormat, outputs: int, inputs: int) -> tuple[int, int]:
    """How many scales there are along each axis. The last block may be short."""
    side = weights.group_size or inputs
    rows = {"tensor": outputs, "block": side}.get(weights.granularity, 1)
    return math.ceil(outputs / rows), math.ceil(inputs / side)


def spread_scales(per_block: torch.Tensor, weights: NumberFormat, rows: torch.Tensor, inputs: int) -> torch.Tensor:
    """Expand per-block values to the weights of those rows, in a shape that broadcasts against them."""
    if weights.granularity == "tensor":
        return per_block.float().view(1, 1)
    side = weights.group_size or inputs
    per_row = select_rows(
        per_block.flatten(1) if per_block.dim() > 1 else per_block[:, None],
        rows // side if weights.granularity == "block" else rows,
    ).float()
    return per_row if per_row.shape[1] == 1 else per_row.repeat_interleave(side, dim=1)[:, :inputs]
