"""Opening a file as text, however it is compressed and encoded, and reading it as running text."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, TextIO

from quantrun.errors import Refusal, first_line

MAX_RECORD_CHARACTERS = 2**25
_ARCHIVES = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"%PDF-": "a PDF", b"\xd0\xcf\x11\xe0": "an Office file"}


def _zstd(path: Path) -> IO[bytes]:
    import pyarrow

    return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))


_DECOMPRESSORS: dict[tuple[bytes, ...], Any] = {
    (b"\x1f\x8b",): gzip.open,
    # The second starts what pzstd writes.
    (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"): _zstd,
    (b"\xfd7zXZ\x00",): lzma.open,
    tuple(b"BZh%d1AY" % level for level in range(1, 10)): bz2.open,
}


@contextmanager
def opened_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Compression is told from the content, since browsers unpack files and leave their names."""
    try:
        with path.open("rb") as raw:
            start = raw.read(8)
            opener = next((opener for magic, opener in _DECOMPRESSORS.items() if start.startswith(magic)), None)
            raw.seek(0)
            with opener(path) if opener else raw as file:
                yield file
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({first_line(error)})"
        raise Refusal(f"cannot read the data file {path}: {reason}.") from None


def first_bytes(path: Path) -> bytes:
    with opened_bytes(path) as file:
        return file.read(512)


@contextmanager
def opened_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    start = first_bytes(path)
    if kind := next((kind for magic, kind in _ARCHIVES.items() if start.startswith(magic)), None):
        raise Refusal(f"{path} is {kind}, which is not a supported data source. Unpack it, or save it as text or CSV.")
    if start[257:262] == b"ustar":
        raise Refusal(f"{path} is a tar archive, which is not a supported data source. Unpack it.")
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer, not data. Run 'git lfs pull'.")
    marked = json.detect_encoding(start[:4])
    # A byte order mark knows better than a setting that was meant for the other files of a folder.
    encoding = encoding if encoding and marked not in ("utf-8-sig", "utf-16", "utf-32") else marked
    try:
        with opened_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError:
        raise Refusal(
            f"{path}{_undecodable_line(path, encoding)} is not {encoding} text. "
            "Save it as UTF-8, or name its encoding, as in --set data.encoding=cp1252."
        ) from None


def _undecodable_line(path: Path, encoding: str) -> str:
    with opened_bytes(path) as file:
        text = io.TextIOWrapper(file, encoding, errors="replace")
        lines = enumerate(iter(lambda: text.readline(MAX_RECORD_CHARACTERS), ""), start=1)
        try:
            return next((f", line {number}," for number, line in lines if "\ufffd" in line), "")
        except UnicodeError:
            return ""


def too_long(place: str) -> Refusal:
    return Refusal(f"{place}: a record may have {MAX_RECORD_CHARACTERS:,} characters at most.")


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        _check_is_text(line, path)
        # Files that were joined keep the marks that each began with.
        yield line.removeprefix("\ufeff")


def _check_is_text(text: str, path: Path) -> None:
    if "\0" in text:
        raise Refusal(f"{path} holds binary data. Give a text, JSON, JSON Lines, CSV or Parquet file.")


def passages(file: TextIO, path: Path, characters: int) -> Iterator[str]:
    """Whole lines where they are short enough. How the file begins and ends is left to no editor."""
    while (held := file.read(1)) == "\n":
        pass
    passage, held = held + file.read(characters - 1), ""
    while passage:
        if not passage.endswith("\n"):
            passage += file.readline(characters)
        _check_is_text(passage, path)
        if passage.strip():
            yield held
            held = passage
        passage = file.read(characters)
    yield held.rstrip() + "\n"
