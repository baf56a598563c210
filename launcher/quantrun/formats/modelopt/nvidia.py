"""The tensors and settings that the `modelopt` and `trtllm` writers have in common, under `modelopt`'s names."""

from collections.abc import Iterator
from typing import Any

import torch

from quantrun.quant.grid import storable_scale
from quantrun.quant.schemes import FP8_MAX, NumberFormat, Scheme, kv_cache_name
from quantrun.quant.tensors import QuantizedLinear, as_blocks, pack_row_pairs
from quantrun.store.tensor_files import TensorSpec

_QUANT_ALGOS = {
    "fp8": "FP8",
    "fp8_dynamic": "FP8_PER_CHANNEL_PER_TOKEN",
    "block_fp8": "FP8_PB_WO",
    "int8": "W8A8_SQ_PER_CHANNEL",
    "int4": "W4A16_AWQ",
    "w4a8": "W4A8_AWQ",
    "nvfp4": "NVFP4",
    "nvfp4_weight": "W4A16_NVFP4",
}
_SCALAR = TensorSpec("float32", ())


def is_int4(scheme: Scheme) -> bool:
    return (scheme.weights.kind, scheme.weights.bits) == ("int", 4)


def settings(scheme: Scheme, has_pre_quant_scale: bool) -> dict[str, Any]:
    """Return the config keys that describe a scheme, such as `quant_algo` and `group_size`."""
    described: dict[str, Any] = {"quant_algo": _QUANT_ALGOS[scheme.name]}
    if scheme.weights.group_size:
        described["group_size"] = scheme.weights.group_size
    if is_int4(scheme):
        described |= {"has_zero_point": False, "pre_quant_scale": has_pre_quant_scale}
    return described


def kv_cache_algo(kv_cache: NumberFormat | None) -> str | None:
    return kv_cache_name(kv_cache).upper() if kv_cache else None


def linear_specs(shape: tuple[int, int], scheme: Scheme) -> dict[str, TensorSpec]:
    """Declare the dtype and shape of each tensor that `group_tensors` yields for a linear of this shape."""
    (outputs, inputs), weights = shape, scheme.weights
    if weights.bits == 8:
        weight = TensorSpec("int8" if weights.kind == "int" else "float8_e4m3fn", shape)
    else:
        weight = TensorSpec("uint8", (outputs // 2, inputs) if is_int4(scheme) else (outputs, inputs // 2))
    scale_dtype = "float8_e4m3fn" if weights.scale_format == "e4m3" else "float32"
    specs = {"weight": weight, "weight_scale": TensorSpec(scale_dtype, _scale_shape(shape, weights))}
    if scheme.name == "w4a8" or weights.scale_format == "e4m3":
        specs["weight_scale_2"] = _SCALAR
    if scheme.has_input_scale:
        specs["input_scale"] = _SCALAR
    return specs


def group_tensors(linears: dict[str, QuantizedLinear], scheme: Scheme) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
    """Yield the path of each linear of a fused group, with its packed weight and its scales."""
    weights = scheme.weights
    shared = _fp8_scale_of_group(linears) if scheme.name == "w4a8" else None
    for path, linear in linears.items():
        codes = linear.fp4_pairs() if (weights.kind, weights.bits) == ("float", 4) else linear.unpacked().codes
        scale = linear.scale if weights.scale_format == "e4m3" else linear.scale.float()
        tensors = {
            "weight": pack_row_pairs(codes) if is_int4(scheme) else codes,
            "weight_scale": scale.view(_scale_shape(linear.shape, weights)),
        }
        scalars = {
            "weight_scale_2": linear.global_scale if shared is None else shared,
            "input_scale": linear.input_scale,
        }
        yield path, tensors | {part: value.float().view(()) for part, value in scalars.items() if value is not None}


def _scale_shape(shape: tuple[int, ...], weights: NumberFormat) -> tuple[int, ...]:
    rows, columns = weights.scale_shape(*shape)
    shapes = {"tensor": (), "channel": (rows,), "block": (rows, 1, columns, 1)}
    return shapes.get(weights.granularity, (rows, columns))


def _fp8_scale_of_group(linears: dict[str, QuantizedLinear]) -> torch.Tensor:
    """Return the scale under which W4A8 kernels cast a fused group's decoded weights to FP8.

    It is not a factor of the weight.
    """
    largest = [
        (as_blocks(linear.unpacked().codes.abs(), linear.scale.shape).amax(dim=(1, 3)) * linear.step).max()
        for linear in linears.values()
    ]
    return storable_scale(torch.stack(largest).max() / FP8_MAX, torch.float32)
