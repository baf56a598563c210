"""compressed-tensors' names, packing and config for each scheme."""

import math
from importlib.metadata import version
from typing import Any

import torch
from compressed_tensors.compressors.mx_utils import compress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from quantrun.quantized import QuantizedLinear
from quantrun.schemes import NumberFormat, Scheme
from quantrun.sources.headers import TensorSpec

_FP4_STORAGE = {"e4m3": "nvfp4-pack-quantized", "e8m0": "mxfp4-pack-quantized"}
_SCALE_DTYPES = {"e4m3": "float8_e4m3fn", "e8m0": "uint8"}


def storage(scheme: Scheme) -> str:
    weights = scheme.weights
    if weights.kind == "float":
        return _FP4_STORAGE.get(weights.scale_format, "float-quantized")
    return "int-quantized" if scheme.activations and scheme.activations.kind == "int" else "pack-quantized"


def _input_scale_name(scheme: Scheme) -> str:
    return "input_global_scale" if scheme.weights.scale_format == "e4m3" else "input_scale"


def linear_specs(shape: tuple[int, int], scheme: Scheme, dtype: str) -> dict[str, TensorSpec]:
    (outputs, inputs), weights = shape, scheme.weights
    scale_shape = (1,) if weights.granularity == "tensor" else weights.scale_shape(outputs, inputs)
    specs = {"weight_scale": TensorSpec(_SCALE_DTYPES.get(weights.scale_format, dtype), scale_shape)}
    if storage(scheme) == "pack-quantized":
        specs["weight_packed"] = TensorSpec("int32", (outputs, math.ceil(inputs * weights.bits / 32)))
        specs["weight_shape"] = TensorSpec("int64", (2,))
    elif weights.bits == 4:
        specs["weight_packed"] = TensorSpec("uint8", (outputs, inputs // 2))
    else:
        specs["weight"] = TensorSpec("int8" if weights.kind == "int" else "float8_e4m3fn", shape)
    if not weights.symmetric:
        specs["weight_zero_point"] = TensorSpec("int32", (math.ceil(outputs * weights.bits / 32), scale_shape[-1]))
    if weights.scale_format == "e4m3":
        specs["weight_global_scale"] = TensorSpec("float32", (1,))
    if scheme.has_input_scale:
        specs[_input_scale_name(scheme)] = specs.get("weight_global_scale", TensorSpec(dtype, (1,)))
    return specs


def linear_tensors(linear: QuantizedLinear, scheme: Scheme) -> dict[str, torch.Tensor]:
    weights = scheme.weights
    scale = compress_mx_scale(linear.scale, torch.uint8) if weights.scale_format == "e8m0" else linear.scale
    tensors = {"weight_scale": scale.view(1) if weights.granularity == "tensor" else scale}
    if storage(scheme) == "pack-quantized":
        tensors["weight_packed"] = pack_to_int32(linear.codes, weights.bits)
        tensors["weight_shape"] = torch.tensor(linear.codes.shape)
    elif weights.bits == 4:
        tensors["weight_packed"] = pack_fp4_to_uint8(linear.codes.bfloat16())
    else:
        tensors["weight"] = linear.codes
    if linear.zero_point is not None:
        tensors["weight_zero_point"] = pack_to_int32(linear.zero_point, weights.bits, packed_dim=0)
    # This format divides by its global scales.
    if linear.global_scale is not None:
        tensors["weight_global_scale"] = 1 / linear.global_scale
    if linear.input_scale is not None:
        tensors[_input_scale_name(scheme)] = (
            linear.input_scale if linear.global_scale is None else 1 / linear.input_scale
        )
    return tensors


def quantization_config(
    linears: dict[Scheme, list[str]], unquantized: list[str], kv_cache: NumberFormat | None
) -> dict[str, Any]:
    # transformers fails on a config without groups, and vLLM on a group without weights. So with KV scales
    # alone there is a group, of which `unquantized` leaves no member.
    linears = linears or {Scheme(NumberFormat("float", 8, "tensor")): []}
    storages = {storage(scheme) for scheme in linears}
    return {
        "quant_method": "compressed-tensors",
        "version": version("compressed-tensors"),
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": unquantized,
        "kv_cache_scheme": _arguments(kv_cache, False) if kv_cache else None,
        "config_groups": {
            f"group_{index}": {
                "targets": names if len(linears) > 1 else ["Linear"],
                "format": storage(scheme),
                "weights": _arguments(scheme.weights, False),
                "input_activations": _activation_arguments(scheme.activations) if scheme.activations else None,
                "output_activations": None,
            }
            for index, (scheme, names) in enumerate(linears.items())
        },
    }


def _activation_arguments(activations: NumberFormat) -> dict[str, Any]:
    return _arguments(activations, "local" if activations.scale_format == "e4m3" else not activations.has_tensor_scale)


def _arguments(number_format: NumberFormat, dynamic: bool | str) -> dict[str, Any]:
    is_block = number_format.granularity == "block"
    arguments = {
        "num_bits": number_format.bits,
        "type": number_format.kind,
        "strategy": "tensor_group" if number_format.scale_format == "e4m3" else number_format.granularity,
        "group_size": None if is_block else number_format.group_size,
        "block_structure": [number_format.group_size] * 2 if is_block else None,
        "symmetric": number_format.symmetric,
        "dynamic": dynamic,
    }
    if number_format.scale_format in _SCALE_DTYPES:
        arguments["scale_dtype"] = f"torch.{_SCALE_DTYPES[number_format.scale_format]}"
    return arguments
