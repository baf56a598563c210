"""The form that every record is converted to, whatever file and shape it came from, and helpers for its text."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantrun.data.samples import Pictures

# A file, a URL or data URI, or an image file's bytes.
ImageSource = Path | str | bytes


@dataclass(frozen=True, slots=True)
class Example:
    """One record or passage of the data, before it is tokenized."""

    # Where it is from, for messages: its file, and any line or row.
    place: str
    # Text, token ids, or OpenAI's messages, whose content is text or a list of text and image parts.
    content: str | list[int] | list[dict[str, Any]]
    images: tuple[ImageSource, ...] = ()
    tools: list[Any] | None = None
    # Whether it is a piece of running text, which continues in the next example.
    is_passage: bool = False
    # Set where `content` is token ids whose images a processor has already prepared.
    pictures: Pictures | None = None


class ExactObject(dict[str, Any]):
    """An object that Arrow held as JSON text, so its nulls are real and not filled in by Arrow."""


class Unusable(Exception):
    """One sample cannot be used, and is skipped. The message is shown after the sample's place."""


class Broken(Exception):
    """A record does not have its file's shape, so the data is refused. The message is shown after its place."""


def clean_text(value: Any) -> str:
    """The value as text, without the spaces around it and with Unix line ends."""
    return exact_text(value).strip().replace("\r\n", "\n")


def exact_text(value: Any) -> str:
    """The value as text, with its spaces. Null and NaN give "".

    Numbers are accepted, since a table's cell or a JSON value may be a number where it is meant as text.
    """
    if value is None or value != value:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise Broken(f"expected text, found a value of type {type(value).__name__}")
    text = str(value)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_name(name: str) -> str:
    """Normalize a field's name, so that letter case, spaces, hyphens and a byte order mark do not matter."""
    return "_".join(str(name).replace("-", " ").replace("\ufeff", "").casefold().split())
