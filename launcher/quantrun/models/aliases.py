"""Tensors that a source stores otherwise than the code reads them: renamed, joined, stacked, or in block FP8.

The functions here rewrite a table of tensor descriptions, and read no weight. `weights.py` does the reading.
"""

import math
import re
from dataclasses import dataclass, replace
from typing import Any

from quantrun.errors import Refusal
from quantrun.models.architecture import Architecture
from quantrun.models.families import LinearGroup
from quantrun.models.headers import StoredTensor

_SCALE_SUFFIX = "_scale_inv"
_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class AliasedTensor(StoredTensor):
    """A tensor that its file holds under another name, transposed, or as part of a larger one."""

    stored_name: str
    # Its place in a stored tensor that stacks all experts or joins a group's linears. With `is_transposed`, its rows
    # are columns there.
    index: tuple[int | slice, ...] = ()
    is_transposed: bool = False


@dataclass(frozen=True)
class BlockScaledTensor(StoredTensor):
    """An FP8 weight with a scale for each block. Its `dtype` is the one that it expands to."""

    name: str
    scale_name: str
    scale: StoredTensor
    block: tuple[int, int]


def under_hub_names(stored: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    """Return the tensors of `as_matrices` under the family record's names, with joined linears split apart."""
    family, tensors = architecture.family, dict[str, StoredTensor]()
    joined = [group for group in family.groups if group.joined_as]
    for stored_name, tensor in as_matrices(stored, architecture).items():
        name = family.on_disk(stored_name)
        if group := next((group for group in joined if name.rpartition(".")[0].endswith(f".{group.joined_as}")), None):
            tensors |= _split_joined(group, stored_name, tensor, architecture)
        elif name != stored_name and name in stored:
            raise Refusal(f"{name} is stored twice: also as {stored_name}.")
        else:
            tensors[name] = tensor if name == stored_name else _aliased(stored_name, tensor)
    return tensors


def as_matrices(stored: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    """Return the tensors with every linear's weight as [outputs, inputs], and with stacked experts split apart.

    The names of a bare decoder get the root as a prefix, and the family's `stale` tensors are left out.
    """
    family, tensors = architecture.family, dict[str, StoredTensor]()
    for stored_name, tensor in stored.items():
        is_bare = family.may_lack_root and stored_name.partition(".")[0] in family.parts
        name = f"{family.root}.{stored_name}" if is_bare else stored_name
        if name != stored_name and name in stored:
            raise Refusal(f"{name} is stored twice: also as {stored_name}.")
        if family.experts and (stacked := _STACKED.fullmatch(family.on_disk(name))):
            tensors |= _unstacked(stacked[1], stacked[2] == "down_proj", stored_name, tensor, architecture)
        elif family.is_stored_transposed(name):
            _check_plain_shape(stored_name, tensor, tensor.shape)
            tensors[name] = AliasedTensor(
                tensor.dtype, tensor.shape[::-1], tensor.file, stored_name, is_transposed=True
            )
        elif not name.endswith(family.stale):
            tensors[name] = tensor if name == stored_name else _aliased(stored_name, tensor)
    return tensors


def fp8_blocks(config: dict[str, Any]) -> tuple[int, int] | None:
    """Return the rows and columns that share a scale, if the config is that of a release in block FP8."""
    settings = config.get("quantization_config")
    size = (
        settings.get("weight_block_size")
        if isinstance(settings, dict) and settings.get("quant_method") == "fp8"
        else None
    )
    is_valid = isinstance(size, list) and len(size) == 2 and all(type(side) is int and side > 0 for side in size)
    return (size[0], size[1]) if size and is_valid else None


def expanded(stored: dict[str, StoredTensor], block: tuple[int, int]) -> dict[str, StoredTensor]:
    """Return the tensors with each FP8 weight and its scales replaced by one `BlockScaledTensor`."""
    tensors = {name: tensor for name, tensor in stored.items() if not name.endswith(_SCALE_SUFFIX)}
    for name, tensor in tensors.items():
        if tensor.dtype == "float8_e4m3fn":
            scale = stored.get(name + _SCALE_SUFFIX)
            blocks = tuple(math.ceil(length / side) for length, side in zip(tensor.shape, block, strict=False))
            if scale is None or len(tensor.shape) != 2 or scale.shape != blocks or "float" not in scale.dtype:
                raise Refusal(
                    f"{name} in {tensor.file} is FP8, and lacks a {name}{_SCALE_SUFFIX} of {list(blocks)} floats."
                )
            tensors[name] = BlockScaledTensor(
                "bfloat16", tensor.shape, tensor.file, name, name + _SCALE_SUFFIX, scale, block
            )
    return tensors


def _aliased(stored_name: str, tensor: StoredTensor) -> StoredTensor:
    """Return the tensor in a form that records its name in the file, so that it can be listed under another."""
    if isinstance(tensor, AliasedTensor | BlockScaledTensor):
        return tensor
    return AliasedTensor(tensor.dtype, tensor.shape, tensor.file, stored_name)


def _check_plain_shape(name: str, tensor: StoredTensor, expected: tuple[int, ...]) -> None:
    if isinstance(tensor, BlockScaledTensor):
        raise Refusal(f"{name} is in block FP8, which is expanded only for plain linears. Give the original model.")
    if tensor.shape != expected:
        raise Refusal(
            f"{name} in {tensor.file} has the shape {list(tensor.shape)}, but the config calls for {list(expected)}."
        )


def _split_joined(
    group: LinearGroup, stored_name: str, tensor: StoredTensor, architecture: Architecture
) -> dict[str, StoredTensor]:
    """Split the weight or bias of a joined linear into one tensor for each of the group's linears."""
    shape = architecture.stored_shape(group.joined_as)
    _check_plain_shape(stored_name, tensor, shape[:1] if stored_name.endswith(".bias") else shape)
    whole = _aliased(stored_name, tensor)
    assert isinstance(whole, AliasedTensor)
    before = (slice(None),) * whole.is_transposed
    return {
        stored_name.replace(group.joined_as, path): replace(
            whole, shape=(len(rows), *tensor.shape[1:]), index=(*before, slice(rows.start, rows.stop))
        )
        for path, rows in architecture.joined_rows(group).items()
    }


def _unstacked(
    prefix: str, is_down: bool, stored_name: str, tensor: StoredTensor, architecture: Architecture
) -> dict[str, StoredTensor]:
    """Split a tensor that stacks all experts into a weight for each expert's down, or gate and up, projection."""
    kind, hidden, width = architecture.family.experts, architecture.hidden, architecture.expert_width
    assert kind
    linears, (outputs, inputs) = (kind.linears[2:], (hidden, width)) if is_down else (kind.linears[:2], (width, hidden))
    order = -1 if kind.is_transposed else 1
    expected = (architecture.experts, *(len(linears) * outputs, inputs)[::order])
    _check_plain_shape(stored_name, tensor, expected)
    return {
        f"{prefix}.{expert}.{linear}.weight": AliasedTensor(
            tensor.dtype,
            (outputs, inputs),
            tensor.file,
            stored_name,
            (expert, *(slice(place * outputs, (place + 1) * outputs), slice(None))[::order]),
            kind.is_transposed,
        )
        for expert in range(architecture.experts)
        for place, linear in enumerate(linears)
    }
