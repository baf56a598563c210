"""A source's tensors under the names of its family's hub release, with a matrix of its own for each expert."""

import re
from dataclasses import dataclass

from quantrun.errors import Refusal
from quantrun.sources.architecture import Architecture
from quantrun.sources.block_fp8 import BlockScaledTensor
from quantrun.sources.headers import StoredTensor

_STACKED = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)")


@dataclass(frozen=True)
class AliasedTensor(StoredTensor):
    stored_name: str
    # Its place in a tensor that stacks all experts. With `is_transposed`, its rows are columns there.
    index: tuple[int | slice, ...] = ()
    is_transposed: bool = False


def under_hub_names(stored: dict[str, StoredTensor], architecture: Architecture) -> dict[str, StoredTensor]:
    family, tensors = architecture.family, dict[str, StoredTensor]()
    for own, tensor in stored.items():
        name = family.on_disk(own)
        if family.experts and (stacked := _STACKED.fullmatch(name)):
            tensors |= _unstacked(stacked[1], stacked[2] == "down_proj", own, tensor, architecture)
        elif name != own and name in stored:
            raise Refusal(f"{name} is stored twice: also as {own}.")
        else:
            knows_its_name = name == own or isinstance(tensor, BlockScaledTensor)
            tensors[name] = tensor if knows_its_name else AliasedTensor(tensor.dtype, tensor.shape, tensor.file, own)
    return tensors


def _unstacked(
    prefix: str, is_down: bool, own: str, tensor: StoredTensor, architecture: Architecture
) -> dict[str, StoredTensor]:
    kind, hidden, width = architecture.family.experts, architecture.hidden, architecture.expert_width
    assert kind
    linears, (outputs, inputs) = (kind.linears[2:], (hidden, width)) if is_down else (kind.linears[:2], (width, hidden))
    order = -1 if kind.is_transposed else 1
    expected = (architecture.experts, *(len(linears) * outputs, inputs)[::order])
    if tensor.shape != expected:
        raise Refusal(
            f"{own} in {tensor.file} has the shape {list(tensor.shape)}, but the config calls for {list(expected)}."
        )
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
