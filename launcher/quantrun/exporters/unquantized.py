"""What every checkpoint takes over from the source: tensors that stay as they are, and side files."""

import shutil
from pathlib import Path

import torch

from quantrun.atomic import whole_file
from quantrun.exporters.contents import Accounting, Export
from quantrun.sources.side_files import side_files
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


def copy_side_files(source_folder: Path, folder: Path) -> str | None:
    """Returns the name that the source's model card has in `folder`, where it makes way for the checkpoint's own."""
    names, card = side_files(source_folder), None
    for name in names:
        target = name
        if str(name).lower() == "readme.md":
            while target in names:
                target = Path(f"SOURCE_{target}")
            card = str(target)
        (folder / target).parent.mkdir(exist_ok=True)
        with (source_folder / name).open("rb") as original, whole_file(folder / target) as copy:
            shutil.copyfileobj(original, copy)
    return card
