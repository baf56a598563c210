"""The rows of a CSV, TSV or Parquet file.

`csv` and pyarrow parse them. What is added here no loader has: finding the header below a title by the names of the
columns that hold samples, and finding rows that a stray quotation mark has joined.
"""

import csv
import json
import re
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from quantrun.data import text_files
from quantrun.data.examples import ExactObject
from quantrun.data.locations import suffix_of
from quantrun.data.text_files import bounded_lines, opened_bytes, opened_text
from quantrun.errors import Refusal, first_line

# How far down the header may stand, below a title and notes.
_HEAD_LINES = 30
_QUOTING_LINES = 20_000
_NO_DELIMITER = "\x1f"
_PARQUET_ROWS = 64
# By delimiter: a quoted record of this many lines, each with the header's columns, is taken for rows that were joined.
_LINES_LIKE_ROWS = {"\t": 4, ",": 8, ";": 4, "|": 4}
# In a table of one column, a cell of many lines is taken for joined rows if only a few cells span lines at all.
_FEW_STRAYS, _MANY_ROWS = 2, 20
_LONGEST_LABEL, _MOST_LABELS = 64, 1000


class _Header(NamedTuple):
    """A line that may be the header, as one delimiter splits it."""

    line: int
    delimiter: str
    names: list[str]


def _filled(row: _Header) -> list[str]:
    return [name.strip() for name in row.names if name.strip()]


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return []


def _is_a_record(row: _Header, lines: list[str], is_known: Callable[[str], bool]) -> bool:
    """Whether the row is a record with a value such as "text", under a header that has no known name."""
    above = (row._replace(names=_cells(line, row.delimiter)) for line in lines[: row.line - 1])
    names = _filled(row)
    if (
        len(names) < 2
        or sum(map(is_known, names)) > 1
        or all(len(_filled(earlier)) < len(row.names) for earlier in above)
    ):
        return False
    below = (cell for line in lines[row.line :] for cell in _cells(line, row.delimiter))
    return len(names) > 2 or not all(map(_is_like_a_name, names)) or any(map(is_known, below))


def _is_like_a_name(cell: str) -> bool:
    return not cell[0].isdigit() and cell.count(" ") < 2


def _is_a_title(row: _Header, later: _Header, lines: list[str]) -> bool:
    """Whether the row is a title that happens to be a known name, and `later` is the header of a wider table."""
    if len(_filled(row)) > 1 or len(names := _filled(later)) < 2 or not all(map(_is_like_a_name, names)):
        return False
    notes = [line for line in lines[row.line : later.line - 1] if line.strip(" \t\r\n,;|")]
    first_record = next((line for line in lines[later.line :] if line.strip()), "")
    return len(notes) < 3 and len(_cells(first_record, later.delimiter)) == len(later.names)


def _find_header(lines: list[str], path: Path, is_known: Callable[[str], bool], is_named: bool) -> _Header:
    """Find the first row with a column of a known name.

    Without one the file is refused, since nothing else tells a header from a title or a record.
    """
    delimiters = "\t,;|" if suffix_of(path) != ".csv" else ",;\t|"
    rows, found = list[list[str]](), []
    for number, line in enumerate(lines, start=1):
        ways = [_Header(number, delimiter, _cells(line, delimiter)) for delimiter in delimiters]
        if known := [way for way in ways if any(map(is_known, way.names))]:
            found.append(max(known, key=lambda way: len(way.names)))
        rows += map(_filled, ways)
    if found and (is_named or not _is_a_record(found[0], lines, is_known)):
        header = found[1] if found[1:] and _is_a_title(found[0], found[1], lines) else found[0]
        # One column does not show the delimiter, and a spreadsheet quotes no commas if it uses another. So never split.
        return header if len(header.names) > 1 else header._replace(delimiter=_NO_DELIMITER)
    if not any(rows):
        raise Refusal(f"the data file {path} is empty: it holds no text to calibrate on.")
    names = next((row for row in rows if len(row) > 1), None) or next(filter(None, rows))
    raise Refusal(
        f"{path}: none of the first {_HEAD_LINES} lines names the column to use. "
        f"Choose from {', '.join(names)!r:.200}, as in --set data.column={names[-1]!r:.40}, or add a header."
    )


