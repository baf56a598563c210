"""Number formats, and the table of schemes, each of which pairs a weight's format with its input's."""

import math
from dataclasses import dataclass, replace
from typing import Literal

FP8_MAX = 448.0
FP4_MAX = 6.0
# The largest value of each float, by its bits of exponent and mantissa.
_FLOAT_MAX = {(2, 1): FP4_MAX, (2, 3): 7.5, (3, 2): 28.0, (4, 3): FP8_MAX}
_USUAL_FLOATS = {4: (2, 1), 6: (2, 3), 8: (4, 3)}


@dataclass(frozen=True)
class NumberFormat:
    """Which values a quantized tensor can hold, and how many of them share a scale."""

    # Floats are E4M3 at 8 bits, E2M3 at 6 and E2M1 at 4.
    kind: Literal["int", "float"]
    bits: int
    granularity: Literal["tensor", "channel", "token", "group", "block"]
    # Inputs in a group, or the side of a square block. None until the model's widths decide it.
    group_size: int | None = None
    symmetric: bool = True
    # "model": the model's dtype. "e4m3": FP8 under one float32 global scale. "e8m0": a power of two.
    # "source": float32, as a release in block FP8 has them. "one": a KV cache whose values are only cast.
    scale_format: Literal["model", "e4m3", "e8m0", "source", "one"] = "model"
    # Whether floats of 6 bits are E3M2 instead.
    is_e3m2: bool = False
    # Whether a KV cache's global scale covers FP8's range, whatever calibration finds.
    spans_fp8: bool = False

    def __post_init__(self) -> None:
        if self.kind == "float" and self.bits not in _USUAL_FLOATS:
            raise ValueError(f"there is no grid for floats of {self.bits} bits")

    def __str__(self) -> str:
        element = f"{'int' if self.kind == 'int' else 'fp'}{self.bits}{'' if self.symmetric else ' asymmetric'}"
        element += " (E3M2)" * self.is_e3m2
        if self.scale_format == "one":
            return f"{element} without scaling"
        return f"{element} per {self.granularity}" + (f" of {self.group_size}" if self.group_size else "")

    @property
    def float_bits(self) -> tuple[int, int]:
        """A float's bits of exponent and mantissa."""
        return (3, 2) if self.is_e3m2 else _USUAL_FLOATS[self.bits]

    @property
    def spacings(self) -> tuple[float, float]:
        """The step between neighbouring floats in [1, 2), and that between subnormal ones. Integers have (0, 1)."""
        if self.kind == "int":
            return 0.0, 1.0
        exponent, mantissa = self.float_bits
        return 2.0**-mantissa, 2.0 ** (2 - 2 ** (exponent - 1) - mantissa)

    @property
    def code_range(self) -> tuple[float, float]:
        if self.kind == "float":
            return -_FLOAT_MAX[self.float_bits], _FLOAT_MAX[self.float_bits]
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    @property
    def has_tensor_scale(self) -> bool:
        """Whether there is one scale for the whole tensor, alone or above finer ones.

        For activations, only such a scale is calibrated: servers compute the finer ones as they go.
        """
        return self.granularity == "tensor" or self.scale_format == "e4m3"

    def scale_shape(self, outputs: int, inputs: int) -> tuple[int, int]:
        """Return the shape of a weight's scales: [row blocks, column blocks]."""
        side = self.group_size or inputs
        rows = {"tensor": outputs, "block": side}.get(self.granularity, 1)
        return outputs // rows, inputs // side

    def stored_bits(self, outputs: int, inputs: int, model_bits: int) -> int:
        """Return the bits that a weight takes, with its scales and zero points."""
        per_scale = {"model": model_bits, "source": 32}.get(self.scale_format, 8) + self.bits * (not self.symmetric)
        return outputs * inputs * self.bits + math.prod(self.scale_shape(outputs, inputs)) * per_scale


class NarrowFormat(NumberFormat):
    """A format without its lowest code, whose negation is out of range (-8 in int4). Only solvers use it."""

    @property
    def code_range(self) -> tuple[float, float]:
        highest = super().code_range[1]
        return -highest, highest


@dataclass(frozen=True)
class SharedFormat(NumberFormat):
    """A format whose per-tensor or global scale also serves other weights. Only solvers use it."""

    # The largest magnitude in all of them.
    largest: float = 0


@dataclass(frozen=True)
class Scheme:
    """The number formats of a linear's weight and input."""

    # Its row in SCHEMES. Options may change its bits, symmetry and groups, and it keeps the name.
    name: str
    weights: NumberFormat
    activations: NumberFormat | None = None

    def __str__(self) -> str:
        return f"weights {self.weights}" + (f", activations {self.activations}" if self.activations else "")

    @property
    def has_input_scale(self) -> bool:
        """Whether the input has a static scale, which must be calibrated."""
        return self.activations is not None and self.activations.has_tensor_scale


