"""How each format stores one linear: which tensors it has, and the weight that a server makes of them."""

import math
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Protocol

import torch

from quantrun.schemes import FP8_MAX, NumberFormat

FLOATS = ("bfloat16", "float16", "float32")
# Room for a cast to 16 bits.
CAST_ERROR = 0.01
_ONE_VALUE = ((), (1,))
_FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Get(Protocol):
    """Reads a linear's tensor, or some rows of it, by the last part of its name. None if it is not stored."""

    def __call__(self, part: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor | None: ...


class Part(NamedTuple):
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    optional: bool = False


@dataclass(frozen=True)
class Encoding:
    """An unquantized linear, and the base of the others."""

    weights: NumberFormat | None = None
    # Set if activations have a calibrated scale.
    activations: NumberFormat | None = None
    # How servers round activations, also where no scale is calibrated. It has no bearing on what is stored.
    inputs: NumberFormat | None = field(default=None, kw_only=True, compare=False)
    # Whether servers take each column's group from a stored vector.
    reads_order: bool = False
    # Whether the weight is stored in floats, and rounded when it is used.
    rounds_late: ClassVar[bool] = False
    # Its names for parts that other encodings have too.
    renamed: ClassVar[dict[str, str]] = {}

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        return {"weight": Part(FLOATS, ((outputs, inputs),))}

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        """Those rows of the weight, in float32."""
        return _required(get, "weight", rows).float()

    def shared_parts(self) -> dict[str, bool]:
        """Scales that a server keeps once for a fused group. True where it then computes wrongly if they differ."""
        return {}

    def input_range(self, get: Get) -> tuple[str, float] | None:
        """The static input scale's name, and the largest activation that it covers."""
        return None

    def input_scale(self, get: Get) -> float | None:
        found = self.input_range(get)
        return found[1] / self._covered(1) if found else None

    def _covered(self, scale: float) -> float:
        assert self.activations
        return scale * self.activations.code_range[1] * (FP8_MAX if self.activations.bits == 4 else 1)


def _required(get: Get, part: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor:
    tensor = get(part, rows, axis)
    assert tensor is not None
    return tensor


def _rows(tensor: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Indexed as bytes, since FP8 cannot be indexed."""
    return tensor.view(torch.uint8)[rows].view(tensor.dtype) if tensor.element_size() == 1 else tensor[rows]


def _bit_fields(words: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` unsigned fields of each row, read as one stream from the lowest bit."""
    stream = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        shifted = (stream[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8)).flatten(1)[:, :count]
    else:
        wide, starts = torch.nn.functional.pad(stream, (0, 1)).int(), torch.arange(count) * bits
        shifted = (wide[:, starts // 8] | wide[:, starts // 8 + 1] << 8) >> starts % 8
    return shifted.bitwise_and((1 << bits) - 1).float()


def _fp4(packed: torch.Tensor) -> torch.Tensor:
    return _FP4_VALUES[_bit_fields(packed, 4, 2 * packed.shape[1]).long()]


def _blocks(weights: NumberFormat, outputs: int, inputs: int) -> tuple[int, int]:
    """How many scales there are along each axis. The last block may be short."""
    side = weights.group_size or inputs
    rows = {"tensor": outputs, "block": side}.get(weights.granularity, 1)
    return math.ceil(outputs / rows), math.ceil(inputs / side)


def _spread(per_block: torch.Tensor, weights: NumberFormat, rows: torch.Tensor, inputs: int) -> torch.Tensor:
    """The value that applies to each weight of those rows, in a shape that broadcasts."""
    if weights.granularity == "tensor":
        return per_block.float().view(1, 1)
    side = weights.group_size or inputs
    own = _rows(
        per_block.flatten(1) if per_block.dim() > 1 else per_block[:, None],
        rows // side if weights.granularity == "block" else rows,
    ).float()
    return own if own.shape[1] == 1 else own.repeat_interleave(side, dim=1)[:, :inputs]


@dataclass(frozen=True)
class CompressedTensors(Encoding):
    # The config's `format`.
    storage: str = ""

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        assert self.weights
        weights, blocks = self.weights, _blocks(self.weights, outputs, inputs)
        scale_dtypes = {"e4m3": ("float8_e4m3fn",), "e8m0": ("uint8",)}.get(weights.scale_format, FLOATS)
        scale_shapes = _ONE_VALUE if weights.granularity == "tensor" else (blocks,)
        parts = {"weight_scale": Part(scale_dtypes, scale_shapes), "weight_g_idx": Part(("int32",), ((inputs,),), True)}
        zero_point = Part(("int8", "float8_e4m3fn"), scale_shapes, optional=weights.symmetric)
        if self.storage == "pack-quantized":
            parts["weight_packed"] = Part(("int32",), ((outputs, math.ceil(inputs * weights.bits / 32)),))
            parts["weight_shape"] = Part(("int64", "int32"), ((2,),))
            if not weights.symmetric and weights.granularity != "tensor":
                zero_point = Part(("int32",), ((math.ceil(outputs * weights.bits / 32), blocks[1]),))
        elif weights.kind == "float" and weights.bits == 4:
            parts["weight_packed"] = Part(("uint8",), ((outputs, inputs // 2),))
        else:
            parts["weight"] = Part(("int8" if weights.kind == "int" else "float8_e4m3fn",), ((outputs, inputs),))
        parts["weight_zero_point"] = zero_point
        if weights.scale_format == "e4m3":
            parts["weight_global_scale"] = Part(("float32",), _ONE_VALUE)
        if self.activations:
            parts[self._input_scale] = Part(FLOATS, _ONE_VALUE)
            parts["input_zero_point"] = Part(("int8", "float8_e4m3fn"), _ONE_VALUE, self.activations.symmetric)
        return parts

    @property
    def _input_scale(self) -> str:
        return "input_global_scale" if self.activations and self.activations.bits == 4 else "input_scale"

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        assert self.weights
        weights, offset = self.weights, 2 ** (self.weights.bits - 1)
        if (packed := get("weight_packed", rows)) is None:
            codes = _required(get, "weight", rows).float()
        elif weights.kind == "float":
            codes = _fp4(packed)
        else:
            codes = _bit_fields(packed, weights.bits, inputs) - offset
        order = get("weight_g_idx")

        def spread(per_block: torch.Tensor) -> torch.Tensor:
            if order is None or not self.reads_order:
                return _spread(per_block, weights, rows, inputs)
            return _rows(per_block, rows).float()[:, order.long()]

        scale = _required(get, "weight_scale")
        if not weights.symmetric:
            zeros = _required(get, "weight_zero_point")
            codes -= spread(
                _bit_fields(zeros.T, weights.bits, len(scale)).T - offset if zeros.dtype == torch.int32 else zeros
            )
        steps = (spread(scale) - 127).exp2() if weights.scale_format == "e8m0" else spread(scale)
        return codes * (steps / _required(get, "weight_global_scale") if weights.scale_format == "e4m3" else steps)

    def shared_parts(self) -> dict[str, bool]:
        assert self.weights
        per_tensor = {"weight_scale": False} if self.weights.granularity == "tensor" else {}
        return {"weight_global_scale": True, "input_global_scale": False, "input_scale": False, **per_tensor}

    def input_range(self, get: Get) -> tuple[str, float] | None:
        if not self.activations:
            return None
        scale = float(_required(get, self._input_scale))
        return self._input_scale, self._covered(1 / scale if self.activations.bits == 4 else scale)


@dataclass(frozen=True)
class Nvidia(Encoding):
    """Under the `modelopt` format's names."""

    # The engine backend fuses only float linears, and needs `pre_quant_scale` on every linear or on none.
    is_fused: bool = True
    needs_pre_quant_scale: bool = False

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        assert self.weights
        weights, (rows, columns) = self.weights, _blocks(self.weights, outputs, inputs)
        shapes = {
            "tensor": _ONE_VALUE,
            "channel": ((rows,), (rows, 1)),
            "block": ((rows, 1, columns, 1), (rows, columns)),
        }
        is_nvfp4 = weights.scale_format == "e4m3"
        if weights.bits == 8:
            weight = Part(("int8" if weights.kind == "int" else "float8_e4m3fn",), ((outputs, inputs),))
        else:
            weight = Part(("uint8", "int8"), ((outputs, inputs // 2) if is_nvfp4 else (outputs // 2, inputs),))
        parts = {
            "weight": weight,
            "weight_scale": Part(
                ("float8_e4m3fn",) if is_nvfp4 else FLOATS, shapes.get(weights.granularity, ((rows, columns),))
            ),
            "pre_quant_scale": Part(FLOATS, ((inputs,),), optional=not self.needs_pre_quant_scale),
        }
        if is_nvfp4 or (weights.bits == 4 and self.activations):
            parts["weight_scale_2"] = Part(FLOATS, _ONE_VALUE)
        if self.activations:
            parts["input_scale"] = Part(FLOATS, _ONE_VALUE)
        return parts

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        """Without `pre_quant_scale`, which multiplies the input."""
        assert self.weights
        weights = self.weights
        steps = _spread(_required(get, "weight_scale"), weights, rows, inputs)
        if weights.bits == 8:
            return _required(get, "weight", rows).float() * steps
        if weights.kind == "float":
            return _fp4(_required(get, "weight", rows)) * steps * _required(get, "weight_scale_2")
        pairs = _required(get, "weight", rows // 2).view(torch.uint8)
        nibbles = (pairs >> (rows % 2 * 4).to(torch.uint8)[:, None]) & 15
        return ((nibbles ^ 8).float() - 8) * steps

    def shared_parts(self) -> dict[str, bool]:
        assert self.weights
        per_tensor = {"weight_scale": False} if self.weights.granularity == "tensor" else {}
        shared = {"weight_scale_2": True, "pre_quant_scale": True, "input_scale": self.weights.bits == 4, **per_tensor}
        return shared if self.is_fused else {}

    def input_range(self, get: Get) -> tuple[str, float] | None:
        return ("input_scale", self._covered(float(_required(get, "input_scale")))) if self.activations else None


@dataclass(frozen=True)
class AutoGptq(Encoding):
    # The first layout stores each zero point less one.
    zero_offset: int = 1

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        assert self.weights
        bits, (_, groups) = self.weights.bits, _blocks(self.weights, outputs, inputs)
        return {
            "qweight": Part(("int32",), ((math.ceil(inputs * bits / 32), outputs),)),
            "qzeros": Part(("int32",), ((groups, math.ceil(outputs * bits / 32)),)),
            "scales": Part(FLOATS, ((groups, outputs),)),
            "g_idx": Part(("int32",), ((inputs,),), optional=not self.reads_order),
            # AutoGPTQ gave every linear one, of zeros.
            "bias": Part(FLOATS, ((outputs,),), optional=True),
        }

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        assert self.weights
        bits, scales = self.weights.bits, _required(get, "scales")
        groups = torch.arange(inputs) // (self.weights.group_size or inputs)
        if self.reads_order:
            groups = _required(get, "g_idx").long()
        codes = _bit_fields(_required(get, "qweight", rows, axis=1).T, bits, inputs)
        zeros = (_bit_fields(_required(get, "qzeros"), bits, scales.shape[1])[:, rows] + self.zero_offset) % (1 << bits)
        return (codes - zeros.T[:, groups]) * scales[:, rows].T.float()[:, groups]


@dataclass(frozen=True)
class TorchaoInt8(Encoding):
    renamed: ClassVar[dict[str, str]] = {"pre_quant_scale": "_weight_act_pre_scale"}
    has_multiplier: bool = False

    def parts(self, outputs: int, inputs: int) -> dict[str, Part]:
        parts = {
            "_weight_qdata": Part(("int8",), ((outputs, inputs),)),
            "_weight_scale": Part(FLOATS, ((outputs, 1),)),
            "_weight_zero_point": Part(("int8",), ((outputs, 1),), optional=True),
        }
        parts |= {"pre_quant_scale": Part(FLOATS, ((inputs,),))} if self.has_multiplier else {}
        return parts | ({"_weight_act_quant_scale": Part(FLOATS, ((1, 1),))} if self.activations else {})

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        zero_point = get("_weight_zero_point")
        codes = _required(get, "_weight_qdata", rows).float() - (0 if zero_point is None else zero_point[rows])
        return codes * _required(get, "_weight_scale")[rows].float()

    def input_range(self, get: Get) -> tuple[str, float] | None:
        part = "_weight_act_quant_scale"
        return (part, self._covered(float(_required(get, part)))) if self.activations else None
