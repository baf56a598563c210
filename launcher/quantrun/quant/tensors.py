"""A quantized linear in no file format, as solvers make it and the journal keeps it, and the packing of its codes.

Solvers work on stacks: linears of one shape, such as a layer's experts, whose tensors all have a further, first axis.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Literal

import torch

from quantrun.quant.schemes import NumberFormat

# On a CPU, packing takes a run of rows with about this many elements at a time, so that its temporaries stay in cache.
_RUN_ELEMENTS = 2**19
# It rises whenever a recipe comes to give other codes, so that a continued job can tell which layers it has kept.
SOLVER_VERSION = 2


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The values that a weight can take: (code - zero_point) * scale * global_scale."""

    # [row blocks, column blocks], in a dtype that checkpoints hold exactly.
    scale: torch.Tensor
    # int8, shaped like `scale` and in the range of the codes.
    zero_point: torch.Tensor | None = None
    # [1], float32.
    global_scale: torch.Tensor | None = None

    @property
    def step(self) -> torch.Tensor:
        """The float32 scale of each block, with the global scale multiplied in."""
        return self.scale.float() if self.global_scale is None else self.scale.float() * self.global_scale[..., None]

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        """Decode `codes` to the float32 weight that a server computes with."""
        blocks = as_blocks(codes.float(), self.scale.shape)
        if self.zero_point is not None:
            blocks = blocks - per_block(self.zero_point)
        return (blocks * per_block(self.step)).view(codes.shape)


