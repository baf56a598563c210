"""What each format's config declares: how every linear is stored, and whether there are KV scales."""

import fnmatch
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal
from quantrun.schemes import KV_CACHE_FORMATS, SCHEMES, NumberFormat
from quantrun.sources.headers import read_metadata
from quantrun.verification.encodings import AutoGptq, CompressedTensors, Encoding, Nvidia, TorchaoInt8
from quantrun.verification.files import read_document
from quantrun.verification.findings import Findings

_STORAGES = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")
_FP4_SCALES = {"nvfp4-pack-quantized": "e4m3", "mxfp4-pack-quantized": "e8m0"}
_NVIDIA_SCHEMES = {
    "FP8": "fp8",
    "FP8_PER_CHANNEL_PER_TOKEN": "fp8_dynamic",
    "FP8_PB_WO": "block_fp8",
    "W8A8_SQ_PER_CHANNEL": "int8",
    "W8A16": "int8_weight",
    "W4A16_AWQ": "int4",
    "W4A8_AWQ": "w4a8",
    "NVFP4": "nvfp4",
    "NVFP4_AWQ": "nvfp4",
    "W4A16_NVFP4": "nvfp4_weight",
}
_KV_SCALES = (("k_scale", "k_proj.k_scale"), ("v_scale", "v_proj.v_scale"))


@dataclass(frozen=True)
class Declared:
    # Of a linear, by its module's name.
    encoding: Callable[[str], Encoding] = lambda module: Encoding()
    # For each scale that a layer's KV cache needs, the paths within its attention under which servers find it.
    cache_scales: tuple[tuple[str, ...], ...] = ()
    cache_format: NumberFormat | None = None


def detect_format(folder: Path, config: dict[str, Any]) -> str:
    quantization = config.get("quantization_config")
    method = str(quantization.get("quant_method")).lower() if isinstance(quantization, dict) else None
    if "model_type" not in config and "architecture" in config:
        return "trtllm"
    if (folder / "hf_quant_config.json").exists() or (method or "").startswith("modelopt"):
        return "modelopt"
    if method == "gptq" or (method is None and (folder / "quantize_config.json").exists()):
        return "gptq"
    if method == "torchao":
        return method
    if method not in (None, "compressed-tensors"):
        raise Refusal(
            f"{folder} is quantized by the method {method!r:.40}, which is none of hf, modelopt, gptq and torchao."
        )
    return "hf"


