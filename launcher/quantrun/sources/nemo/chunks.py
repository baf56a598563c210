"""Reading part of a tensor from the chunks of a distributed checkpoint. Only the pages that hold it are touched."""

import io
import mmap
import struct
import zipfile
from functools import lru_cache
from operator import sub
from typing import BinaryIO

import torch

from quantrun.errors import RunFailure, first_line
from quantrun.sources.headers import DTYPES, PickledTensor, read_pickled_table
from quantrun.sources.nemo.index import Chunk, Span
from quantrun.sources.nemo.tensors import ChunkedTensor

_LOCAL_HEADER = struct.Struct("<26xHH")


class DamagedChunk(RunFailure):
    pass


class _Window(io.RawIOBase):
    """A span as a file of its own, since a zip archive is read from its end."""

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
def _locate(span: Span, changed_at: int) -> tuple[PickledTensor, int, int]:
    """With the offset and size of its storage in the file. `changed_at` only keys the cache."""
    with span.file.open("rb") as file, zipfile.ZipFile(_Window(file, span)) as archive:
        tensor: PickledTensor = read_pickled_table(archive)
        entry = next(entry for entry in archive.infolist() if entry.filename.endswith(f"/data/{tensor.storage}"))
        header = file.seek(span.offset + entry.header_offset)
        start = header + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size)))
    if entry.compress_type != zipfile.ZIP_STORED or start + entry.file_size > span.offset + span.length:
        raise ValueError("its data is compressed or cut short")
    return tensor, start, entry.file_size


def _mapped(chunk: Chunk, dtype: str) -> torch.Tensor:
    span = chunk.span
    try:
        tensor, start, size = _locate(span, span.file.stat().st_mtime_ns)
        if (tensor.dtype, tensor.shape) != (dtype, chunk.shape):
            raise ValueError(f"it is {tensor.dtype} {list(tensor.shape)}, which the index does not say")
        lead = start % mmap.ALLOCATIONGRANULARITY
        with span.file.open("rb") as file:
            pages = mmap.mmap(file.fileno(), lead + size, access=mmap.ACCESS_COPY, offset=start - lead)
        # Chunks follow each other without padding, so their elements may lie at any address: they stay bytes here.
        width = DTYPES[dtype].bytes
        strides = [stride * width for stride in tensor.strides]
        raw = torch.frombuffer(pages, dtype=torch.uint8)
        return raw.as_strided((*tensor.shape, width), (*strides, 1), lead + tensor.offset * width)
    except Exception as error:  # A malformed archive or pickle can raise nearly anything.
        raise DamagedChunk(f"the chunk at byte {span.offset} of {span.file} is damaged: {first_line(error)}.") from None


def read_rows(tensor: ChunkedTensor, rows: torch.Tensor, columns: slice = slice(None)) -> torch.Tensor:
    """As stored. A vector's rows are its elements."""
    wanted = range(tensor.shape[1])[columns] if len(tensor.shape) > 1 else range(1)
    result = torch.empty(len(rows), len(wanted), DTYPES[tensor.dtype].bytes, dtype=torch.uint8)
    stored_rows, lead = tensor.rows.of(rows), len(tensor.places)
    for chunk in tensor.chunks:
        (top, left), (height, width) = ((*chunk.origin[lead:], 0)[:2], (*chunk.shape[lead:], 1)[:2])
        start, stop = max(wanted.start, left), min(wanted.stop, left + width)
        inside = ((stored_rows >= top) & (stored_rows < top + height)).nonzero()[:, 0]
        if start >= stop or not len(inside):
            continue
        held = _mapped(chunk, tensor.dtype)[tuple(map(sub, tensor.places, chunk.origin))]
        held = (held if held.dim() > 2 else held[:, None])[:, start - left : stop - left]
        own = stored_rows[inside] - top
        # Runs of rows, since copying a slice is many times faster than indexing bytes.
        breaks = ((own.diff() != 1) | (inside.diff() != 1)).nonzero()[:, 0] + 1
        for first, last in zip([0, *breaks.tolist()], [*breaks.tolist(), len(own)], strict=True):
            target = result[int(inside[first]) :][: last - first, start - wanted.start : stop - wanted.start]
            target.copy_(held[int(own[first]) :][: last - first])
    values = result.view(getattr(torch, tensor.dtype))[..., 0]
    return values if len(tensor.shape) > 1 else values[:, 0]


def read_part(tensor: ChunkedTensor, part: tuple[slice, ...] = ()) -> torch.Tensor:
    return read_rows(tensor, torch.arange(tensor.shape[0])[part[:1]], *part[1:])


def read_object(span: Span) -> bytes:
    with span.file.open("rb") as file:
        return _Window(file, span).read()
