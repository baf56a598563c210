"""Recognizing what a file's records hold, and making an example of each."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from quantrun.config.job import DataSource
from quantrun.data.chats import Message, read_messages, turn, with_images, without_image_places, without_nulls
from quantrun.data.examples import Broken, Example, ImageSource, clean_text, plain_name
from quantrun.data.json_files import parse_json
from quantrun.data.locations import IMAGE_SUFFIXES
from quantrun.data.samples import Pictures
from quantrun.errors import Refusal

DEFAULT_IMAGE_PROMPT = "What does the image show?"
# The shapes, in the order in which they are tried. Each lists the fields that it needs, by all their possible names.
_SHAPES: dict[str, tuple[tuple[str, ...], ...]] = {
    "messages": (("messages",),),
    "sharegpt": (("conversations", "conversation"),),
    "alpaca": (("instruction",), ("output", "response")),
    "prompt_completion": (("prompt",), ("completion", "response")),
    "text": (("text", "sentence"),),
    "input_ids": (("input_ids",),),
}
_ALPACA_INPUTS = ("input", "context")
_IMAGE_FIELDS = ("image", "images", "image_url", "image_path", "file_name")
_KNOWN_FIELDS = {*_IMAGE_FIELDS, *(name for fields in _SHAPES.values() for names in fields for name in names)}
# The field name given to a record that is a bare value, such as a string, and not an object.
_WHOLE = ""
_LONGEST_NAME = 4096


def is_known_field(name: str, settings: DataSource) -> bool:
    """Whether `name` is a column that the settings name or, if they name none, a field of a known shape."""
    named = [plain_name(column) for column in (settings.column, settings.image_column) if column]
    return plain_name(name) in (named or _KNOWN_FIELDS)


def fields_of(record: Any) -> dict[str, Any]:
    """The record's fields by their normalized names. Where two names coincide, a filled field beats an empty one."""
    if not isinstance(record, dict):
        return {_WHOLE: record}
    fields = {plain_name(key): value for key, value in record.items()}
    if len(fields) < len(record):
        fields |= {plain_name(key): value for key, value in reversed(record.items()) if value not in (None, "")}
    return fields


@dataclass(frozen=True)
class Shape:
    """The kind of record that a file holds, and the fields to read of it."""

    name: str
    # The fields that are read, by their normalized names in this data file.
    fields: tuple[str, ...]
    image_field: str | None
    # Text fields beside the images that fit no known shape, and are not read.
    unused: tuple[str, ...] = ()

    def __str__(self) -> str:
        used = ", ".join(filter(None, [*self.fields, self.image_field]))
        return f"{self.name} ({used})" if used else self.name


def recognize(records: list[Any], settings: DataSource, takes_images: bool, source: str) -> Shape:
    """Find a file's shape from its first records and the settings. If none fits, the refusal lists the fields."""
    seen: dict[str, Any] = {}
    for fields in map(fields_of, records):
        seen |= {name: value for name, value in fields.items() if seen.get(name) in (None, "", [])}
    listed = ", ".join(seen)

    def named(key: str, column: str) -> str:
        if plain_name(column) not in seen:
            raise Refusal(f"{source} has no field {column!r:.60}, which data.{key} names. It has: {listed:.200}.")
        return plain_name(column)

    image = named("image_column", settings.image_column) if settings.image_column else None
    filled = {name: value for name, value in seen.items() if value not in (None, "", [])}
    image = image or _image_field(filled) or next((name for name in _IMAGE_FIELDS[:-1] if name in seen), None)
    if settings.column or _WHOLE in seen:
        column = named("column", settings.column) if settings.column else _WHOLE
        name = settings.shape or (
            "images"
            if column == image
            else _shape_of_value(seen[column] if column in ("text", _WHOLE) else _cell(seen[column]))
        )
        if len(_SHAPES.get(name, ())) > 1:
            raise Refusal(f"the shape {name} takes two fields by their names, so data.column cannot choose one.")
        return Shape(name, (), column) if name == "images" else Shape(name, (column,), image)
    # A shape whose fields are all empty comes after every other.
    for name, needs in sorted(_SHAPES.items(), key=lambda shape: filled.keys().isdisjoint(chain(*shape[1]))):
        found = tuple(
            next((alias for known in (filled, seen) for alias in names if alias in known), None) for names in needs
        )
        if all(found) and settings.shape in (None, name):
            optional = [alias for alias in _ALPACA_INPUTS if alias in seen and name == "alpaca"]
            return Shape(name, (*filter(None, found), *optional), image)
    texts = [name for name, value in seen.items() if isinstance(value, str) and name != image]
    if image and (settings.shape == "images" or (settings.shape is None and (takes_images or not texts))):
        return Shape("images", (), image, () if settings.shape else tuple(name for name in texts if " " in seen[name]))
    # Beside other fields, a lone string is as likely to be an id as the text.
    if texts and len(seen) == 1 and settings.shape in (None, "text"):
        return Shape("text", (texts[0],), None)
    lacks = f"the fields of the shape {settings.shape}" if settings.shape else "a shape that is known"
    candidates = [name for name, value in seen.items() if isinstance(value, str | list) and value]
    if not candidates:
        raise Refusal(f"{source}: the records have no text field. They have: {listed:.200}.")
    longest = max(candidates, key=lambda name: len(str(seen[name])))
    raise Refusal(
        f"{source}: the records do not have {lacks}. Choose from {', '.join(candidates):.200}, "
        f"as in --set data.column={longest:.40}."
    )