def _quotes_cells(lines: Iterator[str], delimiter: str) -> bool:
    """Whether the file uses quotation marks to quote cells. In many TSV files they are only text."""
    try:
        deque(csv.reader(lines, delimiter=delimiter, strict=True), maxlen=0)
    except csv.Error as error:
        return "expected after" not in str(error)
    return True


def table_rows(
    path: Path, encoding: str | None, is_known: Callable[[str], bool], is_named: bool = False
) -> Iterator[tuple[int, Any]]:
    """Yield each row as a dict, after the line on which it starts. An empty cell is None.

    `is_known` tells the column names by which the header is found. `is_named` says that the job names the column.
    """
    usual_limit = csv.field_size_limit(text_files.MAX_RECORD_CHARACTERS)
    try:
        with opened_text(path, encoding) as file:
            head = list(islice(bounded_lines(file, path), _HEAD_LINES))
        header = _find_header(head, path, is_known, is_named)
        quoting: Any = csv.QUOTE_MINIMAL
        if header.delimiter == "\t" or (header.delimiter == _NO_DELIMITER and suffix_of(path) in (".tsv", ".tab")):
            with opened_text(path, encoding) as file:
                if not _quotes_cells(islice(bounded_lines(file, path), header.line, _QUOTING_LINES), header.delimiter):
                    quoting = csv.QUOTE_NONE
        with opened_text(path, encoding) as file:
            lines = islice(bounded_lines(file, path), header.line, None)
            rows = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, skipinitialspace=True, strict=True)
            yield from _by_name(rows, header, path)
    finally:
        csv.field_size_limit(usual_limit)


def _by_name(rows: Any, header: _Header, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each row's line and its cells by column name. Refuses rows that a stray quotation mark has joined."""
    names, line, count, spanning = header.names, header.line + 1, 0, list[tuple[int, int, bool]]()
    labels = _Labels(header)
    if twice := [name for name in names if name.strip() and names.count(name) > 1]:
        raise Refusal(f"{path}, line {header.line}: two columns are called {twice[0]!r:.40}.")
    try:
        for cells in rows:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise Refusal(
                    f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}. "
                    f"Put quotation marks around text that holds {header.delimiter!r}."
                )
            count, last = count + 1, header.line + rows.line_num
            if last > line:
                lines = header.delimiter.join(cells).split("\n")
                if sum("\n" in cell for cell in cells) == 1 and _are_rows(lines, header):
                    raise _stray_quote(path, line, last)
                labels.note_spanning(line, last, cells)
                spanning = [*spanning[:_FEW_STRAYS], (line, last, all(map(str.strip, lines)))]
            else:
                labels.note_row(cells)
            # Files that were joined repeat their header.
            if cells != names and any(cell.strip(" \t,;") for cell in cells):
                padded = zip(names, [*cells, *[""] * len(names)], strict=False)
                yield line, {name: cell.strip() or None for name, cell in padded if name.strip()}
            line = last + 1
        if joined := labels.joined_rows():
            raise _stray_quote(path, *joined)
        # With one column, joined rows look like a text of many lines. The only sign is that other cells have one line.
        for first, last, is_dense in spanning if len(names) == 1 and len(spanning) <= _FEW_STRAYS else ():
            if is_dense and min(last - first, count) >= _MANY_ROWS:
                raise _stray_quote(path, first, last)
    except csv.Error as error:
        if "field larger" in str(error):
            raise text_files.too_long(f"{path}, line {line}") from None
        raise Refusal(f"{path}, line {line}: its quotation marks do not pair up ({error}).") from None


