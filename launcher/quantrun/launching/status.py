"""The private folder through which ranks tell their launcher what they are doing and why they stopped."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from quantrun.errors import QuantrunError, Refusal, RunFailure, Stopped, UnexpectedFailure

_VARIABLE = "QUANTRUN_STATUS_DIR"
_KINDS = {kind.__name__: kind for kind in (Refusal, RunFailure, UnexpectedFailure, Stopped)}


@dataclass(frozen=True)
class StatusFolder:
    path: Path

    @classmethod
    def of_launcher(cls) -> "StatusFolder | None":
        return cls(Path(os.environ[_VARIABLE])) if _VARIABLE in os.environ else None

    def environment(self) -> dict[str, str]:
        return {_VARIABLE: str(self.path)}

    def note_activity(self, rank: int, doing: str) -> None:
        with suppress(OSError):  # Losing this only makes a later message less exact.
            (self.path / f"rank{rank}.activity").write_text(doing)

    def activity(self, rank: int) -> str:
        path = self.path / f"rank{rank}.activity"
        return (path.read_text() if path.exists() else "") or "starting"

    def note_failure(self, rank: int, error: QuantrunError) -> None:
        """Only the first is kept: the others follow from it."""
        own = self.path / f"rank{rank}.failure"
        own.write_text(json.dumps({"kind": type(error).__name__, "message": str(error)}))
        with suppress(FileExistsError):
            (self.path / "failure").symlink_to(own)

    def first_failure(self) -> QuantrunError | None:
        if not (self.path / "failure").exists():
            return None
        failure = json.loads((self.path / "failure").read_text())
        return _KINDS[failure["kind"]](failure["message"])
