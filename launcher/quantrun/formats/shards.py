"""Writing safetensors a piece at a time, so that memory depends on neither shard nor model size.

The safetensors library writes a file only from tensors that are all in memory, and cannot continue one.
"""

import json
import os
import struct
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, NamedTuple

import torch

from quantrun.models.headers import DTYPES, TensorSpec
from quantrun.store.files import write_text


class Piece(NamedTuple):
    """A tensor, or the next of its rows."""

    name: str
    values: torch.Tensor
    # Which of the shard's files it is for.
    file: int = 0


@dataclass(frozen=True)
class Bundle:
    """Tensors that are made together and stored in one shard."""

    specs: dict[str, TensorSpec]
    produce: Callable[[], Iterable[Piece]]

    @classmethod
    def of(cls, tensors: dict[str, torch.Tensor], files: int = 1) -> "Bundle":
        """Bundle small tensors that are already in memory, to be written to each of a shard's `files` files."""
        specs = {name: TensorSpec(str(t.dtype).removeprefix("torch."), tuple(t.shape)) for name, t in tensors.items()}
        return cls(specs, lambda: (Piece(name, t, file) for name, t in tensors.items() for file in range(files)))

    @property
    def bytes(self) -> int:
        return sum(spec.bytes for spec in self.specs.values())


@dataclass(frozen=True)
class Shard:
    """One safetensors file, or several with the same tensor names and shapes, such as those of a TP group."""

    files: Sequence[str]
    bundles: Sequence[Bundle]
    metadata: dict[str, str] = field(default_factory=dict)

    @property
    def specs(self) -> dict[str, TensorSpec]:
        return {name: spec for bundle in self.bundles for name, spec in bundle.specs.items()}

    @property
    def bytes(self) -> int:
        return len(self.files) * sum(bundle.bytes for bundle in self.bundles)

    def write(self, folder: Path, save_bytes: int, on_done: Callable[[int], None]) -> None:
        """Write what `folder` still lacks of the shard, and save the progress about every `save_bytes`."""
        specs = self.specs
        header, spans = _header(specs, self.metadata)
        size = len(header) + self.bytes // len(self.files)
        if all(_has_size(folder / name, size) for name in self.files):
            on_done(self.bytes)
            return
        partials = [folder / f".{name}.partial" for name in self.files]
        progress = folder / f".{self.files[0]}.bundles"
        done = int(progress.read_text()) if progress.exists() and all(_has_size(path, size) for path in partials) else 0
        if not done:
            progress.unlink(missing_ok=True)
        with ExitStack() as held:
            files = [held.enter_context(path.open("r+b" if done else "w+b")) for path in partials]
            for file in files:
                file.write(header)
                file.truncate(size)
            unsaved = 0
            for number, bundle in enumerate(self.bundles):
                if number >= done:
                    if unsaved >= save_bytes:
                        _sync(files)
                        write_text(progress, str(number))
                        unsaved = 0
                    _write_bundle(files, bundle, {name: len(header) + spans[name][0] for name in bundle.specs})
                    unsaved += len(files) * bundle.bytes
                on_done(len(files) * bundle.bytes)
            _sync(files)
        progress.unlink(missing_ok=True)
        for partial, name in zip(partials, self.files, strict=True):
            partial.replace(folder / name)


def fill_files(bundles: Iterable[Bundle], file_bytes: int) -> list[list[Bundle]]:
    """Divide the bundles, in order, among files of at most `file_bytes`. A larger bundle gets a file to itself."""
    files: list[list[Bundle]] = []
    room = 0
    for bundle in bundles:
        if not files or bundle.bytes > room:
            files.append([])
            room = file_bytes
        files[-1].append(bundle)
        room -= bundle.bytes
    return files


def _has_size(path: Path, size: int) -> bool:
    return path.exists() and path.stat().st_size == size


def _sync(files: Iterable[BinaryIO]) -> None:
    for file in files:
        file.flush()
        os.fsync(file.fileno())


def _write_bundle(files: Sequence[BinaryIO], bundle: Bundle, starts: dict[str, int]) -> None:
    filled = {(name, number): 0 for name in bundle.specs for number in range(len(files))}
    for name, values, number in bundle.produce():
        spec, file = bundle.specs[name], files[number]
        if str(values.dtype) != f"torch.{spec.dtype}" or values.shape[1:] != spec.shape[1:]:
            raise ValueError(f"{name} was declared as {spec} and came as {values.dtype} {list(values.shape)}")
        position = file.seek(starts[name] + filled[name, number])
        file.write(values.contiguous().flatten().view(torch.uint8).numpy().data)
        filled[name, number] += values.nbytes
        with suppress(OSError):  # Starts writeback of these bytes, which leaves the fsync little to wait for.
            os.posix_fadvise(file.fileno(), position, values.nbytes, os.POSIX_FADV_DONTNEED)
    if wrong := [name for (name, _), count in filled.items() if count != bundle.specs[name].bytes]:
        raise ValueError(f"{wrong[0]} did not come in the size that was declared for it")


def _header(specs: dict[str, TensorSpec], metadata: dict[str, str]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    """Return a safetensors header, and each tensor's span of bytes in the data that follows it."""
    table: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    spans, offset = {}, 0
    # Widest elements first, which leaves every tensor aligned for readers that map the file.
    for name, spec in sorted(specs.items(), key=lambda item: -DTYPES[item[1].dtype].bytes):
        spans[name] = offset, offset + spec.bytes
        table[name] = {"dtype": DTYPES[spec.dtype].in_safetensors, "shape": spec.shape, "data_offsets": spans[name]}
        offset += spec.bytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, spans
