"""The output folder: who may write to it, and how results appear in it."""

import fcntl
import logging
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from quantrun.atomic import write_text
from quantrun.errors import Refusal
from quantrun.job import FORMATS, Job

log = logging.getLogger(__name__)

_JOB_HEADER = "# The resolved job. quantrun wrote this file, and rewrites it on each run in this folder.\n"
_CHECKPOINT_NAME = re.compile(rf"(\w+/)?({'|'.join(FORMATS)})")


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
    def _checkpoint_list(self) -> Path:
        return self.work / "checkpoints.txt"

    @property
    def replaced(self) -> Path:
        return self.work / "replaced"

    def check(self, overwrite: bool) -> None:
        """Refuse a folder that cannot be written, or in which something would be lost."""
        existing = next(path for path in (self.root, *self.root.parents) if os.path.lexists(path))
        if not existing.is_dir():
            raise Refusal(f"cannot write to {self.root}: {existing} is not a folder.")
        if not os.access(existing, os.W_OK | os.X_OK):
            raise Refusal(f"cannot write to {self.root}: no permission for {existing}.")
        if self.job_file.exists() and not self.job_file.read_bytes().startswith(_JOB_HEADER.encode()):
            raise Refusal(
                f"the output folder holds other work: {self.job_file}, which the resolved job would replace. "
                "Choose another folder, or rename that file."
            )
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

    def check_spares(self, inputs: Iterable[Path], checkpoints: Iterable[str]) -> None:
        """Refuse to write over what the job reads."""
        own = [(self.root / name).resolve() for name in (*self._result_names(checkpoints), "work")]
        for path in inputs:
            if path.resolve() == self.root.resolve() or any(map(path.resolve().is_relative_to, own)):
                raise Refusal(f"writing to {self.root} would change the job's own input {path}. Choose another folder.")

    def _result_names(self, checkpoints: Iterable[str]) -> list[str]:
        """What this job writes, and what the one before it wrote. Nothing else in the folder is ever touched."""
        earlier = self._checkpoint_list.read_text().split() if self._checkpoint_list.exists() else []
        names = [name for name in (*checkpoints, *earlier) if _CHECKPOINT_NAME.fullmatch(name)]
        return [*dict.fromkeys(names), self.report.name, self.job_file.name]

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

    def claim(self, checkpoints: Collection[str], set_aside: bool) -> None:
        """Earlier results are kept until the new ones are whole, but not where they could be taken for them."""
        if set_aside:
            for name in self._result_names(checkpoints):
                self._set_aside(name)
        write_text(self._checkpoint_list, "\n".join(checkpoints))
        self.logs.mkdir(exist_ok=True)

    def save_job(self, text: str) -> None:
        write_text(self.job_file, _JOB_HEADER + text)

    def _set_aside(self, name: str) -> None:
        old, kept = self.root / name, self.replaced / name
        if os.path.lexists(old):
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(kept, ignore_errors=True)
            old.replace(kept)
            with suppress(OSError):  # An algorithm's folder goes with its last checkpoint.
                old.parent.rmdir()

    def discard_replaced(self) -> None:
        shutil.rmtree(self.replaced, ignore_errors=True)

    @contextmanager
    def publishing(self, name: str) -> Iterator[Path]:
        """An empty folder that becomes `root/name` by one rename, if the block ends without an error."""
        staging = self.work / "checkpoint.partial"
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir()
        try:
            yield staging
            self._set_aside(name)
            (self.root / name).parent.mkdir(exist_ok=True)
            staging.rename(self.root / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
