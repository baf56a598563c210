"""Checks of the tensors that a checkpoint must hold exactly as the source does, such as a vision tower."""

import torch

from quantrun.formats.verify.encoding import CAST_ERROR, FLOATS, Declared
from quantrun.formats.verify.files import Findings, Tensors
from quantrun.formats.verify.views import View
from quantrun.models.architecture import Architecture, is_within
from quantrun.models.source import Source
from quantrun.models.weights import WeightReader

# Without `every_row`, so many elements of a larger tensor are compared, in whole rows.
_SAMPLED_ELEMENTS = 2**22


_SCALES = (".weight_scale", ".scales")


def check_copies(view: View, source: Source, findings: Findings, every_row: bool) -> None:
    """Compare the source's tensors that the view does not describe with the checkpoint's, up to a cast to 16 bits."""
    architecture, reader, stored = source.architecture, WeightReader(source), view.tensors.stored
    described = {f"{name}.weight" for name in (*view.matrices, *view.norms)} | view.norm_biases.keys()
    described |= {f"{name}.bias" for name, held in view.matrices.items() if held.module.has_bias}
    names = sorted(source.tensors.keys() - described)
    if _has_quantized_tower(view.tensors, architecture):
        names = [name for name in names if not architecture.is_of_tower(name)]
    for name in (name for name in names if name in stored):
        if stored[name].shape != source.tensors[name].shape or not _is_same(name, view.tensors, reader, every_row):
            findings.fault(name, "is not the source's")
    # A tied matrix is stored once, under either name.
    tied = {f"{name}.weight" for name in (architecture.embedding, architecture.head) if architecture.tied}
    excused = {*architecture.traits.surplus, *(tied if tied & stored.keys() else ())}
    if missing := [name for name in names if name not in stored and name not in excused]:
        unused = _unused_tensors(source)
        for name in missing:
            if name not in unused:
                findings.fault(name, "is missing")
        for module in (module for module in architecture.mtp if any(is_within(name, module) for name in missing)):
            findings.warnings.append(f"the source's {module} is missing, which servers use for speculative decoding.")


def _unused_tensors(source: Source) -> set[str]:
    """Return the source's tensors for which transformers' model has no place. Few checks need that slow import."""
    from quantrun.models.binding import Binding
    from quantrun.models.build import empty_model

    return set(Binding(source, empty_model(source, torch.float32)).unused)


def _has_quantized_tower(tensors: Tensors, architecture: Architecture) -> bool:
    return any(name.endswith(_SCALES) and architecture.is_of_tower(name) for name in tensors.stored)


def check_towers(tensors: Tensors, declared: Declared, architecture: Architecture, findings: Findings) -> None:
    """Check that the config leaves the towers and the MTP layers unquantized, as they are stored.

    If another tool has quantized a tower, there is only a warning, and its values are not compared.
    """
    if _has_quantized_tower(tensors, architecture):
        findings.warnings.append("the vision tower is quantized, and only its scales were checked.")
        return
    modules = (*architecture.towers, *architecture.mtp)
    for name, tensor in sorted(tensors.stored.items()) if modules else ():
        module = name.removesuffix(".weight")
        is_linear = module != name and len(tensor.shape) == 2 and "emb" not in name and tensor.dtype in FLOATS
        is_linear = is_linear and any(is_within(name, whole) for whole in modules) and not module.endswith(".gate")
        if is_linear and all(declared.encoding(alias).weights for alias in (module, *architecture.aliases(module))):
            findings.fault(module, "is stored unquantized, but the config's ignore list does not name it")


def _is_same(name: str, tensors: Tensors, reader: WeightReader, every_row: bool) -> bool:
    shape, start = tensors.stored[name].shape, 0
    is_sampled = not every_row and len(shape) > 1 and tensors.stored[name].bytes > 4 * _SAMPLED_ELEMENTS
    rows = range(max(1, _SAMPLED_ELEMENTS * shape[0] // torch.Size(shape).numel())) if is_sampled else None
    for original in reader.row_chunks(name, rows):
        if original.dim() < 2:
            got = tensors.get(name)
        else:
            got, start = tensors.get(name, torch.arange(start, start + len(original))), start + len(original)
        if not torch.allclose(got.float(), original.float(), rtol=CAST_ERROR, atol=1e-7):
            return False
    return True
