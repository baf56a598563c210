"""The kinds of value that settings take, how each is read and checked, and the versions of quantrun's files."""

import codecs
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    WithJsonSchema,
)
from pydantic_core import CoreSchema, core_schema

from quantrun import __version__
from quantrun.config.names import FORMAT_NAMES
from quantrun.errors import Refusal, holds_secret, suggest
from quantrun.quant.algorithms import ALGORITHMS

MAX_RANKS = 65_536
# The version of each kind of file that this release reads and writes.
VERSIONS = {"job file": 1, "cluster profile": 1, "journal": 2, "report": 1}
_Item = TypeVar("_Item")


@dataclass(frozen=True, eq=False)
class OneOf:
    """An annotation that limits a string to the names in a table, which the JSON Schema lists too."""

    noun: str
    table: Collection[str]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_after_validator_function(self._check, handler(source))

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return {"enum": list(self.table)}

    def _check(self, name: str) -> str:
        if name not in self.table:
            raise ValueError(f"there is no such {self.noun}. {suggest(name, self.table)}")
        return name


def _printable(text: str) -> str:
    if any(unicodedata.category(character) in ("Cc", "Cs") for character in text):
        raise ValueError("it holds a control character")
    if holds_secret(text):
        raise ValueError("it holds a token or password, which would be written down. Keep those in the environment")
    return text


def _known_home(path: str) -> str:
    try:
        Path(path).expanduser()
    except RuntimeError:
        raise ValueError("it starts with ~ and no known user") from None
    return path


def _valid_pattern(pattern: str) -> str:
    try:
        re.compile(pattern.removeprefix("re:") if pattern.startswith("re:") else "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is not a regular expression: {error}") from None
    return pattern


def _valid_group_size(size: int | str) -> int | str:
    if size in ("channel", "-1", -1):
        return "channel"
    if not re.fullmatch("[1-9][0-9]{0,8}", str(size)):
        raise ValueError("it should be a positive whole number, or 'channel'")
    return int(size)


def as_fraction(value: Any) -> Any:
    """Turn a percentage such as "99%" into 0.99, and leave anything else as it is."""
    found = re.fullmatch(r"(\d{1,3}(?:\.\d+)?) *%", value.strip()) if isinstance(value, str) else None
    return float(found[1]) / 100 if found else value


def known_encoding(name: str) -> str:
    """Check a text encoding's name, and return Python's canonical name for it."""
    try:
        b"a".decode(name, "ignore")
    except LookupError:
        raise ValueError("there is no such text encoding") from None
    return codecs.lookup(name).name


def _with_unit(duration: Any) -> Any:
    """Normalize a duration such as "10 min" to "10m".

    The unit is required, since a bare number would be minutes to some and seconds to others.
    """
    parts = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) *(s|m|min|h)", str(duration).strip().lower())
    if not parts or not float(parts[1]):
        raise ValueError("it should be a time with its unit, such as 90s, 10m or 1h")
    return f"{parts[1]}{parts[2][0]}"


def valid_increase(increase: Any) -> Any:
    """Check and normalize a limit on the increase of perplexity: a percentage such as "2%", or points."""
    parts = re.fullmatch(r"(\d*\.?\d+(?:e-?\d{1,2})?) *(%?)", str(increase).strip().lower()[:40])
    if not parts or not float(parts[1]):
        raise ValueError("it should be a positive share such as 2%, or points of perplexity such as 0.5")
    return parts[1] + parts[2]


def _lower_case(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def comma_separated(value: Any) -> Any:
    """Split a list that is given as `a,b`. A regular expression keeps its commas."""
    if not isinstance(value, str | list | tuple):
        return value
    items: list[Any] = []
    for item in [value] if isinstance(value, str) else value:
        splits = isinstance(item, str) and not item.startswith("re:")
        items += [part.strip() for part in item.split(",")] if splits else [item]
    return items


def _without_repeats(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


AnyCase = BeforeValidator(_lower_case)
Count = Annotated[int, Field(ge=1, le=2**24)]
RankCount = Annotated[int, Field(ge=1, le=MAX_RANKS)]
Minutes = Annotated[float, Field(gt=0, le=2**24)]
Text = Annotated[str, Field(min_length=1, max_length=4096), AfterValidator(_printable)]
PathText = Annotated[Text, AfterValidator(_known_home)]
Duration = Annotated[str, BeforeValidator(_with_unit), WithJsonSchema({"type": "string", "pattern": "(s|m|min|h)$"})]
Bits = Annotated[int, Field(ge=2, le=8)]
GroupSize = Annotated[
    Any,
    AnyCase,
    AfterValidator(_valid_group_size),
    WithJsonSchema({"anyOf": [{"type": "integer", "minimum": 1}, {"enum": ["channel", -1]}]}),
]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], AnyCase]
AlgorithmName = Annotated[str, AnyCase, OneOf("algorithm", ALGORITHMS)]
FormatName = Annotated[str, AnyCase, OneOf("format", FORMAT_NAMES)]
Pattern = Annotated[Text, AfterValidator(_valid_pattern)]
ListOf = Annotated[tuple[_Item, ...], BeforeValidator(comma_separated), AfterValidator(_without_repeats)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


def check_version(found: Any, kind: str, place: object) -> None:
    """Refuse a file of this `kind` if its version is not the one that this release reads."""
    if str(found).removesuffix(".0") != str(VERSIONS[kind]):
        raise Refusal(
            f"{place} is a {kind} of version {found!s:.20}, and quantrun {__version__} reads version {VERSIONS[kind]}. "
            "Use the release that wrote it, or a later one."
        )


def without_header(settings: dict[str, Any], kind: str, place: object) -> dict[str, Any]:
    """Check the file's version, and drop `version` and `$schema`, which describe the file and set nothing.

    A file without a version has version 1.
    """
    check_version(1 if settings.get("version") is None else settings["version"], kind, place)
    return {key: value for key, value in settings.items() if key not in ("version", "$schema")}