def _image_field(fields: dict[str, Any]) -> str | None:
    """The field that holds images, found by its name or else by its value.

    `file_name` counts only if its value looks like an image, since it may name any file.
    """
    by_name = (
        name
        for name in _IMAGE_FIELDS
        if fields.get(name) and (name != "file_name" or _is_image(fields[name], spaces=True))
    )
    by_value = (name for name, value in fields.items() if name not in _KNOWN_FIELDS and _is_image(value))
    return next(chain(by_name, by_value), None)


def _is_image(value: Any, spaces: bool = False) -> bool:
    """Whether the value, or a list's first item, looks like an image: a name, a data URI or a `datasets` image.

    A name may hold spaces only with `spaces`, so that a sentence that ends in a file's name is not taken for one.
    """
    value = value[0] if isinstance(value, list) and value else value
    if not isinstance(value, str):
        return isinstance(value, dict) and {"bytes", "path"} <= value.keys()
    is_name = len(value) < _LONGEST_NAME and (spaces or " " not in value)
    return value.startswith("data:image/") or (is_name and value.partition("?")[0].lower().endswith(IMAGE_SUFFIXES))


def _cell(value: Any) -> Any:
    """The list that a table's cell holds as JSON, or else the value as it is."""
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        with suppress(Refusal):
            return parse_json(value, "")
    return value


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and not fields_of(first).keys().isdisjoint(("role", "from"))


def _shape_of_value(value: Any) -> str:
    if _is_image(value) or (isinstance(value, dict) and {"bytes", "path"} & value.keys()):
        return "images"
    if isinstance(value, list) and value:
        return "messages" if isinstance(value[0], dict) else "input_ids" if type(value[0]) is int else "text"
    return "text"


