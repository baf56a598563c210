"""The output folder: who may write to it, and how results appear in it."""

import fcntl
import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from quantrun.errors import Refusal
from quantrun.job import FORMATS, Job

log = logging.getLogger(__name__)

_RESULT_NAMES = (*FORMATS, "report.json", "job.yaml")


@dataclass(frozen=True)
class OutputFolder:
    root: Path

    @classmethod
    def of(cls, job: Job) -> "OutputFolder":
        return cls(Path(job.output.dir).expanduser().absolute())

    @property
    def job_file(self) -> Path:
        return self.root / "job.yaml"

    @property
    def report(self) -> Path:
        return self.root / "report.json"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def journal(self) -> Path:
        return self.work / "journal"

    @property
    def _lock(self) -> Path:
        """Made before anything else, so it also marks the folder as ours."""
        return self.work / "quantrun.lock"

    @property
    def _replaced(self) -> Path:
        return self.work / "replaced"

    def check(self, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
        """Refuse a folder that cannot be written, or in which something would be lost."""
        existing = next(path for path in (self.root, *self.root.parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise Refusal(f"cannot write to {self.root}: {existing} is not a folder.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise Refusal(f"cannot write to {self.root}: no permission for {existing}.")
        for path in inputs:
            self._check_input_is_safe(path)
        if overwrite or not self.root.exists():
            return
        if not self._lock.exists():
            if others := sorted(path.name for path in self.root.iterdir()):
                raise Refusal(
                    f"the output folder {self.root} holds other work ({', '.join(others[:3])}). "
                    "Choose another, or pass --overwrite to write into it and replace files of the same name."
                )
        elif self.report.exists():
            raise Refusal(
                f"the output folder {self.root} holds a finished job. "
                "Choose another, or pass --overwrite to replace it."
            )

    def _check_input_is_safe(self, path: Path) -> None:
        own = [self.root / name for name in (*_RESULT_NAMES, "work")]
        resolved = path.resolve()
        if resolved == self.root.resolve() or any(resolved.is_relative_to(entry.resolve()) for entry in own):
            raise Refusal(f"writing to {self.root} would change the job's own input {path}. Choose another folder.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The kernel frees the lock when its holder dies."""
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise Refusal(f"cannot write to {self.root}: {error.strerror}.") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another job is running in {self.root}. Choose another folder.") from None
            except OSError as error:
                log.warning("Cannot lock %s (%s), so start no other job in it.", self.root, error.strerror)
            yield

    def set_results_aside(self) -> None:
        """Keep earlier results until the new ones are whole, but not where they could be taken for them."""
        for name in _RESULT_NAMES:
            self._set_aside(name)

    def _set_aside(self, name: str) -> None:
        if os.path.lexists(self.root / name):
            self._replaced.mkdir(exist_ok=True)
            shutil.rmtree(self._replaced / name, ignore_errors=True)
            (self.root / name).replace(self._replaced / name)

    def discard_replaced(self) -> None:
        shutil.rmtree(self._replaced, ignore_errors=True)

    @contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """An empty folder that becomes `root/name` by one rename, if the block ends without an error."""
        staging = self.work / f"{name}.partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            self._set_aside(name)
            staging.rename(self.root / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