def declared_by_hf(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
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

    def names(patterns: Iterable[str], module: str) -> bool:
        return any(re.match(p.removeprefix("re:"), module) if p.startswith("re:") else p == module for p in patterns)

    def encoding(module: str) -> Encoding:
        # A name or pattern goes before the class.
        found = [encoding for targets, encoding in groups if names(targets, module)]
        found += [encoding for targets, encoding in groups if "Linear" in targets]
        return found[0] if found and not names(ignored, module) else Encoding()

    cache = quantization.get("kv_cache_scheme")
    return Declared(encoding, _KV_SCALES, _number_format(cache, "model")) if cache else Declared(encoding)


def _number_format(arguments: dict[str, Any], scale_format: Any) -> NumberFormat:
    granularity: Any = {"tensor_group": "group"}.get(
        arguments.get("strategy") or "", arguments.get("strategy") or "tensor"
    )
    side = (arguments.get("block_structure") or [arguments.get("group_size")])[0]
    size = int(side) if granularity in ("group", "block") else None
    kind, bits = arguments["type"], int(arguments["num_bits"])
    return NumberFormat(kind, bits, granularity, size, arguments.get("symmetric", True), scale_format)


def _compressed_tensors(group: dict[str, Any], storage: str) -> Encoding:
    weights, activations = group.get("weights"), group.get("input_activations")
    if not weights:
        return Encoding()
    block = weights.get("block_structure") or [weights.get("group_size")] * 2
    if storage not in (*_STORAGES, *_FP4_SCALES) or block[0] != block[1]:
        raise Refusal(f"compressed-tensors' format {storage!r:.40} with these blocks cannot be verified.")
    scale_format = _FP4_SCALES.get(storage, "model")
    static = None
    if activations and activations.get("dynamic") in (False, None, "local"):
        static = NumberFormat(
            activations["type"], activations["num_bits"], "tensor", symmetric=activations["symmetric"]
        )
    inputs = (
        _number_format(activations, scale_format if activations["num_bits"] == 4 else "model") if activations else None
    )
    reads_order = weights.get("actorder") in ("group", True)
    return CompressedTensors(_number_format(weights, scale_format), static, reads_order, storage, inputs=inputs)


def declared_by_modelopt(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
    inline = config.get("quantization_config") or {}
    inline = inline.get("quantization") or {
        **inline,
        "exclude_modules": inline.get("ignore") or inline.get("exclude_modules"),
        "kv_cache_quant_algo": inline.get("kv_cache_scheme") or inline.get("kv_cache_quant_algo"),
    }
    quantization = inline
    if (folder / "hf_quant_config.json").exists():
        quantization = read_document(folder / "hf_quant_config.json")["quantization"]
        # TensorRT-LLM believes the separate file, and vLLM config.json.
        meanings: dict[str, Callable[[Any], Any]] = {
            "quant_algo": str,
            "exclude_modules": lambda names: set(names or ()),
            "kv_cache_quant_algo": _is_set,
        }
        for key, meaning in meanings.items():
            if config.get("quantization_config") and meaning(quantization.get(key)) != meaning(inline.get(key)):
                findings.fault("hf_quant_config.json", f"and config.json disagree on {key}")
    cache = nvidia_cache_format(quantization)
    return Declared(nvidia_encodings(quantization, for_engine=False), _KV_SCALES if cache else (), cache)


def nvidia_cache_format(quantization: dict[str, Any]) -> NumberFormat | None:
    algorithm = quantization.get("kv_cache_quant_algo")
    return KV_CACHE_FORMATS.get(str(algorithm).lower(), KV_CACHE_FORMATS["fp8"]) if _is_set(algorithm) else None


def _is_set(algorithm: Any) -> bool:
    return bool(algorithm) and str(algorithm).lower() != "none"


def nvidia_encodings(quantization: dict[str, Any], for_engine: bool) -> Callable[[str], Encoding]:
    excluded = [str(pattern) for pattern in quantization.get("exclude_modules") or ["lm_head"] * for_engine]
    if quantization.get("quant_algo") == "MIXED_PRECISION":
        if for_engine:
            raise Refusal("a trtllm checkpoint of mixed precision cannot be verified.")
        layers = {name: _nvidia(settings, for_engine) for name, settings in quantization["quantized_layers"].items()}
        return lambda module: layers.get(module, Encoding())
    uniform = _nvidia(quantization, for_engine)
    return lambda module: Encoding() if any(fnmatch.fnmatchcase(module, glob) for glob in excluded) else uniform


def _nvidia(settings: dict[str, Any], for_engine: bool) -> Encoding:
    if not _is_set(algorithm := settings.get("quant_algo")):
        return Encoding()
    if str(algorithm).upper() not in _NVIDIA_SCHEMES:
        raise Refusal(f"the quant_algo {algorithm!r:.40} cannot be verified. Known: {', '.join(_NVIDIA_SCHEMES)}.")
    name = _NVIDIA_SCHEMES[str(algorithm).upper()]
    scheme = SCHEMES[name]
    assert scheme
    weights = scheme.weights
    if weights.granularity in ("group", "block"):
        weights = replace(weights, group_size=int(settings.get("group_size") or weights.group_size or 128))
    needs_vector = for_engine and (name in ("int8", "w4a8") or bool(settings.get("pre_quant_scale")))
    static, is_fused = scheme.activations if scheme.has_input_scale else None, not for_engine or weights.kind == "float"
    return Nvidia(weights, static, is_fused=is_fused, needs_pre_quant_scale=needs_vector, inputs=scheme.activations)


def declared_by_gptq(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
    inline = config.get("quantization_config") or {}
    separate = read_document(folder / "quantize_config.json") if (folder / "quantize_config.json").exists() else {}
    for key in ("bits", "group_size", "sym", "desc_act", "checkpoint_format", "dynamic"):
        if inline and separate and (inline.get(key) or None) != (separate.get(key) or None) and key in inline:
            findings.fault("quantize_config.json", f"and config.json disagree on {key}")
    settings = {**separate, **inline}
    layout = settings.get("checkpoint_format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise Refusal(f"GPTQ's checkpoint_format {layout!r:.40} cannot be verified.")
    listed = [path for paths in settings.get("modules_in_block_to_quantize") or () for path in paths]

    def encoding(module: str) -> Encoding:
        if not settings.get("lm_head") if module == "lm_head" else listed and not module.endswith(tuple(listed)):
            return Encoding()
        own = settings
        for pattern, changes in (settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
                if pattern.startswith("-:"):
                    return Encoding()
                own = {**settings, **changes}
                break
        size = int(own["group_size"]) if own["group_size"] > 0 else None
        weights = NumberFormat("int", int(own["bits"]), "group" if size else "channel", size, own.get("sym", True))
        return AutoGptq(weights, zero_offset=int(layout == "gptq"), reads_order=bool(own.get("desc_act")))

    return Declared(encoding)


def declared_by_torchao(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
    metadata = read_metadata(sorted(folder.glob("*.safetensors")))
    listed = set(json.loads(metadata["tensor_names"]))

    def encoding(module: str) -> Encoding:
        name = f"{module}.weight"
        described: Any = json.loads(metadata[name]) if name in listed else {"_type": "Tensor"}
        if described["_type"] == "Tensor":
            return Encoding()
        inputs = (described["_data"].get("act_quant_kwargs") or {}).get("_data")
        is_static = "act_quant_scale" in described["_tensor_data_names"]
        is_usual = not inputs or (
            (inputs["granularity"]["_type"], inputs["mapping_type"]["_data"], bool(inputs.get("reduce_range")))
            == ("PerTensor" if is_static else "PerRow", "SYMMETRIC", False)
        )
        if described["_type"] != "Int8Tensor" or not is_usual:
            raise Refusal(f"of torchao's tensors only the usual symmetric int8 can be verified, and {name} is another.")
        scheme = SCHEMES["int8" if is_static else "int8_dynamic" if inputs else "int8_weight"]
        assert scheme
        static, has_multiplier = (
            scheme.activations if is_static else None,
            "act_pre_scale" in described["_tensor_data_names"],
        )
        return TorchaoInt8(scheme.weights, static, has_multiplier=has_multiplier, inputs=scheme.activations)

    return Declared(encoding)


DECLARED_BY = {
    "hf": declared_by_hf,
    "torchao": declared_by_torchao,
    "modelopt": declared_by_modelopt,
    "gptq": declared_by_gptq,
}
