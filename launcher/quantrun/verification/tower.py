"""The vision tower and its projector, which must arrive as they were."""

from quantrun.families import Family
from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader
from quantrun.verification.copies import check_copy
from quantrun.verification.declared import Declared
from quantrun.verification.encodings import FLOATS
from quantrun.verification.files import Tensors
from quantrun.verification.findings import Findings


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
