"""What every checkpoint takes over from the source: tensors that stay as they are, and side files."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from quantrun.exporters.shards import Bundle
from quantrun.sources.headers import TensorSpec
from quantrun.sources.side_files import side_files
from quantrun.sources.weights import WeightReader


@dataclass(frozen=True)
class Accounting:
    """What became of each of the source's tensors."""

    quantized: list[str]
    # Norms and biases that took smoothing's scales.
    smoothed: list[str]
    copied: list[str]
    # Stored copies of a tied matrix, which the checkpoint holds once.
    tied: list[str]


def account_for_tensors(reader: WeightReader, quantized: list[str], smoothed: list[str]) -> Accounting:
    source = reader.source
    head = f"{source.architecture.family.head}.weight"
    tied = []
    if source.architecture.tied and head in source.tensors and head != source.embedding_tensor:
        # transformers keeps a head that differs, whatever the config says.
        pairs = zip(reader.row_chunks(head), reader.row_chunks(source.embedding_tensor), strict=False)
        tied = [head] if all(torch.equal(*pair) for pair in pairs) else []
    taken = {*quantized, *smoothed, *tied}
    return Accounting(quantized, smoothed, sorted(name for name in source.tensors if name not in taken), tied)


def copy_of(reader: WeightReader, name: str) -> Bundle:
    source = reader.source
    stored = source.tensors[name]
    spec = TensorSpec(source.dtype if "float" in stored.dtype else stored.dtype, stored.shape)
    # Servers look for a tied matrix under the embedding's name.
    target = f"{source.architecture.family.embedding}.weight" if name == source.embedding_tensor else name
    return Bundle({target: spec}, lambda: ((target, chunk) for chunk in reader.row_chunks(name)))


def copy_side_files(source_folder: Path, folder: Path) -> None:
    for name in side_files(source_folder):
        (folder / name).parent.mkdir(exist_ok=True)
        with (source_folder / name).open("rb") as original, (folder / name).open("wb") as copy:
            shutil.copyfileobj(original, copy)
            copy.flush()
            os.fsync(copy.fileno())
