"""A source's tensors under the names of its family's hub release, with a matrix of its own for each linear."""

import re
from dataclasses import dataclass

from quantrun.errors import Refusal
from quantrun.families import LinearGroup
from quantrun.sources.architecture import Architecture
from quantrun.sources.block_fp8 import BlockScaledTensor
from quantrun.sources.headers import StoredTensor

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class AliasedTensor(StoredTensor):
    stored_name: str
    # Its place in a tensor that stacks all experts or joins a group. With `is_transposed`, its rows are columns there.
    index: tuple[int | slice, ...] = ()
    is_transposed: bool = False


def under_hub_names(stored: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    family, tensors = architecture.family, dict[str, StoredTensor]()
    joined = [group for group in family.groups if group.joined_as]
    for own, tensor in with_experts_apart(stored, architecture).items():
        name = family.on_disk(own)
        if group := next((group for group in joined if name.endswith(f".{group.joined_as}.weight")), None):
            tensors |= _parted(group, own, tensor, architecture)
        elif name != own and name in stored:
            raise Refusal(f"{name} is stored twice: also as {own}.")
        else:
            knows_its_name = name == own or isinstance(tensor, BlockScaledTensor)
            tensors[name] = tensor if knows_its_name else AliasedTensor(tensor.dtype, tensor.shape, tensor.file, own)
    return tensors


def with_experts_apart(stored: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    tensors = dict(stored)
    for name in stored if architecture.family.experts else ():
        if stacked := _STACKED.fullmatch(architecture.family.on_disk(name)):
            tensors |= _unstacked(stacked[1], stacked[2] == "down_proj", name, tensors.pop(name), architecture)
    return tensors


def _check_divisible(own: str, tensor: StoredTensor, expected: tuple[int, ...]) -> None:
    if isinstance(tensor, BlockScaledTensor):
        raise Refusal(f"{own} holds several linears in block FP8, which is not expanded. Give the original model.")
    if tensor.shape != expected:
        raise Refusal(
            f"{own} in {tensor.file} has the shape {list(tensor.shape)}, but the config calls for {list(expected)}."
        )


def _parted(group: LinearGroup, own: str, tensor: StoredTensor, architecture: Architecture) -> dict[str, StoredTensor]:
    _check_divisible(own, tensor, architecture.stored_shape(group.joined_as))
    return {
        own.replace(group.joined_as, path): AliasedTensor(
            tensor.dtype, (len(rows), tensor.shape[1]), tensor.file, own, (slice(rows.start, rows.stop),)
        )
        for path, rows in architecture.joined_rows(group).items()
    }


def _unstacked(
    prefix: str, is_down: bool, own: str, tensor: StoredTensor, architecture: Architecture
) -> dict[str, StoredTensor]:
    kind, hidden, width = architecture.family.experts, architecture.hidden, architecture.expert_width
    assert kind
    linears, (outputs, inputs) = (kind.linears[2:], (hidden, width)) if is_down else (kind.linears[:2], (width, hidden))
    order = -1 if kind.is_transposed else 1
    expected = (architecture.experts, *(len(linears) * outputs, inputs)[::order])
    _check_divisible(own, tensor, expected)
    return {
        f"{prefix}.{expert}.{linear}.weight": AliasedTensor(
            tensor.dtype,
            (outputs, inputs),
            tensor.file,
            own,
            (expert, *(slice(place * outputs, (place + 1) * outputs), slice(None))[::order]),
            kind.is_transposed,
        )
        for expert in range(architecture.experts)
        for place, linear in enumerate(linears)
    }
