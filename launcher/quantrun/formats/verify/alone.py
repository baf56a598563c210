"""The model that a checkpoint holds, as its own files show it, for when its source is not at hand."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from quantrun.formats.verify.files import Tensors
from quantrun.formats.verify.views import CACHE_SCALE, QUANTIZED_PARTS
from quantrun.models.aliases import STACKED_SCALES, as_linears
from quantrun.models.describe import describe
from quantrun.models.headers import StoredTensor
from quantrun.models.hints import CONV1D_TYPES
from quantrun.models.prequantized import take_quantization
from quantrun.models.source import MODEL_DTYPES, Source


def model_of_checkpoint(folder: Path, config: dict[str, Any], tensors: Tensors, trusts_code: bool = False) -> Source:
    """Describe a Hugging Face style checkpoint as if it were not quantized. Only a `CheckpointReader` can read it."""
    config = {key: dict(value) if isinstance(value, dict) else value for key, value in config.items()}
    take_quantization(config)
    declared = config.get("dtype") or config.get("torch_dtype")
    dtype = str(declared) if declared in MODEL_DTYPES else "float32"
    quantized = {module for module, _, part in (n.rpartition(".") for n in tensors.stored) if part in QUANTIZED_PARTS}
    plain = {
        name: tensor
        for name, tensor in tensors.stored.items()
        if (name.rpartition(".")[0] not in quantized or name.endswith(".bias")) and not CACHE_SCALE.fullmatch(name)
    }
    for module in quantized:
        if found := _weight_of(module, tensors, config["model_type"] in CONV1D_TYPES and module != "lm_head"):
            plain[f"{module}.weight"] = replace(found, dtype=dtype)
        # AutoGPTQ stores a bias of zeros even for a linear that has none.
        if (
            f"{module}.qweight" in tensors.stored
            and f"{module}.bias" in plain
            and not tensors.get(f"{module}.bias").any()
        ):
            del plain[f"{module}.bias"]
    for stack in [name for name in plain if f"{name}_weight_scale" in plain]:
        experts, inputs, outputs = plain[stack].shape
        plain[stack] = replace(
            plain[stack], dtype=dtype, shape=(experts, inputs * (1 + (plain[stack].dtype == "uint8")), outputs)
        )
        for kind in STACKED_SCALES:
            plain.pop(f"{stack}_{kind}", None)
    architecture = describe(config, plain)
    split = as_linears(plain, architecture, splits=True)
    return Source(folder, None, config, architecture, split, dtype, None, trusts_code=trusts_code)


def _weight_of(module: str, tensors: Tensors, is_conv1d: bool) -> StoredTensor | None:
    """Return a quantized linear's codes with the shape of its unquantized weight, or None if they are missing."""
    parts = ("weight_packed", "qweight", "_weight_qdata", "weight")
    part = next((part for part in parts if f"{module}.{part}" in tensors.stored), None)
    if part is None or len((codes := tensors.stored[f"{module}.{part}"]).shape) != 2:
        return None
    (rows, columns), scale = codes.shape, tensors.stored.get(f"{module}.weight_scale")
    if part == "qweight":
        order = tensors.stored.get(f"{module}.g_idx")
        shape = columns, order.shape[0] if order else 8 * rows
    elif codes.dtype == "int32":
        has_shape = f"{module}.weight_shape" in tensors.stored
        shape = rows, int(tensors.get(f"{module}.weight_shape").flatten()[-1]) if has_shape else 8 * columns
    elif part == "weight_packed" and scale and scale.dtype == "uint8":
        # The MX formats, of 4 or 6 bits, have a scale for 32 codes.
        shape = rows, columns * 4 // 3 if scale.shape[-1:] == (columns / 24,) else 2 * columns
    elif codes.dtype == "uint8":
        # FP4 codes are packed along a row, and modelopt's INT4 ones from two rows.
        is_fp4 = part == "weight_packed" or (scale is not None and scale.dtype == "float8_e4m3fn")
        is_turned = is_conv1d and part == "weight"
        shape = (rows, 2 * columns) if is_fp4 != is_turned else (2 * rows, columns)
    else:
        shape = rows, columns
    # Conv1D's `weight` is [inputs, outputs], and its packed forms are not.
    return replace(codes, shape=shape[::-1] if is_conv1d and part != "weight" else shape)


def unexpected_tensors(model: Source) -> set[str]:
    """Return the tensors for which transformers' model has no place. Refuses a model that lacks any of its own."""
    from quantrun.models.binding import Binding
    from quantrun.models.build import empty_model

    binding = Binding(model, empty_model(model, torch.float32))
    binding.check()
    return set(binding.surplus())


def transformers_has(model_type: str) -> bool:
    import transformers

    return model_type in transformers.CONFIG_MAPPING
