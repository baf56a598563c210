"""The check's results: on the console, and in a JSON file that is whole after every check."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal, first_line
from quantrun.store.files import read_json_object, write_json

_PROBLEMS_SHOWN = 5


class Skipped(Exception):
    """A part or a check that this machine cannot run. That is no failure."""


@dataclass
class Check:
    name: str
    problems: list[str] = field(default_factory=list)
    figures: dict[str, Any] = field(default_factory=dict)
    skipped: str | None = None

    @property
    def status(self) -> str:
        return "failed" if self.problems else "skipped" if self.skipped else "passed"


@contextmanager
def catching(check: Check) -> Iterator[Check]:
    """Turn an exception in the block into a failed check, or for Skipped a skipped one."""
    try:
        yield check
    except Skipped as reason:
        check.skipped = str(reason)
    except Exception as error:
        traceback.print_exc()
        check.problems.append(f"{type(error).__name__}: {first_line(error)}")


class Results:
    """Prints and saves each check. Parts that an earlier run left in the file stay there until they are run again."""

    def __init__(self, file: Path, machine: dict[str, Any]) -> None:
        self.failures = 0
        self._file, self._machine = file, machine
        earlier = read_json_object(file) if file.exists() else {"gpu_check": {}}
        if [*earlier] != ["gpu_check"]:
            raise Refusal(f"{file} holds no results of this check. Name another file with --results.")
        self._parts: dict[str, dict[str, Any]] = earlier["gpu_check"]
        self._part: dict[str, Any] = {}

    @contextmanager
    def part(self, name: str) -> Iterator[None]:
        """Record the checks of the block as one part. Its status stays "unfinished" if the process is killed."""
        print(f"\n{name}")
        self._part = self._parts[name] = {"status": "unfinished", "machine": self._machine, "checks": []}
        self._save()
        started = time.monotonic()
        with catching(whole := Check("The part as a whole")):
            yield
        if whole.status != "passed":
            self.add(whole)
        statuses = {check["status"] for check in self._part["checks"]}
        status = next((status for status in ("failed", "passed") if status in statuses), "skipped")
        self._part.update(status=status, seconds=round(time.monotonic() - started, 1))
        self._save()

    @contextmanager
    def check(self, name: str) -> Iterator[Check]:
        with catching(Check(name)) as check:
            yield check
        self.add(check)

    def add(self, check: Check) -> None:
        self.failures += check.status == "failed"
        self._part["checks"].append({"status": check.status, **asdict(check)})
        self._save()
        details = [*check.problems[:_PROBLEMS_SHOWN], check.skipped, _describe(check.figures)]
        label = "FAILED" if check.problems else check.status
        print(f"{label:<8}{check.name}", *filter(None, details), sep="\n          ")

    def _save(self) -> None:
        write_json(self._file, {"gpu_check": self._parts})


def _describe(figures: dict[str, Any]) -> str:
    return ", ".join(
        f"{name} ({_describe(value)})" if isinstance(value, dict) else f"{name} {value}"
        for name, value in figures.items()
    )
