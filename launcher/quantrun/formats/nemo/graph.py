"""Reading NeMo's io.json and Megatron-Bridge's run_config.yaml into plain values.

Both describe a model as Python calls. No call is made.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from quantrun.errors import Refusal, first_line
from quantrun.store.files import read_json_object

MAX_DESCRIPTION_BYTES = 2**25
_ATTRIBUTE = re.compile(r"Attr\(name='(\w+)'\)")

# For each setting that changes what a layer computes, the values that a model type has. The first is the default.
Required = Mapping[str, tuple[Any, ...]]
UNSET = (None, False)


@dataclass(frozen=True)
class Call:
    """A call of a Python class or function, as data."""

    # A dotted name. One that is only referred to, such as a dtype, has no arguments.
    target: str
    arguments: dict[str, Any]

    @property
    def name(self) -> str:
        return self.target.rpartition(".")[2]


def _check_size(path: Path) -> None:
    if path.stat().st_size > MAX_DESCRIPTION_BYTES:
        raise Refusal(f"{path} is over {MAX_DESCRIPTION_BYTES // 2**20} MiB, too large for a model's description.")


def read_nemo_model(path: Path) -> Call:
    """Return the `model` of NeMo's io.json, which is a Fiddle graph. The trainer beside it is not looked at."""
    _check_size(path)
    graph, done = read_json_object(path), dict[str, Any]()

    def node(value: dict[str, Any]) -> dict[str, Any]:
        found: dict[str, Any] = graph["objects"][value["key"]] if value["type"] == "ref" else value
        return found

    def attributes(value: dict[str, Any]) -> dict[str, Any]:
        return {named[1]: item for key, item in node(value)["items"] if (named := _ATTRIBUTE.fullmatch(key))}

    def plain(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if value["type"] == "leaf":
            return value["value"]
        if value["type"] == "pyref":
            return Call(f"{value['module']}.{value['name']}", {})
        if value["type"] == "ref":
            if value["key"] not in done:
                done[value["key"]] = plain(node(value))
            return done[value["key"]]
        if value["type"]["name"] in ("Config", "Partial"):
            called = plain(attributes(value["metadata"])["fn_or_cls"])
            return Call(called.target, {name: plain(item) for name, item in attributes(value).items()})
        if value["type"]["name"] in ("list", "tuple"):
            return [plain(item) for _, item in value["items"]]
        return Call(plain(value["type"]).target, {})

    try:
        root = attributes(graph["root"])
        model = plain(root.get("model", graph["root"]))
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else first_line(error)
        raise Refusal(f"{path} is not a NeMo context: {reason:.200}.") from None
    if not isinstance(model, Call):
        raise Refusal(f"{path} is not a NeMo context: it holds no model.")
    return model


def read_run_config(path: Path) -> dict[str, Any]:
    """Return the sections of Megatron-Bridge's run_config.yaml."""
    _check_size(path)
    done: dict[int, Any] = {}

    def plain(value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if id(value) not in done:  # Nested YAML aliases can repeat a mapping exponentially often.
            arguments = {key: plain(item) for key, item in value.items()}
            done[id(value)] = Call(str(value["_target_"]), arguments) if "_target_" in value else arguments
        return done[id(value)]

    try:
        sections = plain(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise Refusal(f"{path} is not plain YAML: {first_line(error):.200}.") from None
    return arguments_of(sections)


def arguments_of(section: Any) -> dict[str, Any]:
    """Return a call's arguments, a mapping as it is, and an empty mapping for anything else."""
    return section.arguments if isinstance(section, Call) else section if isinstance(section, dict) else {}


@dataclass(frozen=True)
class Settings:
    """A model's Megatron settings, with checked access. Refusals name `path`, the file that they come from."""

    # They include the defaults of the config class.
    values: dict[str, Any]
    path: Path

    def require(self, required: Required) -> None:
        for key, allowed in required.items():
            value = self.values.get(key, allowed[0])
            if (value := value.name if isinstance(value, Call) else value) not in allowed:
                raise Refusal(f"{self.path} sets {key} to {_shown(value)}, which no supported model type has.")

    def number(self, key: str, default: float | None = None, kinds: tuple[type, ...] = (int, float)) -> Any:
        value = default if self.values.get(key) is None else self.values[key]
        if type(value) not in kinds or not 0 < value < math.inf:  # type: ignore[operator]
            raise Refusal(f"{self.path}: '{key}' must be a positive number, not {_shown(value)}.")
        return value

    def count(self, key: str, default: int | None = None) -> int:
        whole: int = self.number(key, default, (int,))
        return whole


def _shown(value: Any) -> str:
    return f"{value!r:.60}" if isinstance(value, str | int | float | None) else f"a {type(value).__name__.lower()}"
