"""Number formats: which values a quantized tensor can hold, and how many share a scale."""

from dataclasses import dataclass
from typing import Literal

FP8_MAX = 448.0


@dataclass(frozen=True)
class NumberFormat:
    kind: Literal["int", "float"]
    bits: int
    granularity: Literal["tensor", "group"]
    group_size: int | None = None

    @property
    def code_range(self) -> tuple[float, float]:
        if self.kind == "float":
            return -FP8_MAX, FP8_MAX
        return -(2 ** (self.bits - 1)), 2 ** (self.bits - 1) - 1

    def block_shape(self, rows: int, columns: int) -> tuple[int, int]:
        """The part of a weight that shares one scale."""
        return (rows, columns) if self.granularity == "tensor" else (1, self.group_size or columns)


@dataclass(frozen=True)
class Scheme:
    weights: NumberFormat
    activations: NumberFormat | None = None
