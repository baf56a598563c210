"""Reading parts of a source's tensors, so that no caller has to hold a whole one."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from quantrun.errors import RunFailure
from quantrun.models.aliases import AliasedTensor, BlockScaledTensor
from quantrun.models.headers import ScatteredTensor, StoredTensor
from quantrun.models.on_disk import OnDisk, RowReader, locate
from quantrun.models.source import Source, files_of
from quantrun.quant.tensors import Rounding

HOST = torch.device("cpu")

_CHUNK_ELEMENTS = 2**22


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype


def all_finite(tensor: torch.Tensor) -> torch.Tensor:
    """Return whether all values are finite, as a boolean on the tensor's device.

    It takes one pass and no copy, since a NaN or infinity shows in the extremes.
    """
    low, high = torch.aminmax(tensor)
    return low.isfinite() & high.isfinite()


def on_disk(name: str, tensor: StoredTensor) -> OnDisk:
    """Locate the tensor of this name in a Hugging Face style folder, whatever its file calls it."""
    if not isinstance(tensor, AliasedTensor):
        return locate(tensor.file, tensor.name if isinstance(tensor, BlockScaledTensor) else name)
    stored = locate(tensor.file, tensor.stored_name)[tensor.index]
    return stored.transposed if tensor.is_transposed else stored


class WeightReader:
    """Reads a source's tensors. `read` gives floats in the model's dtype, and fails on NaN and infinity."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._dtype = torch_dtype(source.dtype)
        self._rows = RowReader()

    def read(self, name: str, part: tuple[slice, ...] = (), device: torch.device = HOST) -> torch.Tensor:
        """Read a tensor, or a `part` of it, into a contiguous one on `device`.

        It is copied to the device as it is stored, and is transposed, expanded and checked there.
        """
        with self._checking_unchanged(name):
            stored = self._stored(name, part, device)
        if not stored.is_floating_point():
            return stored.contiguous()
        tensor = stored.to(self._dtype).contiguous()
        if tensor.numel() and not all_finite(tensor):
            if all_finite(stored):
                raise RunFailure(f"{name} holds values too large for {self.source.dtype}. Try --dtype bfloat16.")
            raise RunFailure(f"{name} in {self.source.tensors[name].file} holds NaN or infinite values.")
        return tensor

    def input_rounding(self, linear: str) -> Rounding | None:
        """Return how the input of the linear with this module name is rounded. Only quantized models round it."""
        return None

    def cache_roundings(self, layer: int) -> list[Rounding]:
        """Return how the layer's K and V are rounded in the KV cache, or nothing if they are not."""
        return []

    def pick_rows(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """Read these rows in float32, without rounding them to the model's dtype or checking that they are finite."""
        with self._checking_unchanged(name):
            if isinstance(tensor := self.source.tensors[name], ScatteredTensor):
                return tensor.read_rows(rows).float()
            stored = self._rows.read(on_disk(name, tensor), rows)
            if isinstance(tensor, BlockScaledTensor):
                return _expanded(tensor, stored, rows, slice(None))
            return stored.float()

    def row_chunks(self, name: str, wanted: range | None = None) -> Iterator[torch.Tensor]:
        """Yield a tensor, or its `wanted` rows, a few million elements at a time. A vector comes whole."""
        shape = self.source.tensors[name].shape
        if len(shape) < 2:
            yield self.read(name)
            return
        rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))
        wanted = range(shape[0]) if wanted is None else wanted
        if wanted and isinstance(tensor := self.source.tensors[name], AliasedTensor) and tensor.is_transposed:
            # Each chunk would take a pass over the whole matrix.
            yield from self.read(name, (slice(wanted.start, wanted.stop),)).split(rows)
            return
        for start in wanted[::rows]:
            yield self.read(name, (slice(start, min(start + rows, wanted.stop)),))

    def head_chunks(self) -> Iterator[torch.Tensor]:
        return self.row_chunks(self.source.head_tensor)

    @contextmanager
    def _checking_unchanged(self, name: str) -> Iterator[None]:
        """Fail after a read if the tensor's files have changed, which covers a change during the read.

        If the read itself failed, such a change is the cause, and is reported instead.
        """
        try:
            yield
        finally:
            self.source.check_unchanged(files_of(self.source.tensors[name]))

    def _stored(self, name: str, part: tuple[slice, ...], device: torch.device) -> torch.Tensor:
        if isinstance(tensor := self.source.tensors[name], ScatteredTensor):
            return tensor.read_rows(torch.arange(tensor.shape[0])[part[:1]], *part[1:]).to(device)
        stored = on_disk(name, tensor)[part].read().to(device)
        if not isinstance(tensor, BlockScaledTensor):
            return stored
        rows, columns = (*part, slice(None), slice(None))[:2]
        return _expanded(tensor, stored, torch.arange(tensor.shape[0], device=device)[rows], columns)


def _expanded(tensor: BlockScaledTensor, codes: torch.Tensor, rows: torch.Tensor, columns: slice) -> torch.Tensor:
    """Dequantize the FP8 `codes` of these rows and columns to float32."""
    scale = locate(tensor.scale.file, tensor.scale_name).read().to(codes.device).float()
    column_blocks = torch.arange(tensor.shape[1], device=codes.device)[columns] // tensor.block[1]
    return scale[rows // tensor.block[0]][:, column_blocks].mul_(codes.float())
