"""What a record becomes, whatever file and shape it came from."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantrun.data.samples import Pictures

# A file, a URL or data URI, or an image file's bytes.
ImageSource = Path | str | bytes


@dataclass(frozen=True, slots=True)
class Example:
    # Its file and line.
    place: str
    # Text, token ids, or OpenAI's messages, whose content is text or a list of text and image parts.
    content: str | list[int] | list[dict[str, Any]]
    images: tuple[ImageSource, ...] = ()
    tools: list[Any] | None = None
    # A piece of running text, which goes on in the next.
    is_passage: bool = False
    # Of token ids whose images a processor has already prepared.
    pictures: Pictures | None = None


class ExactObject(dict[str, Any]):
    """An object that Arrow held as JSON text, so that its nulls are its own."""


class Unusable(Exception):
    """Of one sample. The message completes its place."""


class Broken(Exception):
    """Of a record that does not have its file's shape. The message completes its place."""


def clean_text(value: Any) -> str:
    """Without the spaces around it, and with Unix line ends."""
    return exact_text(value).strip().replace("\r\n", "\n")


def exact_text(value: Any) -> str:
    """A table's cell or a JSON value may be a number where it is meant as text."""
    if value is None or value != value:
        return ""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise Broken(f"expected text, found a value of type {type(value).__name__}")
    text = str(value)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def plain_name(name: str) -> str:
    return "_".join(str(name).replace("-", " ").replace("\ufeff", "").casefold().split())
