"""Any nest of tensors as one tensor, which Megatron's schedule can send and the boundary store can keep."""

import json
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from quantrun.forward.transfers import to_device
from quantrun.models.weights import torch_dtype

# Each tensor starts at a multiple of this many bytes, so that it can be used where it lies.
_ALIGNMENT = 16


class Packed(NamedTuple):
    """A tensor with three axes, and what it holds."""

    tensor: torch.Tensor
    # The nest's structure as JSON. The tensor begins with a copy, which is read where this is None.
    header: str | None = None


def pack(value: Any, dtype: torch.dtype, device: torch.device) -> Packed:
    """Join the bytes of a nest of tuples, lists, dicts and namespaces into a tensor [1, 1, n] of `dtype`."""
    tensors: list[torch.Tensor] = []
    header = json.dumps(_structure(value, tensors))
    text = bytearray(len(header).to_bytes(_ALIGNMENT, "little") + header.encode())
    parts = [to_device(torch.frombuffer(text, dtype=torch.uint8), device)]
    parts += [tensor.detach().contiguous().flatten().view(torch.uint8) for tensor in tensors if tensor.numel()]
    joined = torch.cat([torch.nn.functional.pad(part, (0, -len(part) % _ALIGNMENT)) for part in parts])
    return Packed(joined.view(dtype).view(1, 1, -1), header)


def header_of(tensor: torch.Tensor) -> str:
    """Read the header that a packed tensor begins with. On a GPU, the host waits for it."""
    data = tensor.detach().flatten().view(torch.uint8)
    length = int.from_bytes(bytes(data[:_ALIGNMENT].tolist()), "little")
    return bytes(data[_ALIGNMENT : _ALIGNMENT + length].tolist()).decode()


def unpack(packed: Packed) -> Any:
    """Return the nest that `pack` was given. Its tensors are copies, which a model may change in place."""
    header, data = packed.header or header_of(packed.tensor), packed.tensor.detach().flatten().view(torch.uint8)
    position = _ALIGNMENT + len(header)

    def built(node: Any) -> Any:
        nonlocal position
        if not isinstance(node, list):
            return node
        kind, *content = node
        if kind == "tensor":
            dtype, shape = torch_dtype(content[0]), content[1]
            start = position + -position % _ALIGNMENT
            position = start + math.prod(shape) * dtype.itemsize
            return data[start:position].clone().view(dtype).view(shape)
        items = [built(item) for item in content]
        if kind in ("dict", "namespace"):
            return dict(items) if kind == "dict" else SimpleNamespace(**dict(items))
        return tuple(items) if kind == "tuple" else items

    return built(json.loads(header))


def _structure(value: Any, tensors: list[torch.Tensor]) -> Any:
    """Describe a nest for JSON, and append its tensors to `tensors`."""
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return ["tensor", str(value.dtype).removeprefix("torch."), value.shape]
    if isinstance(value, Mapping | SimpleNamespace):
        kind, items = ("dict", value.items()) if isinstance(value, Mapping) else ("namespace", vars(value).items())
        return [kind, *(_structure(item, tensors) for item in items)]
    if isinstance(value, tuple | list):
        return ["tuple" if isinstance(value, tuple) else "list", *(_structure(item, tensors) for item in value)]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"a {type(value).__name__} cannot be sent between ranks")
