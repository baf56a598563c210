"""Reading part of a tensor from the chunks of a distributed checkpoint. Only the rows that hold it are read."""

import io
import zipfile
from functools import lru_cache
from operator import sub
from typing import BinaryIO

import torch

from quantrun.errors import RunFailure, first_line
from quantrun.formats.nemo.index import Chunk, Span
from quantrun.formats.nemo.tensors import ChunkedTensor
from quantrun.models.headers import read_pickled_table
from quantrun.models.on_disk import OnDisk, in_archive
from quantrun.store.tensor_files import DTYPES


class DamagedChunk(RunFailure):
    """A chunk cannot be read, or is not the tensor that the index says it is."""


class _SpanFile(io.RawIOBase):
    """Presents a span as a whole file, since a zip archive is read from its end."""

    def __init__(self, file: BinaryIO, span: Span) -> None:
        self._file, self._span = file, span
        file.seek(span.offset)

    def seekable(self) -> bool:
        return True

    def seek(self, position: int, whence: int = io.SEEK_SET) -> int:
        origin = (0, self.tell(), self._span.length)[whence]
        return self._file.seek(self._span.offset + max(0, origin + position)) - self._span.offset

    def tell(self) -> int:
        return self._file.tell() - self._span.offset

    def read(self, size: int = -1) -> bytes:
        left = max(0, self._span.length - self.tell())
        return self._file.read(left if size < 0 else min(size, left))


@lru_cache(maxsize=1024)
def _contents(span: Span, changed_at: int) -> OnDisk:
    """Return where the tensor that is saved in the span lies on disk. `changed_at` only keys the cache."""
    with span.file.open("rb") as file, zipfile.ZipFile(_SpanFile(file, span)) as archive:
        tensor = in_archive(read_pickled_table(archive), archive, span.file, span.offset)
    if tensor.offset + tensor.span > span.offset + span.length:
        raise ValueError("its data is cut short")
    return tensor


def _locate(chunk: Chunk, dtype: str) -> OnDisk:
    span = chunk.span
    try:
        tensor = _contents(span, span.file.stat().st_mtime_ns)
        if (tensor.dtype, tensor.shape) != (dtype, chunk.shape):
            raise ValueError(f"it is {tensor.dtype} {list(tensor.shape)}, which the index does not say")
        return tensor
    except Exception as error:  # A malformed archive or pickle can raise nearly anything.
        raise DamagedChunk(f"the chunk at byte {span.offset} of {span.file} is damaged: {first_line(error)}.") from None


def read_rows(tensor: ChunkedTensor, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
    """Read these rows and columns of the tensor, in its stored dtype. A vector's rows are its elements."""
    wanted = range(tensor.shape[1])[columns] if len(tensor.shape) > 1 else range(1)
    # The values are gathered as integers of the same size, since FP8 cannot be indexed.
    result = torch.empty(len(rows), len(wanted), dtype=getattr(torch, f"int{8 * DTYPES[tensor.dtype].bytes}"))
    stored_rows, lead = tensor.rows.of(rows), len(tensor.places)
    for chunk in tensor.chunks:
        (top, left), (height, width) = ((*chunk.origin[lead:], 0)[:2], (*chunk.shape[lead:], 1)[:2])
        start, stop = max(wanted.start, left), min(wanted.stop, left + width)
        inside = ((stored_rows >= top) & (stored_rows < top + height)).nonzero()[:, 0]
        if start >= stop or not len(inside):
            continue
        part = *map(sub, tensor.places, chunk.origin), slice(None), slice(start - left, stop - left)
        held = _locate(chunk, tensor.dtype)[part].read_rows(stored_rows[inside] - top)
        target = result[:, start - wanted.start : stop - wanted.start]
        target[slice(None) if len(inside) == len(rows) else inside] = held.view(result.dtype).view(len(inside), -1)
    values = result.view(getattr(torch, tensor.dtype))
    return values if len(tensor.shape) > 1 else values[:, 0]


def read_part(tensor: ChunkedTensor, part: tuple[slice, ...] = ()) -> torch.Tensor:
    """Read the slices `part` of the tensor, or all of it."""
    return read_rows(tensor, torch.arange(tensor.shape[0])[part[:1]], *part[1:])


def read_object(span: Span) -> bytes:
    with span.file.open("rb") as file:
        return _SpanFile(file, span).read()
