"""Where a checkpoint is put together, so that it appears whole and a stopped export can go on."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantrun.atomic import write_json
from quantrun.output import OutputFolder

# Of the record. A folder that was begun without one may hold any of the source's files, and is not continued.
_VERSION = 2


@dataclass(frozen=True)
class Staging:
    output: OutputFolder
    # The checkpoint's path within the output folder.
    name: str
    # Of all that decides its bytes. Files that were written under another stamp are not reused.
    stamp: str

    @property
    def destination(self) -> Path:
        return self.output.place(self.name)

    @property
    def folder(self) -> Path:
        return self.output.exports / f"{self.name.replace('/', '.')}.partial"

    @property
    def _record(self) -> Path:
        return self.folder.with_suffix(".json")

    def _recorded(self) -> dict[str, Any]:
        try:
            record = json.loads(self._record.read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and record.get("stamp") == self.stamp else {}

    def published(self) -> dict[str, Any] | None:
        """The report's entry, if this very checkpoint is in place."""
        return self._recorded().get("entry") if self.destination.exists() and not self.folder.exists() else None

    def open(self) -> Path:
        if self._recorded().get("version") != _VERSION:
            self.discard()
        self.folder.mkdir(parents=True, exist_ok=True)
        write_json(self._record, {"version": _VERSION, "stamp": self.stamp})
        return self.folder

    def discard(self) -> None:
        if self.folder.exists():
            shutil.rmtree(self.folder)

    def publish(self, entry: dict[str, Any]) -> None:
        write_json(self._record, {"version": _VERSION, "stamp": self.stamp, "entry": entry})
        self.output.put_in_place(self.name, self.folder)
