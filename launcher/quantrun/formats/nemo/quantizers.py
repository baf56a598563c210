"""modelopt's state of a model's quantizers, as it lies in a Megatron checkpoint."""

from typing import Any

import torch

from quantrun.models.architecture import Architecture
from quantrun.quant.algorithms import Candidate
from quantrun.quant.schemes import FP8_MAX, SCHEMES, NumberFormat, Scheme

# modelopt's `scale_bits` for the block scales that it computes in each forward pass, by their format.
SCALE_BITS = {"e4m3": (4, 3), "e8m0": (8, 0)}
# For each quantizer of a module: its number format, and the shape of its amax if it has one.
# A quantizer without a number format is disabled.
Quantizers = dict[str, tuple[NumberFormat | None, tuple[int, ...] | None]]


def amax_of(scale: torch.Tensor, number_format: NumberFormat) -> torch.Tensor:
    """Return the amax that modelopt turns back into this scale. For NVFP4, `scale` is the global scale."""
    return scale.float() * number_format.code_range[1] * (FP8_MAX if number_format.scale_format == "e4m3" else 1)


def weight_quantizers(scheme: Scheme) -> dict[str, NumberFormat]:
    """Return the number format of each weight quantizer, by name. W4A8 has two: its 4-bit weights pass through FP8."""
    fp8 = SCHEMES["fp8"]
    assert fp8
    if scheme.name == "w4a8":
        return {"weight_quantizer.0": scheme.weights, "weight_quantizer.1": fp8.weights}
    return {"weight_quantizer": scheme.weights}


def input_quantizer(scheme: Scheme) -> NumberFormat | None:
    """Return the number format of the input's quantizer. modelopt leaves the inputs of FP8 blocks to the server."""
    return None if scheme.name == "block_fp8" else scheme.activations


def amax_buffer_shape(number_format: NumberFormat, shape: tuple[int, int]) -> tuple[int, ...] | None:
    """Return the shape of a weight's amax in modelopt's module, if any. The checkpoint holds it as rows and columns."""
    if number_format.scale_format == "e8m0":
        return None
    rows, columns = number_format.scale_shape(*shape)
    if number_format.has_tensor_scale:
        return ()
    return (rows, 1, columns, 1) if number_format.granularity == "block" else (rows * columns, 1)


def _quantizer_config(number_format: NumberFormat | None) -> dict[str, Any]:
    if number_format is None:
        return {"enable": False}
    size, bits = number_format.group_size, number_format.bits
    blocks: dict[str, dict[Any, Any]] = {"group": {-1: size, "type": "static"}, "block": {-1: size, -2: size}}
    if scale_bits := SCALE_BITS.get(number_format.scale_format):
        blocks["group"] = {-1: size, "type": "dynamic", "scale_bits": scale_bits}
    return {
        "num_bits": bits if number_format.kind == "int" else number_format.float_bits,
        "axis": 0 if number_format.granularity == "channel" else None,
        "block_sizes": blocks.get(number_format.granularity),
        "enable": True,
    }


def model_state(candidate: Candidate, architecture: Architecture, root: str, modules: dict[str, str]) -> dict[str, Any]:
    """Return modelopt's state of the whole model, which configures the quantizers by patterns of their names.

    `root` leads the decoder's names, and `modules` has the end of the name of each kind of group's linear. Patterns
    cannot name layers, since each pipeline stage counts them from zero. So a kind of linear that is quantized in only
    some layers is disabled here, and enabled by each module's state.
    """
    patterns: dict[str, Any] = {"default": _quantizer_config(None)}
    is_everywhere: dict[str, bool] = {}
    for group in architecture.group_ids():
        kind = architecture.group(group).kind
        is_everywhere[kind] = is_everywhere.get(kind, True) and group in candidate.recipes
    for scheme in candidate.schemes:
        for kind, everywhere in is_everywhere.items():
            linear = modules[kind]
            weights = [_quantizer_config(part) | {"enable": everywhere} for part in weight_quantizers(scheme).values()]
            patterns[f"{root}*{linear}.weight_quantizer"] = weights if len(weights) > 1 else weights[0]
            patterns[f"{root}*{linear}.input_quantizer"] = _quantizer_config(
                input_quantizer(scheme) if everywhere else None
            )
    if candidate.kv_cache:
        patterns[f"{root}*[kv]_bmm_quantizer"] = _quantizer_config(candidate.kv_cache)
    mode = {"config": {"quant_cfg": patterns, "algorithm": "max"}, "metadata": {}}
    return {"modelopt_state_dict": [("quantize", mode)], "modelopt_version": "0.37.0"}


def module_state(quantizers: Quantizers) -> dict[str, Any]:
    """Return modelopt's state of one module's quantizers, which Megatron keeps as the module's `_extra_state`."""
    states = {}
    for name, (number_format, shape) in quantizers.items():
        attributes = _quantizer_config(number_format)
        buffers = {} if shape is None else {"_amax": {"shape": torch.Size(shape), "dtype": torch.float32}}
        states[name] = {
            "_disabled": not attributes.pop("enable"),
            **{f"_{key}": value for key, value in attributes.items()},
            "_pytorch_state_metadata": {"params": {}, "buffers": buffers},
        }
    return {"modelopt_quantizer_state": states, "modelopt_real_quantizer_state": None, "modelopt_q_tensor_state": None}
