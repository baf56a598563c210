"""What becomes of each of the source's tensors."""

from dataclasses import replace

import torch

from quantrun.exporters.contents import Accounting, Export
from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader


def account_for_tensors(export: Export, reader: WeightReader) -> Accounting:
    source, family = export.source, export.source.architecture.family
    quantized = {f"{name}.weight" for name in export.quantized_linears()}
    smoothed = {
        family.module_name(group.layer, path)
        for group in export.candidate.recipes
        for path in export.journal.tensor_shapes(export.candidate.name, group)
    }
    head = f"{family.head}.weight"
    tied = []
    if source.architecture.tied and head in source.tensors and head != source.embedding_tensor:
        # transformers keeps a head that differs, whatever the config says.
        pairs = zip(reader.row_chunks(head), reader.row_chunks(source.embedding_tensor), strict=False)
        tied = [head] if all(torch.equal(*pair) for pair in pairs) else []
    copied = source.tensors.keys() - quantized - smoothed - {*tied} - source.surplus
    return Accounting(sorted(quantized), sorted(smoothed), sorted(copied), tied, sorted(source.surplus))


def has_own_head(source: Source, accounting: Accounting) -> bool:
    return source.head_tensor in accounting.copied and source.head_tensor != source.embedding_tensor


def without_unused(accounting: Accounting, used: set[str]) -> Accounting:
    """For a format that has a place only for the model's parameters."""
    copied = set(accounting.copied)
    return replace(accounting, copied=sorted(copied & used), dropped=sorted({*accounting.dropped, *(copied - used)}))
