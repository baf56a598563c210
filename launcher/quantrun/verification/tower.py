"""The vision tower and its projector, which must arrive as they were."""

import torch

from quantrun.families import Family
from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader
from quantrun.verification.declared import Declared
from quantrun.verification.encodings import FLOATS
from quantrun.verification.files import Tensors
from quantrun.verification.findings import Findings

# Room for a cast to 16 bits.
_CAST_ERROR = 0.01


def check_tower(
    stored: set[str], tensors: Tensors, declared: Declared, family: Family, source: Source | None, findings: Findings
) -> None:
    """Another tool may have quantized it, and its values are then not compared."""
    if any(tensors.stored[name].dtype not in FLOATS for name in stored):
        findings.warnings.append("the vision tower is quantized, and only its scales were checked.")
        return
    for module in family.vision:
        if not any(name.startswith(f"{module}.") for name in stored):
            findings.fault(module, "is missing")
    for name in sorted(stored):
        module = name.removesuffix(".weight")
        is_linear = module != name and len(tensors.stored[name].shape) == 2 and "embed" not in name
        if is_linear and all(declared.encoding(own).weights for own in (module, family.in_model(module))):
            findings.fault(module, "is stored unquantized, but the config's ignore list does not name it")
    for name in filter(family.is_of_vision, source.tensors) if source else ():
        assert source
        check_copy(name, tensors, WeightReader(source), findings)


def check_copy(name: str, tensors: Tensors, reader: WeightReader, findings: Findings) -> None:
    if name not in tensors.stored:
        findings.fault(name, "is missing")
    elif tensors.stored[name].shape != reader.source.tensors[name].shape or not _has_same_values(name, tensors, reader):
        findings.fault(name, "is not the source's")


def _has_same_values(name: str, tensors: Tensors, reader: WeightReader) -> bool:
    start = 0
    for original in map(torch.atleast_1d, reader.row_chunks(name)):
        got, start = torch.atleast_1d(tensors.get(name))[start : start + len(original)], start + len(original)
        if not torch.allclose(got.float(), original.float(), rtol=_CAST_ERROR, atol=1e-7):
            return False
    return True
