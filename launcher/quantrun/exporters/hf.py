"""The `hf` format: a Hugging Face checkpoint in compressed-tensors' layout, for transformers and vLLM."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from quantrun.algorithms import Candidate
from quantrun.atomic import write_json
from quantrun.exporters.hf_layout import linear_specs, linear_tensors, quantization_config
from quantrun.exporters.shards import Bundle, write_checkpoint
from quantrun.exporters.unquantized import Accounting, account_for_tensors, copy_of, copy_side_files
from quantrun.families import KV_CACHE, GroupId
from quantrun.journal import Journal
from quantrun.schemes import Scheme
from quantrun.sources.headers import TensorSpec
from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader


def export_hf(
    folder: Path,
    source: Source,
    journal: Journal,
    candidate: Candidate,
    shard_bytes: int,
    on_progress: Callable[[float], None],
) -> Accounting:
    family = source.architecture.family
    entries = candidate.entries(source.architecture.layers)
    bundles = [_entry_bundle(source, journal, candidate, entry) for entry in entries]
    linears: dict[Scheme, list[str]] = {}
    for group, recipe in candidate.recipes.items():
        linears.setdefault(recipe.scheme, []).extend(family.linear_names(group))
    quantized = {f"{name}.weight" for names in linears.values() for name in names}
    smoothed = {name for bundle in bundles for name in bundle.specs if name in source.tensors} - quantized

    reader = WeightReader(source)
    accounting = account_for_tensors(reader, sorted(quantized), sorted(smoothed))
    write_checkpoint(
        folder, [*(copy_of(reader, name) for name in accounting.copied), *bundles], shard_bytes, on_progress
    )
    copy_side_files(source.folder, folder)
    write_json(folder / "config.json", _config(source, candidate, linears, accounting))
    return accounting


def _entry_bundle(source: Source, journal: Journal, candidate: Candidate, entry: GroupId) -> Bundle:
    family, shapes = source.architecture.family, source.architecture.linear_shapes()
    specs = {
        path: TensorSpec(source.dtype, shape) for path, shape in journal.tensor_shapes(candidate.name, entry).items()
    }
    if entry.group != KV_CACHE:
        for path in family.group(entry.group).linears:
            parts = linear_specs(shapes[path], candidate.recipes[entry].scheme, source.dtype)
            specs |= {f"{path}.{part}": spec for part, spec in parts.items()}

    def produce() -> Iterator[tuple[str, torch.Tensor]]:
        solved = journal.read(candidate.name, entry)
        for path, tensor in solved.tensors.items():
            yield family.module_name(entry.layer, path), tensor
        for path, linear in solved.linears.items():
            for part, tensor in linear_tensors(linear, candidate.recipes[entry].scheme).items():
                yield family.module_name(entry.layer, f"{path}.{part}"), tensor

    return Bundle({family.module_name(entry.layer, path): spec for path, spec in specs.items()}, produce)


def _config(
    source: Source, candidate: Candidate, linears: dict[Scheme, list[str]], accounting: Accounting
) -> dict[str, Any]:
    architecture, family = source.architecture, source.architecture.family
    config = {**source.config, "architectures": [family.architecture], "dtype": source.dtype}
    if "torch_dtype" in config:
        config["torch_dtype"] = source.dtype
    head = f"{family.head}.weight"
    if architecture.tied and head in accounting.copied and head != source.embedding_tensor:
        # vLLM would go by the flag and drop the head that transformers uses.
        config["tie_word_embeddings"] = False
    if linears or candidate.kv_cache:
        left = [group for group in architecture.group_ids() if group not in candidate.recipes]
        unquantized = [*(name for group in left for name in family.linear_names(group)), family.head]
        config["quantization_config"] = quantization_config(linears, unquantized, candidate.kv_cache)
    return config
