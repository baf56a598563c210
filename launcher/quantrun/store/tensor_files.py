"""Dtypes and shapes as files of tensors state them, and the header of a safetensors file. It needs no torch."""

import json
import math
import struct
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import torch


class Dtype(NamedTuple):
    """A dtype's names in the two kinds of weight file, and the size of an element."""

    in_safetensors: str
    # The storage class in a pickle.
    storage: str | None
    bytes: int


# By torch's name.
DTYPES = {
    "float64": Dtype("F64", "DoubleStorage", 8),
    "float32": Dtype("F32", "FloatStorage", 4),
    "float16": Dtype("F16", "HalfStorage", 2),
    "bfloat16": Dtype("BF16", "BFloat16Storage", 2),
    "float8_e4m3fn": Dtype("F8_E4M3", None, 1),
    "float8_e8m0fnu": Dtype("F8_E8M0", None, 1),
    "int64": Dtype("I64", "LongStorage", 8),
    "int32": Dtype("I32", "IntStorage", 4),
    "int16": Dtype("I16", "ShortStorage", 2),
    "int8": Dtype("I8", "CharStorage", 1),
    "uint8": Dtype("U8", "ByteStorage", 1),
    "bool": Dtype("BOOL", "BoolStorage", 1),
}
FROM_SAFETENSORS = {names.in_safetensors: dtype for dtype, names in DTYPES.items()}


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]

    @staticmethod
    def of(tensor: "torch.Tensor") -> "TensorSpec":
        return TensorSpec(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape))

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].bytes

    @property
    def fp8_block(self) -> int | None:
        """The side of the square blocks that share a scale, for a weight that is stored in block FP8."""
        return None


def safetensors_header(
    specs: dict[str, TensorSpec], metadata: dict[str, str]
) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """Return a safetensors header, and each tensor's span of bytes in the data that follows it, in their order."""
    table: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    spans, offset = {}, 0
    # Widest elements first, which leaves every tensor aligned for readers that map the file.
    for name, spec in sorted(specs.items(), key=lambda item: -DTYPES[item[1].dtype].bytes):
        spans[name] = offset, offset + spec.bytes
        table[name] = {"dtype": DTYPES[spec.dtype].in_safetensors, "shape": spec.shape, "data_offsets": spans[name]}
        offset += spec.bytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, spans
