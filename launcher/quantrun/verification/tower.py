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
        if name not in stored:
            findings.fault(name, "is missing")
            continue
        got, original = tensors.get(name).float(), WeightReader(source).read(name).float()
        if got.shape != original.shape or not torch.allclose(got, original, rtol=_CAST_ERROR, atol=1e-7):
            findings.fault(name, "is not the source's")