_FP8_TENSOR = NumberFormat("float", 8, "tensor")
_FP8_CHANNEL = NumberFormat("float", 8, "channel")
_FP8_TOKEN = NumberFormat("float", 8, "token")
_INT8_TOKEN = NumberFormat("int", 8, "token")
_INT8_TENSOR = NumberFormat("int", 8, "tensor")
_INT8_CHANNEL = NumberFormat("int", 8, "channel")
_INT4_GROUP = NumberFormat("int", 4, "group")
_NVFP4 = NumberFormat("float", 4, "group", 16, scale_format="e4m3")
_MXFP4 = NumberFormat("float", 4, "group", 32, scale_format="e8m0")
_NVFP4_32 = replace(_NVFP4, group_size=32)
_MXFP6, _MXFP8, _MXINT8 = replace(_MXFP4, bits=6), replace(_MXFP4, bits=8), replace(_MXFP4, kind="int", bits=8)
_MXFP6_E3M2 = replace(_MXFP6, is_e3m2=True)

_SCHEMES = (
    Scheme("fp8", _FP8_TENSOR, _FP8_TENSOR),
    Scheme("fp8_dynamic", _FP8_CHANNEL, _FP8_TOKEN),
    Scheme("fp8_weight", _FP8_CHANNEL),
    Scheme("fp8_tensor_dynamic", _FP8_TENSOR, _FP8_TOKEN),
    Scheme("fp8_tensor_weight", _FP8_TENSOR),
    Scheme("block_fp8", NumberFormat("float", 8, "block"), NumberFormat("float", 8, "group")),
    Scheme("int8", _INT8_CHANNEL, _INT8_TENSOR),
    Scheme("int8_dynamic", _INT8_CHANNEL, _INT8_TOKEN),
    Scheme("int8_weight", _INT8_CHANNEL),
    Scheme("int4", _INT4_GROUP),
    Scheme("w4a8", _INT4_GROUP, _FP8_TENSOR),
    Scheme("w4a8_dynamic", _INT4_GROUP, _FP8_TOKEN),
    Scheme("w4a8_int8", _INT4_GROUP, _INT8_TOKEN),
    Scheme("w4a4", _INT4_GROUP, NumberFormat("int", 4, "token")),
    Scheme("nvfp4", _NVFP4, _NVFP4),
    Scheme("nvfp4_weight", _NVFP4),
    Scheme("nvfp4_32_weight", _NVFP4_32),
    Scheme("nvfp4_32_fp8", _NVFP4_32, _FP8_TENSOR),
    Scheme("mxfp4", _MXFP4, _MXFP4),
    Scheme("mxfp4_weight", _MXFP4),
    Scheme("mxfp4_fp8", _MXFP4, _FP8_TENSOR),
    Scheme("mxfp4_fp8_dynamic", _MXFP4, NumberFormat("float", 8, "group", 128)),
    Scheme("mxfp6_weight", _MXFP6),
    Scheme("mxfp6_mxfp8", _MXFP6, _MXFP8),
    Scheme("mxfp6_e3m2", _MXFP6_E3M2, _MXFP6_E3M2),
    Scheme("mxfp8", _MXFP8, _MXFP8),
    Scheme("mxfp8_weight", _MXFP8),
    Scheme("mxint8", _MXINT8, _MXINT8),
)
SCHEMES: dict[str, Scheme | None] = {"none": None, **{scheme.name: scheme for scheme in _SCHEMES}}

KV_CACHE_FORMATS: dict[str, NumberFormat | None] = {
    "none": None,
    "fp8": _FP8_TENSOR,
    "fp8_cast": NumberFormat("float", 8, "tensor", scale_format="one"),
    "int8": _INT8_TENSOR,
    "nvfp4": _NVFP4,
    "nvfp4_cast": replace(_NVFP4, spans_fp8=True),
}
# The schemes whose weights can have another number of bits.
OF_ANY_BITS = ("int4", "w4a8_int8", "w4a4")


def with_weights(scheme: Scheme, weights: NumberFormat) -> Scheme:
    """Return the scheme with another weight format. If SCHEMES has a row with those formats, return that row.

    Under square blocks of weights, the inputs' groups are as wide as a block.
    """
    if weights.granularity == "block":
        return Scheme(scheme.name, weights, NumberFormat("float", 8, "group", weights.group_size))
    same = (known for known in _SCHEMES if (known.weights, known.activations) == (weights, scheme.activations))
    return next(same, Scheme(scheme.name, weights, scheme.activations))


def kv_cache_name(number_format: NumberFormat | None) -> str:
    """Return the name by which engines know a KV cache format. To them `fp8_cast` is `fp8` with other scales."""
    return next(name for name, known in KV_CACHE_FORMATS.items() if known == number_format).removesuffix("_cast")