@dataclass(frozen=True)
class Reading:
    """Makes examples of one file's records, once their shape is known."""

    shape: Shape
    # What relative image paths start from. None for a hub dataset, which must not name local files.
    folder: Path | None
    prompt: str
    # The most characters, or token ids, that are kept of a record.
    characters: int
    takes_images: bool
    # Whether a record's images may be in another field than the first records'.
    seeks_images: bool
    # Whether the records went through Arrow, as those of Parquet files and of datasets did.
    is_arrow: bool

    def example(self, record: Any, place: str) -> Example | None:
        """The record as an example, or None if it holds nothing. Raises Broken if it does not have the shape."""
        fields, shape = fields_of(record), self.shape
        if all(value is None for value in fields.values()):
            return None
        stored = fields.get(shape.image_field or "") if shape.image_field is not None else None
        if not stored and self.seeks_images:
            image_field = _image_field({name: value for name, value in fields.items() if name not in shape.fields})
            stored = None if image_field is None else fields[image_field]
        stored = _cell(stored)
        images = [image for image in (stored if isinstance(stored, list) else [stored]) if image]
        if shape.fields and shape.fields[0] not in fields and not images:
            raise Broken(f"no field '{shape.fields[0]}'. It has: {', '.join(fields):.200}")
        value = fields.get(shape.fields[0]) if shape.fields else None
        if shape.name == "input_ids":
            ids = _token_ids(_listed(value, place), _listed(fields.get("attention_mask"), place))
            return Example(place, ids[: self.characters], pictures=self._prepared(fields)) if ids else None
        if shape.name == "text" and not images:
            if isinstance(value, int | float) and value == value and shape.fields[0] == _WHOLE:
                raise Broken("expected a record, found a number")
            return Example(place, text[: self.characters]) if (text := clean_text(value)) else None
        if self.is_arrow:
            fields, value = without_nulls(fields), without_nulls(value)
        messages = self._messages(fields, value, place)
        if not messages or (shape.name == "images" and not images):
            return None
        messages, images = with_images(
            messages if self.takes_images else without_image_places(messages), images, self.characters
        )
        tools = _listed(fields.get("tools"), place) if shape.name not in ("text", "images", "alpaca") else None
        return Example(place, messages, tuple(map(self._image, images)), tools or None)

    def _messages(self, fields: dict[str, Any], value: Any, place: str) -> list[Message]:
        name = self.shape.name
        if name in ("text", "images"):  # Text beside an image describes it.
            return turn("user", self.prompt) + turn("assistant", value)
        if name in ("messages", "sharegpt"):
            said = read_messages(_listed(value, place))
        elif name == "alpaca":
            asked = (clean_text(part) for part in (value, *map(fields.get, _ALPACA_INPUTS)))
            said = turn("user", "\n\n".join(filter(None, asked))) + turn("assistant", self._answer(fields))
        else:
            assert name == "prompt_completion", f"the shape {name} needs a branch here"
            sides = {"user": value, "assistant": self._answer(fields)}
            sides |= {role: chat for role, side in sides.items() if is_chat(chat := _cell(side))}
            said = [
                message
                for role, side in sides.items()
                for message in (read_messages(side) if isinstance(side, list) else turn(role, side))
            ]
        return turn("system", fields.get("system")) + said if said and said[0]["role"] != "system" else said

    def _answer(self, fields: dict[str, Any]) -> Any:
        answers = map(fields.get, _SHAPES[self.shape.name][1])
        return next((answer for answer in answers if answer not in (None, "", [])), None)

    def _prepared(self, fields: dict[str, Any]) -> Pictures | None:
        """The record's already processed images, if it names a `pixel_file`."""
        if not fields.get("pixel_file"):
            return None
        file = self._image(fields["pixel_file"])
        if not isinstance(file, Path) or not file.is_file():
            raise Broken(f"its pixel_file {file!s:.200} does not exist")
        return Pictures((), {}, fields.get("image_grid_thw"), str(file))

    def _image(self, stored: Any) -> ImageSource:
        if isinstance(stored, dict):
            stored = stored.get("bytes") or stored.get("path") or stored.get("url")
        if isinstance(stored, bytes):
            return stored
        if not isinstance(stored, str):
            raise Broken(f"expected an image's path, URL or bytes, found a value of type {type(stored).__name__}")
        name = stored.strip().removeprefix("file://")
        if name.startswith("data:") or "://" in name or self.folder is None:
            return name
        # A path with only backslashes was written on Windows.
        return self.folder / (name.replace("\\", "/") if "/" not in name else name)


def _listed(value: Any, place: str) -> Any:
    """The value, parsed if it is text, since a table keeps a list as JSON in a cell. An empty value gives []."""
    return (parse_json(value, place) if value.strip() else []) if isinstance(value, str) else value or []


def _token_ids(ids: Any, mask: Any) -> list[int]:
    if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < 2**31 for token in ids):
        raise Broken("expected a list of token ids")
    if mask and (not isinstance(mask, list) or len(mask) != len(ids)):
        raise Broken("its attention_mask is not as long as its input_ids")
    return [token for token, is_real in zip(ids, mask, strict=True) if is_real] if mask else ids
