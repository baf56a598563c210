"""Reading the `hf` format as a server does: what its config declares, and how a linear is decoded."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.mxfp6.helpers import unpack_fp6_from_uint8
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from quantrun.errors import Refusal
from quantrun.formats.hf.spec import BLOCK_FLOATS
from quantrun.formats.verify.encoding import (
    FLOATS,
    KV_SCALES,
    ONE_VALUE,
    Declared,
    Encoding,
    Get,
    TensorRule,
    required,
    scale_blocks,
    select_rows,
    spread_scales,
)
from quantrun.formats.verify.files import Findings
from quantrun.quant.schemes import KV_CACHE_FORMATS, NumberFormat

_STORAGES = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_SCALE_FORMATS = {storage: scale_format for (_, scale_format), storage in BLOCK_FLOATS.items()}


def declared_by_hf(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
    """Read how an `hf` checkpoint's config says that its linears and KV scales are stored."""
    quantization = config.get("quantization_config")
    if not quantization:
        is_legacy = config.get("kv_cache_dtype") == "float8_e4m3fn"
        return (
            Declared(cache_scales=(("kv_scale",),), cache_format=KV_CACHE_FORMATS["fp8"]) if is_legacy else Declared()
        )
    if (
        quantization.get("transform_config")
        or (quantization.get("sparsity_config") or {}).get("format", "dense") != "dense"
    ):
        raise Refusal(f"{folder} holds rotated or sparse weights, which cannot be verified.")
    groups = [
        (list(group["targets"]), _compressed_tensors(group, group.get("format") or quantization["format"]))
        for group in (quantization.get("config_groups") or {}).values()
    ]
    ignored = list(quantization.get("ignore") or ())

    def matches(patterns: Iterable[str], module: str) -> bool:
        return any(re.match(p.removeprefix("re:"), module) if p.startswith("re:") else p == module for p in patterns)

    def encoding(module: str) -> Encoding:
        # A group that targets the module by name or pattern takes precedence over one that targets `Linear`.
        found = [encoding for targets, encoding in groups if matches(targets, module)]
        found += [encoding for targets, encoding in groups if "Linear" in targets]
        return found[0] if found and not matches(ignored, module) else Encoding()

    cache = quantization.get("kv_cache_scheme")
    return Declared(encoding, KV_SCALES, _number_format(cache, "model")) if cache else Declared(encoding)


def _number_format(arguments: dict[str, Any], scale_format: Any) -> NumberFormat:
    granularity: Any = {"tensor_group": "group"}.get(
        arguments.get("strategy") or "", arguments.get("strategy") or "tensor"
    )
    side = (arguments.get("block_structure") or [arguments.get("group_size")])[0]
    size = int(side) if granularity in ("group", "block") else None
    kind, bits = arguments["type"], int(arguments["num_bits"])
    return NumberFormat(kind, bits, granularity, size, arguments.get("symmetric", True), scale_format)


def _compressed_tensors(group: dict[str, Any], storage: str) -> Encoding:
    """Return the encoding that one of the config's `config_groups` describes."""
    weights, activations = group.get("weights"), group.get("input_activations")
    if not weights:
        return Encoding()
    block = weights.get("block_structure") or [weights.get("group_size")] * 2
    if storage not in (*_STORAGES, *_SCALE_FORMATS) or block[0] != block[1]:
        raise Refusal(f"compressed-tensors' format {storage!r:.40} with these blocks cannot be verified.")
    scale_format = _SCALE_FORMATS.get(storage, "model")
    static = None
    if activations and activations.get("dynamic") in (False, None, "local"):
        static = NumberFormat(
            activations["type"], activations["num_bits"], "tensor", symmetric=activations["symmetric"]
        )
    inputs = None
    if activations:
        has_weights_groups = activations.get("group_size") == weights.get("group_size")
        inputs = _number_format(activations, scale_format if has_weights_groups else "model")
    reads_order = weights.get("actorder") in ("group", True)
    return CompressedTensors(_number_format(weights, scale_format), static, reads_order, storage, inputs=inputs)


