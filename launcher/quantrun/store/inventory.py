"""Telling the files that quantrun wrote, and that nobody has changed since, from all others. Only those are removed.

A checkpoint carries its own inventory, in the last line of its model card, so that it is known wherever it is moved.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

CARD = "README.md"
_LINE = re.compile(rb"\n<!-- quantrun wrote ([\[{].*[]}]) -->\n")
# Hashing all of a checkpoint would take minutes of a login node. So a file above _HASHED_BYTES is only sampled,
# and its modification time is checked too.
_HASHED_BYTES, _SAMPLES, _SAMPLE_BYTES = 2**25, 64, 2**16


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _file_digest(file: Path) -> str:
    if (size := file.stat().st_size) <= _HASHED_BYTES:
        return digest_of(file.read_bytes())
    with file.open("rb") as opened:
        offsets = ((size - _SAMPLE_BYTES) * number // (_SAMPLES - 1) for number in range(_SAMPLES))
        return digest_of(b"%d" % size + b"".join(os.pread(opened.fileno(), _SAMPLE_BYTES, at) for at in offsets))


def content_digest(folder: Path) -> str:
    """Return a digest of the names and contents of all files in a folder, for naming the folder after them."""
    digest = hashlib.sha256()
    for file in sorted(filter(Path.is_file, folder.rglob("*"))):
        with file.open("rb") as content:
            digest.update(os.fsencode(file.name) + hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:12]


def _entries(folder: Path) -> Iterator[Path]:
    """Yield the files, links and empty folders at any depth. No link is followed."""
    for path in sorted(folder.iterdir()):
        if path.is_dir() and not path.is_symlink() and any(path.iterdir()):
            yield from _entries(path)
        else:
            yield path


def _is_plain_file(path: Path) -> bool:
    return path.is_file() and not path.is_symlink()


def with_inventory(card: str, folder: Path) -> str:
    """Return the model card's text, followed by a line with the digests of that text and of each file in `folder`."""
    files = {str(file.relative_to(folder)): _file_digest(file) for file in _entries(folder) if file.is_file()}
    listed = json.dumps(files | {CARD: digest_of(card.encode())}, sort_keys=True)
    return "{}\n<!-- quantrun wrote {} -->\n".format(card, listed.replace(">", "\\u003e"))


def foreign_files(folder: Path, finished_at: int | None = None) -> list[str] | None:
    """List the files that were added to a checkpoint or changed in it, or return None if quantrun did not write it.

    `finished_at` is the time in nanoseconds after which quantrun has not written to it, if that is known.
    """
    card = folder / CARD
    if folder.is_symlink() or not _is_plain_file(card):
        return None
    try:
        *_, line = _LINE.finditer(text := card.read_bytes())
        written = json.loads(line[1])
    except ValueError:
        return None
    # The card is written last.
    written_at = card.stat().st_mtime_ns

    def is_unchanged(path: Path) -> bool:
        name = path.relative_to(folder)
        if path.is_dir() and not path.is_symlink():  # A removal that was cut short leaves it empty.
            return any(Path(listed).is_relative_to(name) for listed in written)
        if not _is_plain_file(path) or (path == card and line.end() < len(text)):
            return False
        if isinstance(written, list):  # A card of the first release lists only the names at the top.
            return name.parts[0] in written and path.stat().st_mtime_ns <= min(written_at, finished_at or written_at)
        if path.stat().st_size > _HASHED_BYTES and path.stat().st_mtime_ns > written_at:
            return False
        digest = digest_of(text[: line.start()]) if path == card else _file_digest(path)
        return bool(written.get(str(name)) == digest)

    return [str(path.relative_to(folder)) for path in _entries(folder) if not is_unchanged(path)]


def remove_checkpoint(folder: Path) -> bool:
    """Remove a checkpoint if all that it holds is as quantrun wrote it, and return whether it was removed."""
    if foreign_files(folder) != []:
        return False
    # The card goes last, so that a folder that is half removed is still recognised as quantrun's.
    for file in list(_entries(folder)):
        if file.is_file() and file != folder / CARD:
            file.unlink()
    shutil.rmtree(folder)
    return True


def remove_copy(folder: Path) -> None:
    """Remove a folder that is named after its `content_digest`, unless its content has changed."""
    is_plain = folder.is_dir() and not folder.is_symlink() and all(map(_is_plain_file, _entries(folder)))
    if is_plain and folder.name.endswith(f"-{content_digest(folder)}"):
        shutil.rmtree(folder)


def remove_named(folder: Path, names: re.Pattern[str]) -> int:
    """Remove the plain files whose paths in `folder` match, and the folders that this empties. Returns bytes freed."""
    freed = 0
    for path in list(_entries(folder)) if folder.is_dir() else ():
        if _is_plain_file(path) and names.fullmatch(str(path.relative_to(folder))):
            freed += path.stat().st_size
            path.unlink()
            for parent in path.relative_to(folder).parents:
                with suppress(OSError):
                    (folder / parent).rmdir()
    with suppress(OSError):
        folder.rmdir()
    return freed
