"""Writing files so that they appear whole or not at all, and reading JSON objects."""

import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from quantrun.errors import Refusal, first_line


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    """Yield a file to write, which is renamed to `path` only once all its bytes are on disk."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_unsynced(path: Path, content: bytes) -> None:
    """Replace a file atomically, without waiting for the disk. Several processes may write it at once."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with whole_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: object) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold a JSON object.")
    return content
