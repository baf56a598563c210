"""Reading a source from start to end, as examples. Imports no torch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

from quantrun.config.job import DataSource
from quantrun.data.examples import Broken, Example, plain_name
from quantrun.data.hub_datasets import dataset_rows, parse_split
from quantrun.data.json_files import json_records, looks_like_json
from quantrun.data.locations import IMAGE_SUFFIXES, JSON_SUFFIXES, TABLE_SUFFIXES, Location, suffix_of
from quantrun.data.record_shapes import (
    DEFAULT_IMAGE_PROMPT,
    Reading,
    Shape,
    fields_of,
    is_chat,
    is_known_field,
    recognize,
)
from quantrun.data.tables import parquet_rows, table_rows
from quantrun.data.text_files import bounded_lines, first_bytes, opened_text, passages
from quantrun.errors import Refusal

# A first guess, for sizing passages.
CHARACTERS_PER_TOKEN = 4
# A record is cut to this many characters per wanted token before it is kept or tokenized.
_MOST_CHARACTERS_PER_TOKEN = 64
_RECORDS_TO_RECOGNIZE = 32
RUNNING_TEXT = "running text"


@dataclass
class SourceReader:
    """Reads one data source as examples, and notes what it found for the report."""

    location: Location
    # The most tokens in a sample.
    tokens: int
    takes_images: bool
    # What reading found. The dicts are ordered sets. `shapes` and `counts` start afresh with each call of `examples`.
    shapes: dict[str, None] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    ignored_images: dict[str, None] = field(default_factory=dict)
    unused_texts: dict[str, None] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return str(self.location.settings.source)

    def examples(self) -> Iterator[Example]:
        """Yield the source's examples from its start. A source that has none is refused."""
        self.shapes, self.counts = {}, Counter()
        for example in self._all():
            self.counts["records"] += 1
            yield example
        if not self.counts["records"]:
            where = " in that part" if self.location.settings.split else ""
            raise Refusal(f"the data in {self.name} is empty: it holds no text to calibrate on{where}.")

    def _all(self) -> Iterator[Example]:
        location = self.location
        if location.kind != "files":
            folder = None if location.kind == "hub" else Path(self.name).expanduser().absolute()
            yield from self._shaped(dataset_rows(location), self.name, "row", folder, is_arrow=True)
            return
        for _, part in parse_split(location.settings.split):
            yield from islice(chain.from_iterable(map(self._of_file, location.files)), *part.bounds(None))

    def _of_file(self, path: Path) -> Iterator[Example]:
        settings, suffix = self.location.settings, suffix_of(path)
        if suffix in IMAGE_SUFFIXES:
            shape = Shape("images", (), "image")
            self.shapes["images"] = None
            return filter(None, [self._reading(shape, path.parent, False).example({"image": str(path)}, str(path))])
        if suffix == ".parquet" or first_bytes(path).startswith(b"PAR1\x15"):
            return self._shaped(parquet_rows(path), str(path), "row", path.parent, is_arrow=True)
        if suffix in JSON_SUFFIXES or looks_like_json(path, settings.encoding):
            return self._shaped(json_records(path, settings.encoding), str(path), "line", path.parent)
        if suffix in TABLE_SUFFIXES or settings.column:
            rows = table_rows(
                path, settings.encoding, lambda name: is_known_field(name, settings), bool(settings.column)
            )
            return self._shaped(rows, str(path), "line", path.parent)
        if settings.shape not in (None, "text") or settings.image_column:
            raise Refusal(f"{path} is read as plain text, which has no fields. Name it .jsonl or .csv if it is such.")
        return self._of_text(path)

    def _of_text(self, path: Path) -> Iterator[Example]:
        is_running = self.location.settings.packing is not False
        self.shapes[RUNNING_TEXT if is_running else "lines of text"] = None
        with opened_text(path, self.location.settings.encoding) as file:
            if is_running:
                texts = passages(file, path, self.tokens * CHARACTERS_PER_TOKEN)
                yield from (Example(str(path), text, is_passage=True) for text in texts if text.strip())
                return
            for number, line in enumerate(map(str.strip, bounded_lines(file, path)), start=1):
                if line:
                    yield Example(f"{path}, line {number}", line[: self.tokens * _MOST_CHARACTERS_PER_TOKEN])

    def _reading(self, shape: Shape, folder: Path | None, is_arrow: bool) -> Reading:
        if shape.name == "images" and not self.takes_images:
            raise Refusal(f"{self.name} holds images, and the model takes none. Give text, or name its data.column.")
        prompt = self.location.settings.prompt or DEFAULT_IMAGE_PROMPT
        seeks_images = self.takes_images and not self.location.settings.image_column
        characters = self.tokens * _MOST_CHARACTERS_PER_TOKEN
        return Reading(shape, folder, prompt, characters, self.takes_images, seeks_images, is_arrow)

    def _shaped(
        self, rows: Iterator[tuple[int, Any]], name: str, unit: str, folder: Path | None, is_arrow: bool = False
    ) -> Iterator[Example]:
        """Recognize the shape of the first rows, and yield an example for each row that holds something.

        `unit` is what the rows' numbers count, for messages: "line" or "row".
        """
        rows = (row for row in rows if row[1] not in (None, {}))
        first, settings = list(islice(rows, _RECORDS_TO_RECOGNIZE)), self.location.settings
        if len(first) == 1 and (wrapped := self._wrapping_field(fields := fields_of(first[0][1]))):
            rows, unit = enumerate(fields[wrapped], start=1), "record"
            first = list(islice(rows, _RECORDS_TO_RECOGNIZE))
            if plain_name(settings.column or "") == wrapped:
                settings = settings.model_copy(update={"column": None})
        if not first:
            return
        reading = self._recognized([record for _, record in first], settings, name, folder, is_arrow)
        for number, record in chain(first, rows):
            place = f"{name}, {unit} {number}"
            try:
                example = reading.example(record, place)
                # In a table that mixes shapes, every record has every field and fills only those of its shape.
                if not example and isinstance(record, dict) and any(record.values()):
                    with suppress(Refusal):
                        example = self._recognized([record], settings, name, folder, is_arrow).example(record, place)
            except Broken as error:
                raise Refusal(f"{place}: {error}.") from None
            if example:
                yield example
            else:
                self.counts["empty"] += 1

    def _recognized(
        self, records: list[Any], settings: DataSource, name: str, folder: Path | None, is_arrow: bool
    ) -> Reading:
        shape = recognize(records, settings, self.takes_images, name)
        if shape.image_field and shape.name != "images" and not self.takes_images:
            self.ignored_images[shape.image_field] = None
            shape = Shape(shape.name, shape.fields, None)
        reading = self._reading(shape, folder, is_arrow)
        self.shapes[str(shape)] = None
        self.unused_texts |= dict.fromkeys(shape.unused)
        return reading

    def _wrapping_field(self, fields: dict[str, Any]) -> str | None:
        """The field that holds the records of a file that is one object, such as {"version": 1, "data": [...]}.

        None if the object is itself a record, or if several fields could hold them.
        """
        settings = self.location.settings
        lists = [
            name
            for name, value in fields.items()
            if name and isinstance(value, list) and value and isinstance(value[0], dict | str) and not is_chat(value)
        ]
        if (named := plain_name(settings.column or "")) in lists:
            return named
        # A list of strings beside a list of records describes those. A list of tools or images is part of one record.
        lists = [name for name in lists if isinstance(fields[name][0], dict)] or lists
        lists = [name for name in lists if name not in ("tools", "image", "images")]
        others = fields.keys() - lists
        is_record = any(is_known_field(name, naming) for name in others for naming in (settings, DataSource()))
        return lists[0] if len(lists) == 1 and not is_record else None
