"""Sources that are released with quantized weights: block FP8, MXFP4 experts, and INT4 experts.

Each such weight is listed as one `ScaledTensor` in place of its codes and scales. `weights.py` expands it as it reads.
"""

import math
import re
from functools import cache
from typing import Any, Literal

from quantrun.errors import Refusal
from quantrun.models.aliases import AliasedTensor, ScaledTensor, aliased
from quantrun.models.configs import text_config
from quantrun.models.headers import StoredTensor

# The key of config.json that marks quantrun's own checkpoints.
WRITTEN_BY = "quantized_by"
# The types that are released with compressed-tensors' INT4 experts.
_WITH_INT4_EXPERTS = ("kimi_k25", "kimi_k2", "deepseek_v3")
_MX_GROUP = 32
_SCALE_DTYPES = ("float", "bfloat", "uint8")
_OF_EXPERT = re.compile(r"\.experts\.\d+\.")

Form = Literal["block FP8", "MXFP4", "INT4"]


def take_quantization(config: dict[str, Any]) -> Any:
    """Remove the `quantization_config` from a config or its decoder's part, and return it, or None."""
    found = [section.pop("quantization_config", None) for section in (config, text_config(config))]
    return found[0] or found[1] or None


def released_form(settings: Any, config: dict[str, Any]) -> Form | None:
    """Return the form that a `quantization_config` describes, if it is one in which models are released."""
    method = settings.get("quant_method") if isinstance(settings, dict) and WRITTEN_BY not in config else None
    if method == "fp8" and fp8_blocks(settings):
        return "block FP8"
    if method == "mxfp4":
        return "MXFP4"
    is_int4 = method == "compressed-tensors" and config.get("model_type") in _WITH_INT4_EXPERTS
    return "INT4" if is_int4 and _int4_group(settings) else None


def fp8_blocks(settings: dict[str, Any]) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale in a release in block FP8."""
    size = settings.get("weight_block_size")
    is_valid = isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    return (size[0], size[1]) if size and is_valid else None


def _int4_group(settings: dict[str, Any]) -> int | None:
    """Return the group size, if compressed-tensors' settings are of symmetric INT4 weights and nothing else."""
    try:
        (group,) = settings["config_groups"].values()
        weights = group["weights"]
        is_plain = (weights["type"], weights["num_bits"], weights["symmetric"]) == ("int", 4, True)
        is_plain = is_plain and not group.get("input_activations") and weights.get("actorder") not in ("group", True)
        return int(weights["group_size"]) if is_plain and int(weights["group_size"]) > 0 else None
    except (KeyError, TypeError, ValueError, AttributeError):
        return None


def expanded(stored: dict[str, StoredTensor], settings: dict[str, Any]) -> dict[str, StoredTensor]:
    """Return the tensors with each quantized weight and its scales replaced by one `ScaledTensor`."""
    tensors, block = dict(stored), fp8_blocks(settings)

    def take(*names: str) -> AliasedTensor | None:
        return next((aliased(name, tensors.pop(name)) for name in names if name in tensors), None)

    for name, codes in stored.items():
        module = name.rpartition(".")[0]
        # DeepSeek-V4 calls its scales `scale`, and packs its FP4 experts into int8.
        if block and (codes.dtype == "float8_e4m3fn" or (codes.dtype == "int8" and name.endswith(".weight"))):
            scale = take(f"{name}_scale_inv", f"{module}.scale")
            form = ("fp8", block, 1) if codes.dtype != "int8" else ("fp4", (1, _MX_GROUP), 2)
            tensors[name] = _scaled(aliased(name, codes), scale, f"{name}_scale_inv", *form)
        elif name.endswith("_blocks") and codes.dtype == "uint8" and codes.shape[3:] == (_MX_GROUP // 2,):
            name = name.removesuffix("_blocks")
            experts, outputs, groups, _ = codes.shape
            blocks, scale = take(f"{name}_blocks"), take(f"{name}_scales")
            if not blocks or not scale or scale.shape != codes.shape[:3]:
                raise Refusal(f"{name} in {codes.file} is MXFP4, and lacks {name}_scales of {list(codes.shape[:3])}.")
            # gpt-oss has each expert as [inputs, outputs], although it stores the codes the other way round.
            shape = (experts, groups * _MX_GROUP, outputs)
            tensors[name] = ScaledTensor("bfloat16", shape, codes.file, blocks, scale, "fp4", (1, _MX_GROUP), True)
        elif name.endswith(".weight_packed") and (group := _int4_group(settings)):
            if not _OF_EXPERT.search(name):
                raise Refusal(f"{module} is quantized, and no routed expert. Give the model as it was released.")
            take(name), take(f"{module}.weight_shape")
            scale = take(scale_name := f"{module}.weight_scale")
            tensors[f"{module}.weight"] = _scaled(aliased(name, codes), scale, scale_name, "int4", (1, group), 8)
    return tensors


def _scaled(
    codes: AliasedTensor, scale: AliasedTensor | None, scale_name: str, kind: Any, block: tuple[int, int], packing: int
) -> ScaledTensor:
    """Pair codes with their scales, or refuse scales that are missing or misshapen. An element has `packing` codes."""
    shape, blocks = _shapes(codes.shape, block, packing)
    if len(shape) not in (2, 3) or scale is None or scale.shape != blocks or not scale.dtype.startswith(_SCALE_DTYPES):
        raise Refusal(
            f"{codes.stored_name} in {codes.file} is {kind.upper()}, and lacks a {scale_name} of {list(blocks)} floats."
        )
    return ScaledTensor("bfloat16", shape, codes.file, codes, scale, kind, block)


@cache
def _shapes(of_codes: tuple[int, ...], block: tuple[int, int], packing: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the shapes of an expanded weight and of its scales."""
    shape = (*of_codes[:-1], *(length * packing for length in of_codes[-1:]))
    return shape, (*shape[:-2], *(math.ceil(length / side) for length, side in zip(shape[-2:], block, strict=False)))
