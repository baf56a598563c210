"""Opening a file as text, however it is compressed and encoded, and reading it as running text."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Literal, TextIO

from xopen import xopen

from quantrun.errors import Refusal, first_line

MAX_RECORD_CHARACTERS = 2**25
_ARCHIVES = {b"PK\x03\x04": "a zip archive or a spreadsheet", b"%PDF-": "a PDF", b"\xd0\xcf\x11\xe0": "an Office file"}


@contextmanager
def opened_bytes(path: Path) -> Iterator[IO[bytes]]:
    """The file's content, unpacked if it is in gzip, zstd, bzip2 or xz."""
    # Browsers unpack files but keep their suffixes, so xopen gets no name and goes by the content. The exception is
    # .zst, since what pzstd writes can be recognized only by its name.
    named: Literal["zst"] | None = "zst" if path.suffix.lower() == ".zst" else None
    try:
        with os.fdopen(os.open(path, os.O_RDONLY), "rb") as raw, xopen(raw, "rb", threads=0, format=named) as file:
            yield file
    except (Refusal, UnicodeError):
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({first_line(error)})"
        raise Refusal(f"cannot read the data file {path}: {reason}.") from None


def first_bytes(path: Path) -> bytes:
    with opened_bytes(path) as file:
        return file.read(512)


@contextmanager
def opened_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """Open a data file as text, in `encoding` or else UTF-8, -16 or -32. Refuses archives and Git LFS pointers."""
    start = first_bytes(path)
    if kind := next((kind for magic, kind in _ARCHIVES.items() if start.startswith(magic)), None):
        raise Refusal(f"{path} is {kind}, which is not a supported data source. Unpack it, or save it as text or CSV.")
    if start[257:262] == b"ustar":
        raise Refusal(f"{path} is a tar archive, which is not a supported data source. Unpack it.")
    if start.startswith(b"version https://git-lfs"):
        raise Refusal(f"{path} is a Git LFS pointer, not data. Run 'git lfs pull'.")
    encoding = encoding or json.detect_encoding(start)
    try:
        with opened_bytes(path) as file:
            yield io.TextIOWrapper(file, encoding)
    except UnicodeError as error:
        raise Refusal(
            f"{path} is not {encoding} text ({first_line(error)}). "
            "Save it as UTF-8, or name its encoding, as in --set data.encoding=cp1252."
        ) from None


def too_long(place: str) -> Refusal:
    return Refusal(f"{place}: a record may have {MAX_RECORD_CHARACTERS:,} characters at most.")


def bounded_lines(file: TextIO, path: Path) -> Iterator[str]:
    """Yield the file's lines, and refuse one that is too long or holds binary data."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_long(f"{path}, line {number}")
        _check_is_text(line, path)
        # Files that were concatenated keep the byte order mark that each began with.
        yield line.removeprefix("\ufeff")


def _check_is_text(text: str, path: Path) -> None:
    if "\0" in text:
        raise Refusal(f"{path} holds binary data. Give a text, JSON, JSON Lines, CSV or Parquet file.")


def passages(file: TextIO, path: Path, characters: int) -> Iterator[str]:
    """Yield the text in pieces of about `characters`, each ending with a whole line where lines are short enough.

    Empty lines at the start are dropped and the text ends in one newline, so that an editor's habits change no sample.
    The first piece is empty.
    """
    while (held := file.read(1)) in ("\n", "\ufeff"):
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
