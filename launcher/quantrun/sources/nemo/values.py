"""Megatron's settings of a model as a file gives them, each checked as it is read."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal
from quantrun.sources.nemo.graph import Call

# For each setting that changes what a layer computes, the values that a family has. The first is the default.
Required = Mapping[str, tuple[Any, ...]]
UNSET = (None, False)


@dataclass(frozen=True)
class Settings:
    # With the defaults of their class.
    values: dict[str, Any]
    path: Path

    def require(self, required: Required) -> None:
        for key, allowed in required.items():
            value = self.values.get(key, allowed[0])
            if (value := value.name if isinstance(value, Call) else value) not in allowed:
                raise Refusal(f"{self.path} sets {key} to {_shown(value)}, which no supported family has.")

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
