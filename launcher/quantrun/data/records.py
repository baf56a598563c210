"""Reading calibration text from a plain text, JSON Lines or JSON file. Imports no torch."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from quantrun.errors import Refusal, first_line
from quantrun.job import DataSection

MAX_RECORD_CHARACTERS = 2**25
MAX_ARRAY_CHARACTERS = 2**28

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Read as plain text, these would calibrate on commas or on compressed bytes.
_UNSUPPORTED_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx", ".gz", ".zst", ".bz2", ".xz", ".zip")


def data_path(data: DataSection) -> Path:
    if data.source is None:
        raise Refusal("the job names no calibration data. Pass --data with a text or JSON Lines file.")
    path = Path(data.source).expanduser().absolute()
    if not path.exists():
        raise Refusal(f"the data file {path} does not exist.")
    if not path.is_file() or path.suffix.lower() in _UNSUPPORTED_SUFFIXES:
        raise Refusal(f"{path} is not a supported data source. Give a plain text or JSON Lines file.")
    return path


def is_running_text(path: Path) -> bool:
    return path.suffix.lower() not in _JSON_SUFFIXES


def read_texts(data: DataSection, passage_characters: int) -> Iterator[str | list[int]]:
    """At least one of a JSON file's records, or of a text file's passages of about `passage_characters`."""
    path = data_path(data)
    if data.column and is_running_text(path):
        raise Refusal(f"data.column is set, but {path} is read as plain text. Name it .jsonl if it is JSON Lines.")
    found = False
    try:
        with path.open("rb") as raw:
            encoding = data.encoding or json.detect_encoding(raw.read(4))
        with path.open(encoding="utf-8-sig" if encoding == "utf-8" else encoding) as file:
            texts: Iterator[str | list[int]]
            if is_running_text(path):
                texts = _passages(file, path, passage_characters)
            else:
                texts = _column(_json_records(file, path), path, data.column)
            for text in texts:
                if text.strip() if isinstance(text, str) else text:
                    found = True
                    yield text
    except OSError as error:
        raise Refusal(f"cannot read the data file {path}: {error.strerror}.") from None
    except UnicodeError:
        raise Refusal(
            f"{path} is not {encoding} text. Save it as UTF-8, or name its encoding, as in --set data.encoding=cp1252."
        ) from None
    if not found:
        raise Refusal(f"the data file {path} is empty: it holds no text to calibrate on.")


def _passages(file: TextIO, path: Path, characters: int) -> Iterator[str]:
    held = ""
    while passage := file.read(characters):
        if "\0" in passage:
            raise Refusal(f"{path} holds binary data. Give a plain text or JSON Lines file.")
        if not passage.endswith("\n"):
            passage += file.readline(characters)
        if passage.strip():
            yield held
            held = passage
    # Editors differ in how they end a file.
    yield held.rstrip() + "\n"


def _json_records(file: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """(place, record), from JSON Lines or from one JSON array, whichever the file holds."""
    is_array = file.read(4096).lstrip().startswith("[")
    file.seek(0)
    if is_array:
        content = file.read(MAX_ARRAY_CHARACTERS + 1)
        if len(content) > MAX_ARRAY_CHARACTERS:
            raise Refusal(f"{path} is a JSON array of over {MAX_ARRAY_CHARACTERS:,} characters. Use JSON Lines.")
        for number, record in enumerate(_parse(content, path, 1), start=1):
            yield f"record {number}", record
        return
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_CHARACTERS + 1), ""), start=1):
        if len(line) > MAX_RECORD_CHARACTERS:
            raise Refusal(f"{path}, line {number}: a record may have {MAX_RECORD_CHARACTERS:,} characters at most.")
        if line.strip():
            yield f"line {number}", _parse(line.rstrip(), path, number)


def _parse(content: str, path: Path, starting_line: int) -> Any:
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise Refusal(f"{path}, line {starting_line + error.lineno - 1}: not valid JSON: {error.msg}.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path}, line {starting_line}: cannot read the record: {first_line(error)}.") from None


def _column(records: Iterator[tuple[str, Any]], path: Path, column: str | None) -> Iterator[str | list[int]]:
    for place, record in records:
        text = record
        if isinstance(record, dict):
            column = column or _choose_column(record, path)
            matches = [column] if column in record else [key for key in record if _same_name(key, column)]
            if not matches:
                raise Refusal(f"{path}, {place}: no field '{column}'. It has: {', '.join(record)[:200]}.")
            text = record[matches[0]]
        if text is None:
            continue
        if isinstance(text, list) and column == "input_ids" and all(type(id_) is int and id_ >= 0 for id_ in text):
            yield text
            continue
        if not isinstance(text, str):
            raise Refusal(f"{path}, {place}: expected text, found a value of type {type(text).__name__}.")
        # JSON can spell half of a surrogate pair, which no tokenizer takes.
        yield text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _same_name(key: str, column: str) -> bool:
    return key.strip().casefold() == column.strip().casefold()


def _choose_column(record: dict[str, Any], path: Path) -> str:
    for usual in ("text", "input_ids"):
        if any(_same_name(key, usual) for key in record):
            return usual
    candidates = [key for key, value in record.items() if isinstance(value, str)]
    # Beside other fields, a lone string is as likely to be an id as the text.
    if candidates and len(record) == 1:
        return candidates[0]
    if not candidates:
        raise Refusal(f"{path}: the records have no text field. They have: {', '.join(record)[:200]}.")
    raise Refusal(
        f"{path}: the records have no field 'text'. Choose from {', '.join(candidates)[:200]}, "
        f"as in --set data.column={candidates[-1][:40]}."
    )