@dataclass(frozen=True, kw_only=True)
class QuantizedLinear(Grid):
    """A weight's codes on their grid, with what a server needs to round the linear's input."""

    # [outputs, inputs]: int8, or float8_e4m3fn, which holds FP4 and FP6 too. With `packing`, uint8 half as wide.
    codes: torch.Tensor
    # Set while two codes share a byte, as `pack_offset` or `pack_fp4` puts them.
    packing: Literal["int4", "fp4"] | None = None
    # [1], a multiplier: the scale of static activations, or the global scale of NVFP4 ones.
    input_scale: torch.Tensor | None = None
    # [inputs], float32: what the input is multiplied by before it is rounded.
    input_multiplier: torch.Tensor | None = None

    @property
    def shape(self) -> tuple[int, int]:
        """The weight's outputs and inputs."""
        return self.codes.shape[-2], self.codes.shape[-1] * (2 if self.packing else 1)

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        """The tensors that it has, by the names of their fields."""
        return {name: part for name, part in vars(self).items() if isinstance(part, torch.Tensor)}

    def decode(self) -> torch.Tensor:
        return self.values(self.unpacked().codes)

    def map(self, change: Callable[[torch.Tensor], torch.Tensor]) -> "QuantizedLinear":
        return QuantizedLinear(packing=self.packing, **{name: change(part) for name, part in self.tensors.items()})

    def to(self, device: torch.device) -> "QuantizedLinear":
        return self.map(lambda part: part.to(device))

    def rows(self, start: int, stop: int) -> "QuantizedLinear":
        """Return a view of these outputs. They must be whole blocks, unless there is one block of rows in all."""
        if (blocks := self.scale.shape[-2]) == 1:
            return replace(self, codes=self.codes[..., start:stop, :])
        part = slice(start * blocks // self.shape[0], stop * blocks // self.shape[0])
        zero_point = None if self.zero_point is None else self.zero_point[..., part, :]
        return replace(
            self, codes=self.codes[..., start:stop, :], scale=self.scale[..., part, :], zero_point=zero_point
        )

    def packed(self, number_format: NumberFormat) -> "QuantizedLinear":
        """Return it with two codes in a byte, if those of its `number_format` fit."""
        if number_format.bits > 4 or self.shape[1] % 2:
            return self
        rows, is_int = self.codes.flatten(0, -2), number_format.kind == "int"
        pairs = pack_offset(rows, 4) if is_int else pack_fp4(rows)
        return replace(self, codes=pairs.view(*self.codes.shape[:-1], -1), packing="int4" if is_int else "fp4")

    def unpacked(self) -> "QuantizedLinear":
        if not self.packing:
            return self
        rows = (unpack_nibbles if self.packing == "int4" else unpack_fp4)(self.codes.flatten(0, -2))
        return replace(self, codes=rows.view(*self.codes.shape[:-1], -1), packing=None)

    def words(self, bits: int) -> torch.Tensor:
        """Return the codes as `pack_words` lays them out. Where they are packed that way already, it is a view."""
        if self.packing == "int4" and bits == 4 and self.shape[1] % 8 == 0:
            return self.codes.view(torch.int32)
        return pack_words(self.unpacked().codes, bits)

    def fp4_pairs(self) -> torch.Tensor:
        """Return the codes as `pack_fp4` lays them out."""
        return self.codes if self.packing else pack_fp4(self.codes)


def joined(linears: list[QuantizedLinear], has_one_scale: bool) -> QuantizedLinear:
    """Concatenate a fused group's linears into one. What is not stored by row is the same in all of them."""
    by_rows = ("codes",) if has_one_scale else ("codes", "scale", "zero_point")
    parts = {name: [getattr(linear, name) for linear in linears] for name in by_rows}
    whole = {name: torch.cat(tensors) for name, tensors in parts.items() if tensors[0] is not None}
    return QuantizedLinear(packing=linears[0].packing, **linears[0].tensors | whole)


@dataclass(frozen=True)
class Rounding:
    """What a server does to a linear's input, or to the keys or values that it caches."""

    number_format: NumberFormat | None
    # The calibrated scale, if the format has a static one.
    scale: float | None = None
    # Multiplies each channel before rounding. Other tools leave their smoothing there.
    multiplier: torch.Tensor | None = None
    # Whether it is divided out again afterwards, for a weight that has not been smoothed.
    undoes_multiplier: bool = False


@dataclass(frozen=True)
class LinearRecord:
    """How a linear's quantization went."""

    tokens: int
    # ‖X (W - Q)ᵀ‖ / ‖X Wᵀ‖ over the calibration inputs X. Known only where the Hessian was collected.
    relative_error: float | None = None
    fallbacks: tuple[str, ...] = ()
    # ‖W - Q‖ / ‖W‖, on a sample of the rows.
    weight_error: float | None = None
    # The largest and the median of the input channels' maxima in calibration, after any smoothing.
    input_max: float | None = None
    input_median: float | None = None
    solver_version: int = SOLVER_VERSION


@dataclass(frozen=True)
class SolvedGroup:
    """The result for one fused group, or for a layer's KV cache. All keys are paths within the layer."""

    linears: dict[str, QuantizedLinear]
    records: dict[str, LinearRecord]
    # Norms and biases that smoothing changed, or the KV scales.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


def as_blocks(weight: torch.Tensor, blocks: tuple[int, ...]) -> torch.Tensor:
    """Reshape [..., outputs, inputs] to [..., row blocks, rows in one, column blocks, columns in one]."""
    (*stack, outputs, inputs), (rows, columns) = weight.shape, blocks[-2:]
    return weight.reshape(*stack, rows, outputs // rows, columns, inputs // columns)


def per_block(values: torch.Tensor) -> torch.Tensor:
    """Reshape [..., row blocks, column blocks] to broadcast against `as_blocks`, in float32."""
    return values.float()[..., :, None, :, None]


def pack_offset(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack int8 [rows, columns] into uint8 [rows, columns * bits / 8], each code stored as code + 2^(bits - 1)."""
    offset = 2 ** (bits - 1)
    return _by_runs(codes, codes.shape[1] * bits // 8, lambda run: _stream(run.view(torch.uint8) + offset, bits))


def pack_words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack as `pack_offset` does, into int32 words. The last word of a row is filled up with zero bits."""
    columns = codes.shape[1]
    if columns % 32:
        codes = torch.nn.functional.pad(codes, (0, -columns % 32), value=-(2 ** (bits - 1)))
    return pack_offset(codes, bits).view(torch.int32)[:, : word_count(columns, bits)]


def word_count(codes: int, bits: int) -> int:
    """Return how many int32 words hold that many codes."""
    return -(-codes * bits // 32)


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Undo `pack_offset` at four bits."""
    return _by_runs(packed, 2 * packed.shape[1], lambda run: _spread(run).sub_(8)).view(torch.int8)


def pack_row_pairs(codes: torch.Tensor) -> torch.Tensor:
    """Pack int8 [rows, columns] into uint8 [rows / 2, columns] of two's-complement nibbles, the even row low."""
    columns = codes.shape[1]
    pairs = codes.view(torch.uint8).reshape(-1, 2 * columns)
    return _by_runs(pairs, columns, lambda run: (run[:, :columns] & 15).bitwise_or_(run[:, columns:] << 4))


def pack_fp4(values: torch.Tensor) -> torch.Tensor:
    """Pack FP4 values, held as E4M3 [rows, columns], into uint8 [rows, columns / 2] of E2M1, the even column low."""

    def convert(run: torch.Tensor) -> torch.Tensor:
        # For 0, 0.5, 1, 1.5, 2, 3, 4 and 6, these five bits are 0, 12, and 14 to 19.
        magnitude = (run >> 2).bitwise_and_(31)
        index = torch.minimum(magnitude.clamp(min=13).sub_(12), magnitude)
        return _pairs(index.bitwise_or_((run >> 4).bitwise_and_(8)), 4)

    return _by_runs(values.view(torch.uint8), values.shape[1] // 2, convert)


def unpack_fp4(packed: torch.Tensor) -> torch.Tensor:
    """Undo `pack_fp4`."""

    def convert(run: torch.Tensor) -> torch.Tensor:
        nibbles = _spread(run)
        index = nibbles & 7
        magnitude = torch.minimum(index + 12, index * 12)
        return (magnitude << 2).bitwise_or_(nibbles.bitwise_and_(8) << 4)

    return _by_runs(packed, 2 * packed.shape[1], convert).view(torch.float8_e4m3fn)


def pack_fp6(values: torch.Tensor) -> torch.Tensor:
    """Pack E2M3 values, held as E4M3 [rows, columns], into a little-endian stream, uint8 [rows, columns * 3 / 4]."""

    def convert(run: torch.Tensor) -> torch.Tensor:
        # There are eight codes to a unit up to 2, four up to 4, and two beyond.
        magnitude = (run & 127).view(torch.float8_e4m3fn).float()
        index = torch.minimum(8 * magnitude, torch.minimum(8 + 4 * magnitude, 16 + 2 * magnitude))
        return _stream(index.to(torch.uint8).bitwise_or_((run >> 2).bitwise_and_(32)), 6)

    return _by_runs(values.view(torch.uint8), values.shape[1] * 3 // 4, convert)


def _spread(pairs: torch.Tensor) -> torch.Tensor:
    """Undo `_pairs` at four bits."""
    wide = pairs.flatten().to(torch.int16)
    return (wide << 4).bitwise_or_(wide).bitwise_and_(0x0F0F).view(torch.uint8).view(len(pairs), -1)


def _by_runs(values: torch.Tensor, width: int, convert: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """Apply `convert` to one run of rows after another, and return the results as uint8 [rows, width]."""
    if not values.is_cpu:
        return convert(values).contiguous()
    result = torch.empty(len(values), width, dtype=torch.uint8, device=values.device)
    rows = max(1, _RUN_ELEMENTS // max(1, width, values.shape[1]))
    for start in range(0, len(values), rows):
        result[start : start + rows] = convert(values[start : start + rows])
    return result


def _pairs(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack pairs of columns, uint8 [rows, 2n] -> [rows, n], with the odd column in the higher bits."""
    wide = unsigned.flatten().view(torch.int16)
    return (wide >> (8 - bits)).bitwise_or_(wide).to(torch.uint8).view(len(unsigned), -1)


def _stream(unsigned: torch.Tensor, bits: int) -> torch.Tensor:
    """Pack each row's values of `bits` bits into a little-endian bit stream."""
    if bits == 8:
        return unsigned
    if bits <= 4:
        return _stream(_pairs(unsigned, bits), 2 * bits)
    count = 8 // math.gcd(bits, 8)  # So many values fill whole bytes.
    shifts = torch.arange(0, count * bits, bits, device=unsigned.device)
    words: torch.Tensor = (unsigned.unflatten(1, (-1, count)).long() << shifts).sum(dim=2, keepdim=True)
    return words.view(torch.uint8)[:, :, : count * bits // 8].flatten(1)