class _Labels:
    """Finds joined rows, even just two, by the short labels or figures beside their text that other rows have too."""

    def __init__(self, header: _Header) -> None:
        self._delimiter, self._seen = header.delimiter, [set[str]() for _ in header.names]
        self._suspects: list[tuple[int, int, list[tuple[int, str]]]] = []

    def note_row(self, cells: list[str]) -> None:
        for seen, cell in zip(self._seen, cells, strict=False):
            if len(cell) <= _LONGEST_LABEL and len(seen) < _MOST_LABELS:
                seen.add(_as_label(cell))

    def note_spanning(self, first: int, last: int, cells: list[str]) -> None:
        rows = [line.split(self._delimiter) for line in self._delimiter.join(cells).split("\n")]
        quoted = [column for column, cell in enumerate(cells) if "\n" in cell]
        if len(quoted) == 1 and len(self._suspects) < _MOST_LABELS and {*map(len, rows)} == {len(self._seen)}:
            others = [(n, _as_label(cell)) for row in rows for n, cell in enumerate(row) if n != quoted[0]]
            self._suspects.append((first, last, others))

    def joined_rows(self) -> tuple[int, int] | None:
        """The first and last line of a record whose every line has other rows' labels."""
        for first, last, others in self._suspects:
            if others and all(label and label in self._seen[column] for column, label in others):
                return first, last
        return None


def _as_label(cell: str) -> str:
    return re.sub(r"\d+", "0", cell.strip())


def _are_rows(lines: list[str], header: _Header) -> bool:
    """Whether the lines of one quoted record look like rows that a stray quotation mark has joined."""
    rows = [line.split(header.delimiter) for line in lines if line.strip()]
    if len(header.names) == 1 or len(rows) < 2 or any(len(row) != len(header.names) for row in rows):
        return False
    is_numbered = any(all(cell.strip().isdigit() for cell in column) for column in zip(*rows, strict=True))
    return is_numbered or len(rows) >= _LINES_LIKE_ROWS[header.delimiter]


def _stray_quote(path: Path, first: int, last: int) -> Refusal:
    return Refusal(
        f"{path}, line {first}: a quotation mark opens a cell that ends in line {last}, and the lines between look "
        "like rows. If they are, remove the mark, or quote its cell and double it. If not, save the data as JSON Lines."
    )


def _json_parsed(value: Any, kind: Any) -> Any:
    """Parse the parts of a value that its Arrow type `kind` marks as JSON text.

    `datasets` stores objects in that way if their keys or types differ.
    """
    if isinstance(value, dict) and hasattr(kind, "fields"):
        return {field.name: _json_parsed(value[field.name], field.type) for field in kind.fields}
    if isinstance(value, list):
        return [_json_parsed(item, kind.value_type) for item in value]
    is_json = value and getattr(kind, "extension_name", "") == "arrow.json"
    return json.loads(value, object_hook=ExactObject) if is_json else value


def parquet_rows(path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each row as a dict, after its number. Row groups are streamed, since one can be the whole file."""
    import pyarrow
    import pyarrow.parquet

    with ExitStack() as held:
        file: Any = held.enter_context(path.open("rb"))
        if file.read(4) != b"PAR1":  # Parquet is read from its end, so a compressed file is unpacked first.
            file = held.enter_context(tempfile.TemporaryFile())
            with opened_bytes(path) as packed:
                shutil.copyfileobj(packed, file)
        try:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            batches = table.iter_batches(_PARQUET_ROWS, use_threads=False)
            rows = (row for batch in batches for row in batch.to_pylist(maps_as_pydicts="strict"))
            kind = pyarrow.struct(table.schema_arrow)
            yield from enumerate((_json_parsed(row, kind) for row in rows) if "json" in str(kind) else rows, start=1)
        except (pyarrow.ArrowException, OSError, ValueError, KeyError) as error:
            raise Refusal(f"{path} is not a whole Parquet file: {first_line(error)}") from None
