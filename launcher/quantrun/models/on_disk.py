"""Reading parts of tensors from their files, with plain reads.

A mapping would fetch a page at a time, which on Lustre or NFS is many times slower. Its pages also count as the rank's
memory. safetensors' own plain reads take a whole tensor for any part of it, and parse the header at each opening.
"""

import json
import math
import os
import struct
import zipfile
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import torch

from quantrun.errors import RunFailure, first_line
from quantrun.models.headers import PickledTensor, read_pickled_table
from quantrun.store.tensor_files import DTYPES, FROM_SAFETENSORS, TensorSpec

# The most that is read at once where only some columns are kept.
_BAND_BYTES = 2**23
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class OnDisk(TensorSpec):
    """A tensor's place in a file. Indexing it with numbers and slices, or transposing it, reads nothing."""

    file: Path
    # The first element's position in the file, in bytes. Strides are in elements.
    offset: int
    strides: tuple[int, ...]

    def __getitem__(self, part: tuple[int | slice, ...]) -> "OnDisk":
        shape, strides, skipped = [], [], 0
        for axis, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            taken = range(length)[part[axis]] if axis < len(part) else range(length)
            if isinstance(taken, range):
                shape.append(len(taken))
                strides.append(stride * taken.step)
            skipped += stride * (taken.start if isinstance(taken, range) else taken)
        return replace(self, shape=tuple(shape), strides=tuple(strides), offset=self.offset + skipped * self._itemsize)

    @property
    def transposed(self) -> "OnDisk":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])

    @property
    def is_transposed(self) -> bool:
        """Whether it is a matrix whose columns lie together in the file, and not its rows."""
        return len(self.shape) == 2 and self.strides[0] < self.strides[1]

    @property
    def span(self) -> int:
        """The bytes from its first element to the end of its last."""
        last = sum((length - 1) * stride for length, stride in zip(self.shape, self.strides, strict=True))
        return (last + 1) * self._itemsize if self.bytes else 0

    def read(self, pinned: bool = False) -> torch.Tensor:
        """Read the values. A matrix that is stored transposed comes as a transposed view: a GPU turns it faster."""
        if self.is_transposed:
            return self.transposed.read(pinned).T
        result = self._empty(self.shape, pinned)
        with self.file.open("rb", buffering=0) as file:
            if self.span == self.bytes and _is_row_major(self):
                self._fill(file, _bytes_of(result), self.offset)
                return result
            rows = max(1, _BAND_BYTES // max(1, self.strides[0] * self._itemsize))
            buffer = self._empty((self[(slice(rows),)].span // self._itemsize,))
            for start in range(0, len(result), rows):
                band = self[(slice(start, start + rows),)]
                self._fill(file, _bytes_of(buffer)[: band.span], band.offset)
                result[start : start + rows] = buffer.as_strided(band.shape, band.strides)
        return result

    def read_rows(self, rows: torch.Tensor) -> torch.Tensor:
        """Read the rows with these indices, in the order given. Consecutive rows are read together."""
        wanted = rows.tolist()
        if not wanted:
            return self._empty((0, *self.shape[1:]))
        first, last = min(wanted), max(wanted)
        if not 0 <= first <= last < self.shape[0]:
            raise IndexError(f"rows {first} to {last} are not all among {self.shape[0]}")
        if not _is_row_major(self):
            return self[(slice(first, last + 1),)].read().index_select(0, rows - first)
        result = self._empty((len(wanted), *self.shape[1:]))
        target, row_bytes = _bytes_of(result), self.bytes // self.shape[0]
        starts = [place for place, row in enumerate(wanted) if not place or row != wanted[place - 1] + 1]
        with self.file.open("rb", buffering=0) as file:
            for start, stop in zip(starts, [*starts[1:], len(wanted)], strict=True):
                self._fill(file, target[start * row_bytes : stop * row_bytes], self.offset + wanted[start] * row_bytes)
        return result

    @property
    def _itemsize(self) -> int:
        return DTYPES[self.dtype].bytes

    def _empty(self, shape: tuple[int, ...], pinned: bool = False) -> torch.Tensor:
        return torch.empty(shape, dtype=getattr(torch, self.dtype), device="cpu", pin_memory=pinned)

    def _fill(self, file: BinaryIO, target: memoryview, offset: int) -> None:
        """Fill `target` from the file at `offset`. That can take several reads: Linux reads at most 2 GB at a time."""
        while target:
            if not (count := os.preadv(file.fileno(), [target], offset)):
                raise RunFailure(f"{self.file} ends before its tensors do. Copy or download it again.")
            target, offset = target[count:], offset + count


class RowReader:
    """Reads chosen rows of matrices.

    A matrix that is stored transposed has each row spread all over its data, so the last such one is kept in memory.
    """

    def __init__(self) -> None:
        self._kept: tuple[OnDisk, torch.Tensor] | None = None

    def read(self, tensor: OnDisk, rows: torch.Tensor) -> torch.Tensor:
        if not tensor.is_transposed:
            return tensor.read_rows(rows)
        if not self._kept or self._kept[0] != tensor:
            self._kept = None
            self._kept = tensor, tensor.read()
        return self._kept[1].index_select(0, rows)


def _bytes_of(contiguous: torch.Tensor) -> memoryview:
    return contiguous.view(-1).view(torch.uint8).numpy().data


def _row_major_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def _is_row_major(tensor: OnDisk) -> bool:
    axes = zip(tensor.shape, tensor.strides, _row_major_strides(tensor.shape), strict=True)
    return all(length == 1 or stride == dense for length, stride, dense in axes)


def locate(file: Path, name: str) -> OnDisk:
    """Find the tensor of this name in a file of safetensors or of `torch.save`, whose header has been checked."""
    status = file.stat()
    try:
        return _contents(file, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))[name]
    except (KeyError, ValueError, zipfile.BadZipFile) as error:
        raise RunFailure(
            f"cannot find {name} in {file}, which is damaged or has changed: {first_line(error)}"
        ) from None


@lru_cache(maxsize=16)
def _contents(file: Path, version: tuple[int, ...]) -> dict[str, OnDisk]:
    """Locate every tensor in a file. `version` keys the cache, and the file size in it bounds the header's length."""
    with file.open("rb") as opened:
        if file.suffix != ".safetensors":
            with zipfile.ZipFile(opened) as archive:
                table = read_pickled_table(archive)
                return {name: in_archive(tensor, archive, file, 0) for name, tensor in table.items()}
        length = int.from_bytes(opened.read(8), "little")
        header = json.loads(opened.read(min(length, version[1])))
    header.pop("__metadata__", None)
    return {
        name: OnDisk(
            FROM_SAFETENSORS[entry["dtype"]],
            shape := tuple(entry["shape"]),
            file,
            8 + length + entry["data_offsets"][0],
            _row_major_strides(shape),
        )
        for name, entry in header.items()
    }


def in_archive(tensor: PickledTensor, archive: zipfile.ZipFile, file: Path, archive_offset: int) -> OnDisk:
    """Locate a tensor of `torch.save`, given where its archive begins in `file`."""
    entry = archive.getinfo(f"{archive.filelist[0].filename.partition('/')[0]}/data/{tensor.storage}")
    assert archive.fp
    archive.fp.seek(entry.header_offset)
    lengths = _ZIP_LOCAL_HEADER.unpack(archive.fp.read(_ZIP_LOCAL_HEADER.size))
    storage = archive_offset + entry.header_offset + _ZIP_LOCAL_HEADER.size + sum(lengths)
    skipped = tensor.offset * DTYPES[tensor.dtype].bytes
    found = OnDisk(tensor.dtype, tensor.shape, file, storage + skipped, tensor.strides)
    is_inside = min((skipped, *tensor.strides)) >= 0 and skipped + found.span <= entry.file_size
    if entry.compress_type != zipfile.ZIP_STORED or not is_inside:
        raise ValueError("its data is compressed or cut short")
    return found
