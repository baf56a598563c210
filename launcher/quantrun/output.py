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
from typing import Any

from quantrun.atomic import write_json, write_text
from quantrun.errors import Refusal
from quantrun.formats import FORMATS
from quantrun.inventory import added_files
from quantrun.job import Job
from quantrun.output_paths import OutputPaths
from quantrun.run_folder import RunFolder

log = logging.getLogger(__name__)

_JOB_HEADER = "# The resolved job. quantrun wrote this file, and rewrites it on each run in this folder.\n"
_TUNED_HEADER = (
    "# The job that tuning found. quantrun wrote this file, and removes it when this folder is overwritten.\n"
)
_CHECKPOINT_NAME = re.compile(rf"(\w+/)?({'|'.join(FORMATS)})")


def _writable_ancestor(folder: Path) -> Path:
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise Refusal(f"cannot write to {folder}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise Refusal(f"cannot write to {folder}: no permission for {existing}.")
    return existing


@dataclass(frozen=True)
class OutputFolder(OutputPaths):
    @classmethod
    def of(cls, job: Job) -> "OutputFolder":
        return cls(Path(job.output.dir).expanduser().absolute()).publishing_as(job)

    def publishing_as(self, job: Job) -> "OutputFolder":
        given = job.output.checkpoint_dir
        return OutputFolder(self.root, (job.output.formats[0], Path(given).expanduser().resolve()) if given else None)

    def holds(self, name: str) -> bool:
        """People make an export path beforehand."""
        place = self.place(name)
        return any(place.iterdir()) if place.is_dir() and place != self.root / name else place.exists()

    @classmethod
    def existing(cls, path: Path) -> "OutputFolder":
        output = cls(path.expanduser().absolute())
        if not output.is_ours:
            hint = f" Give {output.root.parent}." if cls(output.root.parent).is_ours else ""
            raise Refusal(f"{output.root} is not the output folder of a job.{hint}")
        return output

    def latest_run(self) -> RunFolder | None:
        name = RunFolder(self.runs).read("latest").strip()
        return RunFolder(self.runs / name) if re.fullmatch(r"[\w-]+", name) else None

    def begin_run(self, name: str) -> RunFolder:
        (self.runs / name).mkdir(parents=True, exist_ok=True)
        write_text(self.runs / "latest", name)
        return RunFolder(self.runs / name)

    @property
    def is_ours(self) -> bool:
        return self._lock.exists()

    def check(self, overwrite: bool) -> None:
        """Refuse a folder that cannot be written, or in which something would be lost."""
        self.check_elsewhere(overwrite)
        _writable_ancestor(self.root)
        if self.job_file.exists() and not self.job_file.read_bytes().startswith(_JOB_HEADER.encode()):
            raise Refusal(
                f"the output folder holds other work: {self.job_file}, which the resolved job would replace. "
                "Choose another folder, or rename that file."
            )
        if overwrite:
            self.check_nothing_added(self._with_earlier(self.elsewhere[:1] if self.elsewhere else ()))
        if overwrite or not self.root.exists():
            return
        if not self.is_ours:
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

    def check_elsewhere(self, overwrite: bool) -> None:
        """That folder is replaced as a whole, so it may hold nothing but an earlier checkpoint."""
        if not self.elsewhere:
            return
        name, place = self.elsewhere
        devices = {_writable_ancestor(path).stat().st_dev for path in (place, place.parent, self.root)}
        if len(devices) > 1:
            raise Refusal(
                f"a checkpoint appears by renaming, so {place} must be on the file system of {self.root}, and cannot "
                "be a mount point. Choose a folder inside of one."
            )
        if any(path.is_relative_to(place) for path in (self.root.resolve(), Path.cwd())):
            raise Refusal(f"{place} holds the output folder or the working directory. Choose a new folder.")
        if place.is_relative_to(self.root.resolve()):
            raise Refusal(f"{place} is inside the output folder. Leave out output.checkpoint_dir.")
        if not self.holds(name):
            return
        if added_files(place) is None:
            raise Refusal(f"{place} holds other work, which quantrun never replaces. Choose a new or empty folder.")
        if not overwrite and (not self.is_ours or self.report.exists()):
            raise Refusal(f"{place} holds a checkpoint. Choose another folder, or pass --overwrite to replace it.")

    def check_nothing_added(self, checkpoints: Iterable[str]) -> None:
        """Such as an engine that was built in a checkpoint's folder."""
        for place in map(self.place, checkpoints):
            if added := added_files(place):
                raise Refusal(
                    f"replacing {place} would remove {', '.join(added):.200}, which quantrun did not write. "
                    "Move that, or choose another folder."
                )

    def check_spares(self, inputs: Iterable[Path], checkpoints: Iterable[str]) -> None:
        """Refuse to write over what the job reads."""
        own = [self.place(name).resolve() for name in (*self._result_names(checkpoints), "work")]
        for path in inputs:
            if path.resolve() == self.root.resolve() or any(map(path.resolve().is_relative_to, own)):
                raise Refusal(f"writing to {self.root} would change the job's own input {path}. Choose another folder.")

    def _result_names(self, checkpoints: Iterable[str]) -> list[str]:
        """What this job writes, and what the one before it wrote. Nothing else in the folder is ever touched."""
        files = [self.report, self.page, self.job_file, *[self.tuned_job] * self._wrote_tuned_job]
        return [*self._with_earlier(checkpoints), *(file.name for file in files)]

    @property
    def _wrote_tuned_job(self) -> bool:
        return self.tuned_job.is_file() and self.tuned_job.read_bytes().startswith(_TUNED_HEADER.encode())

    def _with_earlier(self, checkpoints: Iterable[str]) -> list[str]:
        earlier = self._checkpoint_list.read_text().split() if self._checkpoint_list.exists() else []
        return [name for name in dict.fromkeys((*checkpoints, *earlier)) if _CHECKPOINT_NAME.fullmatch(name)]

    @contextmanager
    def locked(self, own: RunFolder | None = None) -> Iterator[None]:
        """Keep out all runs but `own`. The kernel frees the lock when its holder dies."""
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
            # Some cluster file systems lock only within a node.
            latest = self.latest_run()
            if latest and latest != own and (other := latest.running_rank()) and not other.is_here:
                raise Refusal(f"another job is running in {self.root}, on {other.host}. Choose another folder.")
            yield

    def mark(self) -> None:
        """Files in a folder that was never locked would count as someone else's work."""
        with self.locked():
            pass

    def claim(self, checkpoints: Collection[str], set_aside: bool) -> None:
        """Earlier results are kept until the new ones are whole, but not where they could be taken for them."""
        if set_aside:
            for name in self._result_names(checkpoints):
                self.set_aside(name)
            self._checkpoint_list.unlink(missing_ok=True)
            shutil.rmtree(self.exports, ignore_errors=True)
        # They hold the verdict of a run that may have had other limits.
        for stale in (self.report_draft, self.page, self.held_out):
            stale.unlink(missing_ok=True)
        self.add_checkpoints(checkpoints)

    def published(self) -> list[str]:
        return [name for name in self._with_earlier(()) if self.holds(name)]

    def add_checkpoints(self, checkpoints: Iterable[str]) -> None:
        write_text(self._checkpoint_list, "\n".join(self._with_earlier(checkpoints)))

    def save_job(self, text: str) -> None:
        write_text(self.job_file, _JOB_HEADER + text)

    def check_can_tune(self) -> None:
        if self.tuned_job.exists() and not self._wrote_tuned_job:
            raise Refusal(f"tuning would replace {self.tuned_job}, which quantrun did not write. Rename that file.")

    def save_tuned_job(self, text: str) -> None:
        write_text(self.tuned_job, _TUNED_HEADER + text)

    def set_aside(self, name: str) -> None:
        old, kept = self.place(name), self.replaced / name
        if os.path.lexists(old):
            kept.parent.mkdir(parents=True, exist_ok=True)
            shutil.rmtree(kept, ignore_errors=True)
            old.replace(kept)
            with suppress(OSError):  # An algorithm's folder goes with its last checkpoint.
                (self.root / name).parent.rmdir()

    def finish(self, report: dict[str, Any]) -> None:
        write_json(self.report, report)
        self.report_draft.unlink(missing_ok=True)
        shutil.rmtree(self.replaced, ignore_errors=True)

    def remove_other_copies(self, in_use: Path) -> None:
        """Of models that earlier jobs were given in memory."""
        for copy in self.root.iterdir():
            if copy != in_use and re.fullmatch("source-[0-9a-f]{12}", copy.name):
                shutil.rmtree(copy, ignore_errors=True)

    def clean(self) -> int:
        """Remove what only a further export needs. Returns the bytes that this frees."""
        with self.locked():
            if not self.report.exists():
                raise Refusal(
                    f"the job in {self.root} is not finished, and its journal is all that it has done so far."
                )
            # The journal moves first, so that a clean that is stopped leaves none that looks whole.
            self.exports.mkdir(exist_ok=True)
            if self.journal.exists():
                self.journal.rename(self.exports / "journal")
            if self.samples.exists():
                self.samples.rename(self.exports / self.samples.name)
            freed = sum(path.lstat().st_size for path in self.exports.rglob("*") if not path.is_dir())
            shutil.rmtree(self.exports)
        return freed