@dataclass(frozen=True)
class CompressedTensors(Encoding):
    """A linear as compressed-tensors stores it."""

    # The config's `format`.
    storage: str = ""

    def parts(self, outputs: int, inputs: int) -> dict[str, TensorRule]:
        assert self.weights
        weights, blocks = self.weights, scale_blocks(self.weights, outputs, inputs)
        scale_dtypes = {"e4m3": ("float8_e4m3fn",), "e8m0": ("uint8",)}.get(weights.scale_format, FLOATS)
        scale_shapes = ONE_VALUE if weights.granularity == "tensor" else (blocks,)
        parts = {
            "weight_scale": TensorRule(scale_dtypes, scale_shapes),
            "weight_g_idx": TensorRule(("int32",), ((inputs,),), True),
        }
        zero_point = TensorRule(("int8", "float8_e4m3fn"), scale_shapes, optional=weights.symmetric)
        if self.storage == "pack-quantized":
            parts["weight_packed"] = TensorRule(("int32",), ((outputs, math.ceil(inputs * weights.bits / 32)),))
            parts["weight_shape"] = TensorRule(("int64", "int32"), ((2,),))
            if not weights.symmetric and weights.granularity != "tensor":
                zero_point = TensorRule(("int32",), ((math.ceil(outputs * weights.bits / 32), blocks[1]),))
        elif weights.kind == "float" and weights.bits < 8:
            parts["weight_packed"] = TensorRule(("uint8",), ((outputs, inputs * weights.bits // 8),))
        else:
            parts["weight"] = TensorRule(("int8" if weights.kind == "int" else "float8_e4m3fn",), ((outputs, inputs),))
        parts["weight_zero_point"] = zero_point
        if weights.scale_format == "e4m3":
            parts["weight_global_scale"] = TensorRule(("float32",), ONE_VALUE)
        if self.activations:
            parts[self._input_scale] = TensorRule(FLOATS, ONE_VALUE)
            parts["input_zero_point"] = TensorRule(("int8", "float8_e4m3fn"), ONE_VALUE, self.activations.symmetric)
        return parts

    @property
    def _input_scale(self) -> str:
        return "input_global_scale" if self.activations and self.activations.bits == 4 else "input_scale"

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        assert self.weights
        weights = self.weights
        if (packed := get("weight_packed", rows)) is None:
            codes = required(get, "weight", rows).float()
        elif weights.kind == "float":
            unpack = unpack_fp4_from_uint8 if weights.bits == 4 else unpack_fp6_from_uint8
            codes = unpack(packed, len(rows), inputs, torch.float32)
        else:
            codes = unpack_from_int32(packed, weights.bits, (len(rows), inputs)).float()
        order = get("weight_g_idx")

        def spread(per_block: torch.Tensor) -> torch.Tensor:
            if order is None or not self.reads_order:
                return spread_scales(per_block, weights, rows, inputs)
            return select_rows(per_block, rows).float()[:, order.long()]

        scale = required(get, "weight_scale")
        if not weights.symmetric:
            zeros = required(get, "weight_zero_point")
            is_packed = zeros.dtype == torch.int32
            codes -= spread(unpack_from_int32(zeros, weights.bits, scale.shape, packed_dim=0) if is_packed else zeros)
        steps = (spread(scale) - 127).exp2() if weights.scale_format == "e8m0" else spread(scale)
        decoded: torch.Tensor = codes * (
            steps / required(get, "weight_global_scale") if weights.scale_format == "e4m3" else steps
        )
        return decoded

    def shared_parts(self) -> dict[str, bool]:
        assert self.weights
        per_tensor = {"weight_scale": False} if self.weights.granularity == "tensor" else {}
        return {"weight_global_scale": True, "input_global_scale": False, "input_scale": False, **per_tensor}

    def input_range(self, get: Get) -> tuple[str, float] | None:
        if not self.activations:
            return None
        scale = float(required(get, self._input_scale))
        return self._input_scale, self._covered(1 / scale if self.activations.bits == 4 else scale)
