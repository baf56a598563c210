"""The small files through which one run's ranks, its launchers and `quantrun status` communicate.

A launcher gives its ranks a folder to start in. Once the job has locked its output folder, all switch to a run folder
in there, which every node sees. slurm/batch.sh reads and writes some of these files from the shell.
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

RUN_FOLDER_VARIABLE = "QUANTRUN_RUN_FOLDER"
SECONDS_BETWEEN_BEATS = 2
DEFAULT_MEMORY_ADVICE = "Lower engine.window"
# A rank on another host seems dead once its heartbeat is this old, which allows for clocks that differ a little.
_SILENT_SECONDS = 60
_RESERVED_BYTES = 2**17


class Ending(NamedTuple):
    """How a run ended. Success is code 0 with no message."""

    exit_code: int
    message: str


@dataclass(frozen=True)
class RankState:
    """One heartbeat of a rank: who it is, and what it was doing."""

    rank: int
    host: str
    pid: int
    # When the process started, which tells it from a later one with the same pid.
    born: float
    # When it wrote this heartbeat.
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
        """The message for a job that was stopped and could not save, because this rank did not respond."""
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
    """How far calibration has got, for `quantrun status`."""

    layers_done: int
    layers: int
    # When calibration is expected to end, as a Unix time.
    ends_at: float | None


Record = TypeVar("Record")
_RANK_STATE, _PROGRESS = TypeAdapter(RankState), TypeAdapter(Progress)


@dataclass(frozen=True)
class RunFolder:
    """One run's folder, with its heartbeats, progress, stop request and ending."""

    path: Path

    @classmethod
    def of_launcher(cls) -> "RunFolder | None":
        """Return the folder that this process's launcher named in the environment, if it did."""
        return cls(Path(os.environ[RUN_FOLDER_VARIABLE])) if RUN_FOLDER_VARIABLE in os.environ else None

    def current(self) -> "RunFolder":
        """Return the folder that the run has switched to, or this one if it has not switched."""
        moved = self.path / "moved"
        return RunFolder(moved.resolve()) if moved.exists() else self

    def move_to(self, shared: "RunFolder") -> None:
        """Leave a link to `shared`, which `current` follows. No files are moved."""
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
        """Reserve disk space for the ending, so that a run that fails on a full disk can still record why."""
        self.write("reserve", os.urandom(_RESERVED_BYTES // 2).hex())

    def note_ending(self, ending: Ending) -> bool:
        """Record how the run ended. Returns False if it has an ending already, as later ones follow from the first."""
        with suppress(OSError):
            (self.path / "reserve").unlink()
        draft = f".ending.{uuid.uuid4().hex}"
        if not self.write(draft, f"{ending.exit_code}\n{ending.message}\n"):
            return True
        try:
            (self.path / "ending").symlink_to(draft)
        except FileExistsError:
            (self.path / draft).unlink(missing_ok=True)
            return False
        except OSError:  # A file system without links.
            if self.ending():
                return False
            (self.path / draft).replace(self.path / "ending")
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
        """Return rank 0's state if it is running. On another host it must prove that with a new heartbeat."""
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
        """Return a file's text, or an empty string if it cannot be read."""
        try:
            return (self.path / name).read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def write(self, name: str, text: str) -> bool:
        """Write a file atomically but unsynced, and return whether that worked.

        A full disk must not end a job here, where it could not say why.
        """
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
