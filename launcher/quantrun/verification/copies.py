"""Tensors that a checkpoint must hold as the source does."""

import torch

from quantrun.sources.weights import WeightReader
from quantrun.verification.encodings import CAST_ERROR
from quantrun.verification.files import Tensors
from quantrun.verification.findings import Findings


def check_copy(name: str, tensors: Tensors, reader: WeightReader, findings: Findings) -> None:
    if name not in tensors.stored:
        findings.fault(name, "is missing")
    elif tensors.stored[name].shape != reader.source.tensors[name].shape or not _has_same_values(name, tensors, reader):
        findings.fault(name, "is not the source's")


def _has_same_values(name: str, tensors: Tensors, reader: WeightReader) -> bool:
    start = 0
    for original in reader.row_chunks(name):
        if original.dim() < 2:
            got = tensors.get(name)
        else:
            got, start = tensors.get(name, torch.arange(start, start + len(original))), start + len(original)
        if not torch.allclose(got.float(), original.float(), rtol=CAST_ERROR, atol=1e-7):
            return False
    return True
