"""The records of a JSON file, a few at a time: JSON Lines, one array, or objects that follow each other.

`datasets` would load an array whole, name no line in an error, and give all records the keys of the others.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from quantrun.data import text_files
from quantrun.data.text_files import bounded_lines, opened_text, too_long
from quantrun.errors import Refusal, first_line

MAX_NESTING = 64
_READ_CHARACTERS = 2**20
# People paste tabs into strings.
_DECODER = json.JSONDecoder(strict=False)
_SPACE = re.compile(r"[\s\ufeff]*")
_STARTS_A_RECORD = re.compile(r'[\s\ufeff]*(\[\s*)?\{\s*"[^"\n]*"\s*:')


def looks_like_json(path: Path, encoding: str | None) -> bool:
    with opened_text(path, encoding) as file:
        return bool(_STARTS_A_RECORD.match(file.read(4096)))


def json_records(path: Path, encoding: str | None) -> Iterator[tuple[int, Any]]:
    """Yield each record, after the line on which it starts. The content decides the layout, not the file's name."""
    with opened_text(path, encoding) as file:
        lines = filter(None, map(str.strip, iter(lambda: file.readline(_READ_CHARACTERS), "")))
        first, second = next(lines, "").removeprefix("\ufeff"), next(lines, "")
    is_spread = bool(re.fullmatch(r"\{|\{.*[,\[{]", first, re.DOTALL)) and not _parses(second)
    is_array = first.startswith("[") and not (second and _parses(first))
    with opened_text(path, encoding) as file:
        if is_array or is_spread:
            yield from _Scanner(file, path).records(is_array)
            return
        for number, line in enumerate(bounded_lines(file, path), start=1):
            if line := line.strip():
                yield number, parse_json(line, f"{path}, line {number}")


def _parses(line: str) -> bool:
    try:
        return isinstance(_DECODER.decode(line), dict | list)
    except (ValueError, RecursionError):
        return False


def parse_json(text: str, place: str) -> Any:
    """Parse one JSON value. If it is invalid or nested too deeply, the refusal names `place`."""
    try:
        return _shallow(_DECODER.decode(text), text.count("[") + text.count("{"), place)
    except (ValueError, RecursionError) as error:
        raise _broken(error, place) from None


def _broken(error: Exception, place: str) -> Refusal:
    if isinstance(error, RecursionError):
        return Refusal(f"{place}: a record may be nested {MAX_NESTING} levels deep at most.")
    return Refusal(f"{place}: not valid JSON: {getattr(error, 'msg', None) or first_line(error)}.")


def _shallow(value: Any, brackets: int, place: str) -> Any:
    """Return `value`, or refuse it if it is nested too deeply. With few `brackets` in its text, it cannot be."""
    level = [value] if brackets > MAX_NESTING else []
    for _ in range(MAX_NESTING):
        if not level:
            break
        inner = (node.values() if isinstance(node, dict) else node for node in level if isinstance(node, dict | list))
        level = [item for items in inner for item in items if isinstance(item, dict | list)]
    if level:
        raise _broken(RecursionError(), place)
    return value


class _Scanner:
    """Streams the values of a JSON array, or objects that span several lines, and counts lines as it goes."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._position, self._line = "", 0, 1

    def records(self, is_array: bool) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not is_array:
                yield self._line, self._value()
                continue
            self._take("[")
            while self._peek() != "]":
                yield self._line, self._value()
                if self._peek() != "]":
                    self._take(",")
            self._take("]")

    def _read_more(self) -> bool:
        self._text, self._position = self._text[self._position :], 0
        if len(self._text) > text_files.MAX_RECORD_CHARACTERS:
            return False
        more = self._file.read(max(_READ_CHARACTERS, len(self._text)))
        self._text += more
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _peek(self) -> str:
        """The next character that is no space, or nothing at the end."""
        while space := _SPACE.match(self._text, self._position):
            self._advance(space.end())
            if self._position < len(self._text) or not self._read_more():
                break
        return self._text[self._position : self._position + 1]

    def _take(self, expected: str) -> None:
        if (found := self._peek()) != expected:
            reason = f"expected '{expected}', found {found!r}" if found else "it ends in the middle of the array"
            raise Refusal(f"{self._path}, line {self._line}: not valid JSON: {reason}.")
        self._position += 1

    def _value(self) -> Any:
        place = f"{self._path}, line {self._line}"
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._position)
                break
            except json.JSONDecodeError as error:
                # A record that goes on beyond what has been read fails near that end, or at the start of a string.
                is_cut = error.pos > len(self._text) - 16 or error.msg.startswith("Unterminated")
                line = self._line + self._text.count("\n", self._position, error.pos)
                if is_cut and self._read_more():
                    continue
                if is_cut and len(self._text) > text_files.MAX_RECORD_CHARACTERS:
                    raise too_long(place) from None
                raise _broken(error, f"{self._path}, line {line}") from None
            except (ValueError, RecursionError) as error:
                raise _broken(error, place) from None
        if end - self._position > text_files.MAX_RECORD_CHARACTERS:
            raise too_long(place)
        brackets = sum(self._text.count(bracket, self._position, end) for bracket in "[{")
        self._advance(end)
        return _shallow(value, brackets, place)
