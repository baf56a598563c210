"""Checks of the tensors that a checkpoint must hold exactly as the source does, such as a vision tower."""

import torch

from quantrun.formats.verify.encoding import CAST_ERROR, FLOATS, Declared
from quantrun.formats.verify.files import Findings, Tensors
from quantrun.models.families import Family
from quantrun.models.source import Source
from quantrun.models.weights import WeightReader

# The config keys in which a checkpoint may differ from its source.
MAY_DIFFER = {"quantization_config", "dtype", "torch_dtype", "transformers_version", "_name_or_path"}


def check_copy(name: str, tensors: Tensors, reader: WeightReader, findings: Findings) -> None:
    """Check that a tensor equals the source's, up to a cast to 16 bits."""
    if name not in tensors.stored:
        findings.fault(name, "is missing")
    elif tensors.stored[name].shape != reader.source.tensors[name].shape or not _has_same_values(name, tensors, reader):
        findings.fault(name, "is not the source's")


def check_copies(stored: set[str], tensors: Tensors, source: Source, findings: Findings) -> set[str]:
    """Compare all the source's tensors but the linears' weights. Returns the `stored` names that the source lacks."""
    architecture, reader = source.architecture, WeightReader(source)
    linears = {
        f"{name}.weight" for group in architecture.group_ids() for name in architecture.family.linear_names(group)
    }
    for name in sorted(source.tensors.keys() - linears):
        check_copy(name, tensors, reader, findings)
    return stored - source.tensors.keys()


def check_tower(
    stored: set[str], tensors: Tensors, declared: Declared, family: Family, source: Source | None, findings: Findings
) -> None:
    """Check that the vision tower is there, that the config leaves it unquantized, and that it equals the source's.

    If another tool has quantized it, there is only a warning, and its values are not compared.
    """
    if any(tensors.stored[name].dtype not in FLOATS for name in stored):
        findings.warnings.append("the vision tower is quantized, and only its scales were checked.")
        return
    for module in family.vision:
        if not any(name.startswith(f"{module}.") for name in stored):
            findings.fault(module, "is missing")
    for name in sorted(stored):
        module = name.removesuffix(".weight")
        is_linear = module != name and len(tensors.stored[name].shape) == 2 and "embed" not in name
        if is_linear and all(declared.encoding(alias).weights for alias in (module, family.in_model(module))):
            findings.fault(module, "is stored unquantized, but the config's ignore list does not name it")
    for name in filter(family.is_of_vision, source.tensors) if source else ():
        assert source
        check_copy(name, tensors, WeightReader(source), findings)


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
