"""Reading parts of a source's tensors, so that no caller has to hold a whole one."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from quantrun.errors import RunFailure
from quantrun.quantized import Rounding
from quantrun.sources.aliases import AliasedTensor
from quantrun.sources.block_fp8 import BlockScaledTensor
from quantrun.sources.nemo.chunks import read_part, read_rows
from quantrun.sources.nemo.tensors import ChunkedTensor
from quantrun.sources.source import Source

_CHUNK_ELEMENTS = 2**22


def torch_dtype(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    assert isinstance(dtype, torch.dtype)
    return dtype


def all_finite(tensor: torch.Tensor) -> torch.Tensor:
    """A boolean on the tensor's device. One pass and no copy: a NaN or infinity shows in the extremes."""
    low, high = torch.aminmax(tensor)
    return low.isfinite() & high.isfinite()


class WeightReader:
    """Returns floating-point tensors in the model's dtype, and refuses NaN and infinity.

    Files are mapped for one read at a time: pages of a mapping left open count as the rank's memory.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self._dtype = torch_dtype(source.dtype)
        self._pickle: tuple[Path, dict[str, torch.Tensor]] | None = None
        self._pickle_bytes_read = 0

    def read(self, name: str, part: tuple[slice, ...] = ()) -> torch.Tensor:
        stored = self._mapped(name, part)
        if not stored.is_floating_point():
            return stored.clone(memory_format=torch.contiguous_format)
        tensor = stored.to(self._dtype, copy=True, memory_format=torch.contiguous_format)
        if tensor.numel() and not all_finite(tensor):
            if all_finite(stored):
                raise RunFailure(f"{name} holds values too large for {self.source.dtype}. Try --dtype bfloat16.")
            raise RunFailure(f"{name} in {self.source.tensors[name].file} holds NaN or infinite values.")
        return tensor

    def input_rounding(self, linear: str) -> Rounding | None:
        """By its module's name. A source has none; the readers of quantized models do."""
        return None

    def cache_roundings(self, layer: int) -> list[Rounding]:
        """Of K and V, or empty."""
        return []

    def pick_rows(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        """In float32, as stored and unchecked."""
        stored = self.source.tensors[name]
        return (read_rows(stored, rows) if isinstance(stored, ChunkedTensor) else self._mapped(name, ())[rows]).float()

    def row_chunks(self, name: str, wanted: range | None = None) -> Iterator[torch.Tensor]:
        shape = self.source.tensors[name].shape
        if len(shape) < 2:
            yield self.read(name)
            return
        rows = max(1, _CHUNK_ELEMENTS // max(1, math.prod(shape[1:])))
        wanted = range(shape[0]) if wanted is None else wanted
        for start in wanted[::rows]:
            yield self.read(name, (slice(start, min(start + rows, wanted.stop)),))

    def head_chunks(self) -> Iterator[torch.Tensor]:
        return self.row_chunks(self.source.head_tensor)

    def _mapped(self, name: str, part: tuple[slice, ...]) -> torch.Tensor:
        if isinstance(tensor := self.source.tensors[name], ChunkedTensor):
            return read_part(tensor, part)
        if isinstance(tensor, BlockScaledTensor):
            return self._expanded(tensor, part)
        if not isinstance(tensor, AliasedTensor):
            return self._of_file(tensor.file, name, part)
        stored = self._of_file(tensor.file, tensor.stored_name, tensor.index)
        return (stored.T if tensor.is_transposed else stored)[part]

    def _expanded(self, tensor: BlockScaledTensor, part: tuple[slice, ...]) -> torch.Tensor:
        spans = zip(tensor.shape, (*part, slice(None), slice(None)), tensor.block, strict=False)
        rows, columns = (torch.arange(length)[own] // side for length, own, side in spans)
        scale = self._of_file(tensor.scale.file, tensor.scale_name, ()).float()[rows][:, columns]
        return scale.mul_(self._of_file(tensor.file, tensor.name, part).float())

    def _of_file(self, file: Path, name: str, part: tuple[int | slice, ...]) -> torch.Tensor:
        if file.suffix == ".safetensors":
            with safe_open(file, "pt") as opened:
                stored: torch.Tensor = opened.get_slice(name)[part] if part else opened.get_tensor(name)
            return stored
        # Opening a pickle is slow, so its mapping is renewed only once it has grown.
        if self._pickle is None or self._pickle[0] != file or self._pickle_bytes_read > 4 * _CHUNK_ELEMENTS:
            self._pickle = file, torch.load(file, map_location="cpu", mmap=True, weights_only=True)
            self._pickle_bytes_read = 0
        stored = self._pickle[1][name].detach()[part]
        self._pickle_bytes_read += stored.nbytes
        return stored
