"""The `hf` format: a Hugging Face checkpoint in compressed-tensors' layout, for transformers and vLLM."""

import math
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

from quantrun.atomic import write_json
from quantrun.exporters.shards import Bundle, write_checkpoint
from quantrun.exporters.unquantized import Accounting, account_for_tensors, copy_of, copy_side_files
from quantrun.families import LinearGroup
from quantrun.journal import GroupId, Journal
from quantrun.quantized import QuantizedLinear
from quantrun.schemes import NumberFormat, Scheme
from quantrun.sources.headers import TensorSpec
from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader


def export_hf(
    folder: Path,
    source: Source,
    journal: Journal,
    candidate: str,
    scheme: Scheme,
    shard_bytes: int,
    on_progress: Callable[[float], None],
) -> Accounting:
    architecture = source.architecture
    family = architecture.family
    groups = [(layer, group) for layer in range(architecture.layers) for group in family.groups]
    reader = WeightReader(source)
    accounting = account_for_tensors(
        reader,
        [family.module_name(layer, f"{path}.weight") for layer, group in groups for path in group.linears],
    )
    bundles = [
        *(copy_of(reader, name) for name in accounting.copied),
        *(_group_bundle(source, journal, candidate, scheme, layer, group) for layer, group in groups),
    ]
    write_checkpoint(folder, bundles, shard_bytes, on_progress)
    copy_side_files(source.folder, folder)
    write_json(folder / "config.json", _config(source, scheme, accounting))
    return accounting


def _group_bundle(
    source: Source, journal: Journal, candidate: str, scheme: Scheme, layer: int, group: LinearGroup
) -> Bundle:
    family, shapes = source.architecture.family, source.architecture.linear_shapes()

    def produce() -> Iterator[tuple[str, torch.Tensor]]:
        for path, linear in journal.read(candidate, GroupId(layer, group.name)).linears.items():
            for part, tensor in _tensors(linear, scheme).items():
                yield family.module_name(layer, f"{path}.{part}"), tensor

    specs = {
        family.module_name(layer, f"{path}.{part}"): spec
        for path in group.linears
        for part, spec in _specs(shapes[path], scheme, source.dtype).items()
    }
    return Bundle(specs, produce)


def _storage(scheme: Scheme) -> str:
    return "pack-quantized" if scheme.weights.kind == "int" else "float-quantized"


def _specs(shape: tuple[int, int], scheme: Scheme, dtype: str) -> dict[str, TensorSpec]:
    outputs, inputs = shape
    rows, columns = scheme.weights.block_shape(outputs, inputs)
    scale_shape = (1,) if scheme.weights.granularity == "tensor" else (outputs // rows, inputs // columns)
    specs = {"weight_scale": TensorSpec(dtype, scale_shape)}
    if _storage(scheme) == "pack-quantized":
        specs["weight_packed"] = TensorSpec("int32", (outputs, math.ceil(inputs * scheme.weights.bits / 32)))
        specs["weight_shape"] = TensorSpec("int64", (2,))
    else:
        specs["weight"] = TensorSpec("float8_e4m3fn", shape)
    if scheme.activations:
        specs["input_scale"] = TensorSpec(dtype, (1,))
    return specs


def _tensors(linear: QuantizedLinear, scheme: Scheme) -> dict[str, torch.Tensor]:
    tensors = {"weight_scale": linear.scale.view(1) if scheme.weights.granularity == "tensor" else linear.scale}
    if _storage(scheme) == "pack-quantized":
        tensors["weight_packed"] = pack_to_int32(linear.codes, scheme.weights.bits)
        tensors["weight_shape"] = torch.tensor(linear.codes.shape)
    else:
        tensors["weight"] = linear.codes
    if linear.input_scale is not None:
        tensors["input_scale"] = linear.input_scale
    return tensors


def _config(source: Source, scheme: Scheme, accounting: Accounting) -> dict[str, Any]:
    family = source.architecture.family
    config = {**source.config, "architectures": [family.architecture], "dtype": source.dtype}
    if "torch_dtype" in config:
        config["torch_dtype"] = source.dtype
    head = f"{family.head}.weight"
    if source.architecture.tied and head in accounting.copied and head != source.embedding_tensor:
        # vLLM would go by the flag and drop the head that transformers uses.
        config["tie_word_embeddings"] = False
    config["quantization_config"] = {
        "quant_method": "compressed-tensors",
        "version": version("compressed-tensors"),
        "format": _storage(scheme),
        "quantization_status": "compressed",
        "ignore": [family.head],
        "kv_cache_scheme": None,
        "config_groups": {
            "group_0": {
                "targets": ["Linear"],
                "format": _storage(scheme),
                "weights": _arguments(scheme.weights),
                "input_activations": _arguments(scheme.activations) if scheme.activations else None,
                "output_activations": None,
            }
        },
    }
    return config


def _arguments(number_format: NumberFormat) -> dict[str, Any]:
    return {
        "num_bits": number_format.bits,
        "type": number_format.kind,
        "strategy": number_format.granularity,
        "group_size": number_format.group_size,
        "symmetric": True,
        "dynamic": False,
    }
