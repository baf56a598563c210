"""The small files through which one run's ranks, its launchers and `quantrun status` hear of each other.

A launcher gives its ranks a folder of its own. Once the job holds its output folder, all move to one in there,
which every node sees. slurm/batch.sh reads and writes some of these files from the shell.
"""

import json
import os
import socket
import time
import uuid
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple, TypeVar

import psutil
from pydantic import TypeAdapter

from quantrun.store.files import write_unsynced

VARIABLE = "QUANTRUN_RUN_FOLDER"
SECONDS_BETWEEN_BEATS = 2
DEFAULT_MEMORY_ADVICE = "Lower engine.window"
# Long enough for the clocks of two nodes to differ a little.
_SILENT_SECONDS = 60
_RESERVED_BYTES = 2**17


class Ending(NamedTuple):
    exit_code: int
    message: str


@dataclass(frozen=True)
class RankState:
    rank: int
    host: str
    pid: int
    # When the process started, since pids are reused, and when it wrote this.
    born: float
    beat: float
    doing: str
    waits_for_others: bool
    idle_seconds: float
    done: bool
    memory_advice: str = DEFAULT_MEMORY_ADVICE

    def __str__(self) -> str:
        return f"rank {self.rank} on {self.host}"

    @property
    def why_nothing_was_saved(self) -> str:
        """The message of a stop that this rank's silence has cut short."""
        return (
            f"the job was stopped, and could not save because {self} stopped responding while {self.doing}. "
            "Run it again to continue from its finished layers."
        )

    @property
    def is_here(self) -> bool:
        return self.host == socket.gethostname()

    def seems_alive(self) -> bool:
        if not self.is_here:
            return not self.done and time.time() - self.beat < _SILENT_SECONDS
        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.born) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


@dataclass(frozen=True)
class Progress:
    layers_done: int
    layers: int
    # When calibration is expected to end, as a Unix time.
    ends_at: float | None


Record = TypeVar("Record")
_RANK_STATE, _PROGRESS = TypeAdapter(RankState), TypeAdapter(Progress)


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @classmethod
    def of_launcher(cls) -> "RunFolder | None":
        return cls(Path(os.environ[VARIABLE])) if VARIABLE in os.environ else None

    def current(self) -> "RunFolder":
        moved = self.path / "moved"
        return RunFolder(moved.resolve()) if moved.exists() else self

    def move_to(self, shared: "RunFolder") -> None:
        if self.path.resolve() != shared.path.resolve():
            with suppress(FileExistsError):
                (self.path / "moved").symlink_to(shared.path)

    def request_stop(self) -> None:
        self.write("stop", "")

    @property
    def stop_requested(self) -> bool:
        return (self.path / "stop").exists()

    def note_missed_accuracy(self) -> None:
        """Record that the run fails for its result's accuracy, which its exit code does not show."""
        self.write("missed-accuracy", "")

    @property
    def has_missed_accuracy(self) -> bool:
        return (self.path / "missed-accuracy").exists()

    def reserve_room(self) -> None:
        """For the ending, which a full disk may be the cause of."""
        self.write("reserve", os.urandom(_RESERVED_BYTES // 2).hex())

    def note_ending(self, ending: Ending) -> bool:
        """Only the first is kept, since the others follow from it. Returns False for those."""
        with suppress(OSError):
            (self.path / "reserve").unlink()
        own = f".ending.{uuid.uuid4().hex}"
        if not self.write(own, f"{ending.exit_code}\n{ending.message}\n"):
            return True
        try:
            (self.path / "ending").symlink_to(own)
        except FileExistsError:
            (self.path / own).unlink(missing_ok=True)
            return False
        except OSError:  # A file system without links.
            if self.ending():
                return False
            (self.path / own).replace(self.path / "ending")
        return True

    def ending(self) -> Ending | None:
        code, _, message = self.read("ending").partition("\n")
        return Ending(int(code), message.strip()) if code.isdecimal() else None

    def note_rank(self, state: RankState) -> bool:
        return self.write(f"rank{state.rank}.json", json.dumps(asdict(state)))

    def rank(self, number: int) -> RankState | None:
        return self._record(f"rank{number}.json", _RANK_STATE)

    def ranks(self) -> list[RankState]:
        states = (self._record(path.name, _RANK_STATE) for path in self.path.glob("rank*.json"))
        return sorted(filter(None, states), key=lambda state: state.rank)

    def note_progress(self, progress: Progress) -> None:
        self.write("progress.json", json.dumps(asdict(progress)))

    def progress(self) -> Progress | None:
        return self._record("progress.json", _PROGRESS)

    def running_rank(self) -> RankState | None:
        """Rank 0, if it is at work. One on another host must show that by beating again."""
        first = self.rank(0)
        if self.ending() or not first or not first.seems_alive():
            return None
        deadline = time.monotonic() + 3 * SECONDS_BETWEEN_BEATS
        while not first.is_here and self.rank(0) == first:
            if time.monotonic() > deadline:
                return None
            time.sleep(0.2)
        return first

    def read(self, name: str) -> str:
        try:
            return (self.path / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def write(self, name: str, text: str) -> bool:
        """Whole, but not synced. A full disk must not end a job here, where it could not say why."""
        try:
            write_unsynced(self.path / name, text.encode(errors="backslashreplace"))
        except OSError:
            return False
        return True

    def _record(self, name: str, adapter: TypeAdapter[Record]) -> Record | None:
        try:
            return adapter.validate_python(json.loads(self.read(name)))
        except ValueError:
            return None
