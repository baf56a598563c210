"""A checkpoint of a model without a family record, held against its source's own tensors and config."""

from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader
from quantrun.verification.copies import check_copy
from quantrun.verification.files import Tensors
from quantrun.verification.findings import Findings

MAY_DIFFER = {"quantization_config", "dtype", "torch_dtype", "transformers_version", "_name_or_path"}


def check_copies(stored: set[str], tensors: Tensors, source: Source, findings: Findings) -> set[str]:
    """Of all but the linears' weights. Returns those of the `stored` names that the source lacks."""
    architecture, reader = source.architecture, WeightReader(source)
    linears = {
        f"{name}.weight" for group in architecture.group_ids() for name in architecture.family.linear_names(group)
    }
    for name in sorted(source.tensors.keys() - linears):
        check_copy(name, tensors, reader, findings)
    return stored - source.tensors.keys()
