"""What every checkpoint takes over from the source: tensors that stay as they are, and side files."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch

from quantrun.atomic import whole_file
from quantrun.exporters.contents import Accounting, Contents, Export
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
    return Accounting(
        sorted(quantized), sorted(smoothed), sorted(source.tensors.keys() - quantized - smoothed - {*tied}), tied
    )


def without_unused(accounting: Accounting, used: set[str]) -> Accounting:
    """For a format that has a place only for the model's parameters."""
    copied = accounting.copied
    return replace(accounting, copied=[n for n in copied if n in used], dropped=[n for n in copied if n not in used])


def copy_side_files(source: Source, contents: Contents, folder: Path) -> str | None:
    """Returns the name that the source's model card has in `folder`, where it makes way for the checkpoint's own."""
    files, card = {contents.place_side_file(name): file for name, file in source.side_files().items()}, None
    for name, file in (files | contents.copies).items():
        target = name
        if str(name).lower() == "readme.md":
            while target in files:
                target = Path(f"SOURCE_{target}")
            card = str(target)
        (folder / target).parent.mkdir(parents=True, exist_ok=True)
        with file.open("rb") as original, whole_file(folder / target) as copy:
            shutil.copyfileobj(original, copy)
    return card
