"""Models that are released in block FP8, shown as the 16-bit models that they expand to."""

import math
from dataclasses import dataclass
from typing import Any

from quantrun.errors import Refusal
from quantrun.sources.headers import StoredTensor

_SCALE_SUFFIX = "_scale_inv"


@dataclass(frozen=True)
class BlockScaledTensor(StoredTensor):
    """Its dtype is the one that it expands to."""

    name: str
    scale_name: str
    scale: StoredTensor
    block: tuple[int, int]


def fp8_blocks(config: dict[str, Any]) -> tuple[int, int] | None:
    """The rows and columns under one scale, if the config is that of such a release."""
    settings = config.get("quantization_config")
    size = (
        settings.get("weight_block_size")
        if isinstance(settings, dict) and settings.get("quant_method") == "fp8"
        else None
    )
    is_valid = isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    return (size[0], size[1]) if size and is_valid else None


def expanded(stored: dict[str, StoredTensor], block: tuple[int, int]) -> dict[str, StoredTensor]:
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_SCALE_SUFFIX)}
    for name, tensor in tensors.items():
        if tensor.dtype == "float8_e4m3fn":
            scale = stored.get(name + _SCALE_SUFFIX)
            blocks = tuple(math.ceil(length / side) for length, side in zip(tensor.shape, block, strict=False))
            if scale is None or len(tensor.shape) != 2 or scale.shape != blocks or "float" not in scale.dtype:
                raise Refusal(
                    f"{name} in {tensor.file} is FP8, and lacks a {name}{_SCALE_SUFFIX} of {list(blocks)} floats."
                )
            tensors[name] = BlockScaledTensor(
                "bfloat16", tensor.shape, tensor.file, name, name + _SCALE_SUFFIX, scale, block
            )
    return tensors
