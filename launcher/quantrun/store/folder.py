"""The output folder: who may write to it, and how results appear in it."""

import fcntl
import json
import logging
import os
import re
import uuid
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantrun.config.job import Job
from quantrun.config.names import FORMAT_NAMES
from quantrun.errors import Refusal
from quantrun.store.files import read_json_object, write_json, write_text
from quantrun.store.inventory import digest_of, foreign_files, remove_checkpoint, remove_copy, remove_named
from quantrun.store.paths import EXPORT_FILES, JOURNAL_FILES, OutputPaths
from quantrun.store.run_folder import RunFolder

log = logging.getLogger(__name__)

_JOB_HEADER = "# The resolved job. quantrun wrote this file, and rewrites it on each run in this folder.\n"
_TUNED_HEADER = (
    "# The job that tuning found. quantrun wrote this file, and removes it when this folder is overwritten.\n"
)
# By file name, the text that shows that quantrun wrote a file, though it may have been edited since.
_MARKS = {
    "job.yaml": re.compile(re.escape(_JOB_HEADER.encode())),
    "tuned.yaml": re.compile(re.escape(_TUNED_HEADER.encode())),
    "report.json": re.compile(rb'.*"versions": {\s*"quantrun": ', re.DOTALL),
    "report.html": re.compile(rb".*\nby quantrun \d", re.DOTALL),
}
_CHECKPOINT_NAME = re.compile(rf"(\w+/)?({'|'.join(FORMAT_NAMES)})")


@dataclass(frozen=True)
class OutputFolder(OutputPaths):
    """A job's output folder. It replaces or removes only what quantrun wrote and nobody has changed since."""

    @classmethod
    def of(cls, job: Job) -> "OutputFolder":
        return cls(Path(job.output.dir).expanduser().absolute()).publishing_as(job)

    def publishing_as(self, job: Job) -> "OutputFolder":
        """Return this folder with the job's `output.checkpoint_dir`, if it has one, as its checkpoint's place."""
        given = job.output.checkpoint_dir
        return OutputFolder(self.root, (job.output.formats[0], Path(given).expanduser().resolve()) if given else None)

    def holds(self, name: str) -> bool:
        """Whether anything is in a checkpoint's place. An empty folder does not count: people make one beforehand."""
        place = self.place(name)
        return any(place.iterdir()) if place.is_dir() and not place.is_symlink() else os.path.lexists(place)

    @classmethod
    def existing(cls, path: Path) -> "OutputFolder":
        """Return the output folder at `path`. Refuses a folder that no job has used."""
        output = cls(path.expanduser().absolute())
        if not output.is_ours:
            hint = f" Give {output.root.parent}." if cls(output.root.parent).is_ours else ""
            raise Refusal(f"{output.root} is not the output folder of a job.{hint}")
        return output

    def latest_run(self) -> RunFolder | None:
        name = RunFolder(self.runs).read("latest").strip()
        return RunFolder(self.runs / name) if re.fullmatch(r"[\w-]+", name) else None

    def begin_run(self, name: str) -> RunFolder:
        """Create a run's folder, and record that run as the latest."""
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
        if os.path.lexists(self.job_file) and not _has_mark(self.job_file):
            raise Refusal(
                f"the output folder holds other work: {self.job_file}, which the resolved job would replace. "
                "Choose another folder, or rename that file."
            )
        if overwrite and not self.is_ours and not _has_mark(self.job_file):
            for path in (*self.work.glob("*"), *self.logs.glob("rank*.log"), *self.logs.glob("export.log")):
                raise Refusal(f"{path} is where quantrun would write, and is not its own. Choose another folder.")
        if overwrite:
            self.check_replaceable(self._with_earlier(self.elsewhere[:1] if self.elsewhere else ()))
            for file in filter(os.path.lexists, (self.report, self.page, *[self.tuned_job] * self._wrote_tuned_job)):
                if not self._is_as_written(file):
                    how = "has been edited" if _has_mark(file) else "quantrun did not write"
                    raise Refusal(f"the job would replace {file}, which {how}. Move it, or choose another folder.")
        if overwrite or not self.root.exists():
            return
        if not self.is_ours:
            if others := sorted(path.name for path in self.root.iterdir()):
                raise Refusal(
                    f"the output folder {self.root} holds other work ({', '.join(others[:3])}). "
                    "Choose another, or pass --overwrite to write beside it."
                )
        elif self.report.exists():
            raise Refusal(
                f"the output folder {self.root} holds a finished job. "
                "Choose another, or pass --overwrite to replace it."
            )

    def check_elsewhere(self, overwrite: bool) -> None:
        """Refuse an `output.checkpoint_dir` that a checkpoint cannot safely be renamed to.

        That folder is replaced as a whole, so it may hold nothing but an earlier checkpoint.
        """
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
        if foreign_files(place) is None:
            raise Refusal(f"{place} holds other work, which quantrun never replaces. Choose a new or empty folder.")
        if not overwrite and (not self.is_ours or self.report.exists()):
            raise Refusal(f"{place} holds a checkpoint. Choose another folder, or pass --overwrite to replace it.")

    def check_replaceable(self, checkpoints: Iterable[str]) -> None:
        """Refuse if these checkpoints' places hold anything not as quantrun wrote it, such as an engine built there."""
        for name in checkpoints:
            place = self.place(name)
            _writable_ancestor(place.parent)
            foreign = foreign_files(place, self._finished_at(name)) if self.holds(name) else []
            if foreign is None:
                raise Refusal(
                    f"{place} is in the way, and quantrun did not write it. Move it, or choose another folder."
                )
            if foreign:
                raise Refusal(
                    f"replacing {place} would remove {', '.join(foreign):.200}, which quantrun did not write or which "
                    "has changed since. Move that or the whole checkpoint, or choose another folder."
                )

    def check_inputs_are_safe(self, inputs: Iterable[Path], checkpoints: Iterable[str]) -> None:
        """Refuse to write over what the job reads, also through a link in a folder that it reads."""
        results = [*self._with_earlier(checkpoints), *(file.name for file in self._reports_and_job_files), "work"]
        places = [self.place(name).resolve() for name in results]
        for path in inputs:
            links = [entry for entry in path.iterdir() if entry.is_symlink()] if path.is_dir() else []
            # Only links to files count. A link to the results folder, beside a model's files, is not an input.
            for read in (path, *filter(Path.is_file, links)):
                if read.resolve() == self.root.resolve() or any(map(read.resolve().is_relative_to, places)):
                    raise Refusal(
                        f"writing to {self.root} would change the job's own input {read}. Choose another folder."
                    )

    @property
    def _reports_and_job_files(self) -> list[Path]:
        return [self.report, self.page, self.job_file, *[self.tuned_job] * self._wrote_tuned_job]

    @property
    def _wrote_tuned_job(self) -> bool:
        return _has_mark(self.tuned_job)

    def _with_earlier(self, checkpoints: Iterable[str]) -> list[str]:
        """Return these checkpoint names, followed by those that earlier runs have listed in this folder."""
        named = filter(_CHECKPOINT_NAME.fullmatch, checkpoints)
        return list(dict.fromkeys((*named, *_names_in(self._checkpoint_list), *self.superseded)))

    @property
    def superseded(self) -> list[str]:
        """An earlier job's checkpoints that are still there, and that --overwrite has allowed this one to replace."""
        listed = self._superseded().items()
        return [name for name, where in listed if where == self._outside(name) and self.holds(name)]

    def _superseded(self) -> dict[str, str | None]:
        """Map each superseded checkpoint's name to its place if that is outside this folder, or else to None.

        The place is stored because another export may give the same name another place.
        """
        listed = read_json_object(self._superseded_list) if self._superseded_list.exists() else {}
        return {name: where for name, where in listed.items() if _CHECKPOINT_NAME.fullmatch(name)}

    def _outside(self, name: str) -> str | None:
        return None if self.place(name) == self.root / name else str(self.place(name))

    def _record(self) -> dict[str, Any]:
        """Return the digests of the reports and job files, by file name.

        A folder of the first release has no digests, so `finished_at` gives its report's modification time instead.
        """
        if self._digests.exists():
            return read_json_object(self._digests)
        return {"finished_at": self.report.stat().st_mtime_ns if self.report.exists() else None}

    def _finished_at(self, name: str) -> int | None:
        """Return when a job of the first release finished here, if one did and this checkpoint is listed here."""
        return self._record()["finished_at"] if name in self._with_earlier(()) else None

    def _is_as_written(self, file: Path) -> bool:
        if not _has_mark(file):
            return False
        if file.name in (record := self._record()):
            return digest_of(file.read_bytes()) in record[file.name]
        return not record["finished_at"] or file.stat().st_mtime_ns <= record["finished_at"]

    def _keep_if_edited(self, file: Path) -> None:
        """Rename a file that is not as quantrun wrote it, so that it is not lost.

        People edit the job file between runs, and a job that is already running cannot refuse.
        """
        if os.path.lexists(file) and not self._is_as_written(file):
            kept = file.rename(file.with_stem(f"{file.stem}.edited-{uuid.uuid4().hex[:6]}"))
            log.warning("%s is not as quantrun wrote it, so it is kept as %s.", file, kept.name)

    def write(self, file: Path, text: str) -> None:
        """Write one of the reports or job files, and record its digest."""
        self._keep_if_edited(file)
        # The new digest is written first, beside the old, so the file is recognised after a kill between the writes.
        before = [digest_of(file.read_bytes())] if file.exists() else []
        write_json(self._digests, self._record() | {file.name: [*before, digest_of(text.encode())]})
        write_text(file, text)

    @contextmanager
    def locked(self, this_run: RunFolder | None = None) -> Iterator[None]:
        """Lock the folder, or refuse if a run other than `this_run` is using it.

        The kernel frees the lock when its holder dies.
        """
        try:
            self.work.mkdir(parents=True, exist_ok=True)
            lock = self._lock.open("a")
        except OSError as error:
            raise Refusal(f"cannot write to {self.root}: {error.strerror}.") from None
        with lock:
            is_locked = True
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Refusal(f"another job is running in {self.root}. Choose another folder.") from None
            except OSError as error:
                log.warning("Cannot lock %s (%s), so only heartbeats keep other jobs out.", self.root, error.strerror)
                is_locked = False
            # Some cluster file systems lock only within a node.
            latest = self.latest_run()
            if latest and latest != this_run and (other := latest.running_rank()) and not (other.is_here and is_locked):
                raise Refusal(f"another job is running in {self.root}, on {other.host}. Choose another folder.")
            yield

    def mark(self) -> None:
        """Mark the folder as quantrun's by creating its lock file. Its files would otherwise count as other work."""
        with self.locked():
            pass

    def claim(self, checkpoints: Collection[str], starts_again: bool) -> None:
        """Prepare the folder for a run that will write `checkpoints`.

        With `starts_again`, an earlier job's reports and job files are set aside. Its checkpoints stay until the new
        ones are whole.
        """
        write_json(self._digests, self._record())
        if starts_again:
            earlier = filter(self.holds, self._with_earlier(checkpoints))
            write_json(self._superseded_list, {name: self._outside(name) for name in earlier})
            # Only a finished job's files are kept. Any already in `replaced` belong to the checkpoints in place.
            is_finished = self.report.exists()
            for file in self._reports_and_job_files:
                self._keep_if_edited(file)
                if file.exists() and is_finished:
                    self.replaced.mkdir(exist_ok=True)
                    file.replace(self.replaced / file.name)
                file.unlink(missing_ok=True)
            self._checkpoint_list.unlink(missing_ok=True)
            remove_named(self.exports, EXPORT_FILES)
        # These files hold the verdict of a run that may have had other accuracy limits.
        self._keep_if_edited(self.page)
        for stale in (self.report_draft, self.page, self.held_out):
            stale.unlink(missing_ok=True)
        self.add_checkpoints(checkpoints)

    def published(self) -> list[str]:
        """Return the names of the listed checkpoints that are in place, this job's or an earlier one's."""
        return [name for name in self._with_earlier(()) if self.holds(name)]

    def add_checkpoints(self, checkpoints: Iterable[str]) -> None:
        """Add names to the list of the checkpoints that belong to this folder."""
        write_text(self._checkpoint_list, "\n".join(dict.fromkeys((*checkpoints, *_names_in(self._checkpoint_list)))))

    def save_job(self, text: str) -> None:
        self.write(self.job_file, _JOB_HEADER + text)

    def check_can_tune(self) -> None:
        if os.path.lexists(self.tuned_job) and not self._wrote_tuned_job:
            raise Refusal(f"tuning would replace {self.tuned_job}, which quantrun did not write. Rename that file.")

    def save_tuned_job(self, text: str) -> None:
        self.write(self.tuned_job, _TUNED_HEADER + text)

    def put_in_place(self, name: str, staged: Path) -> None:
        """Rename a whole checkpoint to its place, and remove the one that was there."""
        # Something may have been put there since the job began.
        self.check_replaceable([name])
        old = self._set_aside(name)
        if name in (superseded := self._superseded()):
            write_json(self._superseded_list, {other: where for other, where in superseded.items() if other != name})
        self.place(name).parent.mkdir(parents=True, exist_ok=True)
        staged.rename(self.place(name))
        remove_checkpoint(old)
        with suppress(OSError):
            self.replaced.rmdir()

    def _set_aside(self, name: str) -> Path:
        """Move a checkpoint into `replaced` by one rename, so that it is never half there, and return its new path."""
        old = self.replaced / uuid.uuid4().hex
        if self.holds(name):
            self.replaced.mkdir(exist_ok=True)
            self.place(name).rename(old)
        return old

    def finish(self, report: dict[str, Any], checkpoints: Collection[str]) -> None:
        """Write the report that marks the job as finished, and remove what is left of the job that it replaces."""
        for name in (name for name in self.superseded if name not in checkpoints):
            if foreign_files(self.place(name), self._finished_at(name)) != []:
                log.warning("%s is an earlier job's, and stays because it has been changed.", self.place(name))
                continue
            self._set_aside(name)
            with suppress(OSError):  # An algorithm's folder goes with its last checkpoint.
                (self.root / name).parent.rmdir()
        self._superseded_list.unlink(missing_ok=True)
        self.write(self.report, json.dumps(report, indent=2) + "\n")
        self.report_draft.unlink(missing_ok=True)
        for card in [*self.replaced.glob("*/README.md"), *self.replaced.glob("*/*/README.md")]:
            remove_checkpoint(card.parent)
            with suppress(OSError):
                card.parent.parent.rmdir()
        remove_named(self.replaced, re.compile("|".join(map(re.escape, _MARKS))))

    def remove_other_copies(self, in_use: Path) -> None:
        """Remove the stored copies of models that earlier jobs were given in memory, except `in_use`."""
        for copy in self.root.iterdir():
            if copy != in_use and re.fullmatch("source-[0-9a-f]{12}", copy.name):
                remove_copy(copy)

    def clean(self) -> int:
        """Remove what only a further export needs. Returns the bytes that this frees."""
        with self.locked():
            if not self.report.exists():
                raise Refusal(
                    f"the job in {self.root} is not finished, and its journal is all that it has done so far."
                )
            # The manifest goes first, so that a clean that is stopped leaves no journal that looks whole.
            freed = remove_named(self.journal, re.compile(r"manifest\.json")) + remove_named(
                self.journal, JOURNAL_FILES
            )
            freed += remove_named(self.work, re.compile(re.escape(self.samples.name)))
            return freed + remove_named(self.exports, EXPORT_FILES)


def _writable_ancestor(folder: Path) -> Path:
    """Return `folder` or its nearest ancestor that exists. Refuses if that is not a writable folder."""
    existing = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    if not existing.is_dir():
        raise Refusal(f"cannot write to {folder}: {existing} is not a folder.")
    if not os.access(existing, os.W_OK | os.X_OK):
        raise Refusal(f"cannot write to {folder}: no permission for {existing}.")
    return existing


def _has_mark(file: Path) -> bool:
    return file.is_file() and not file.is_symlink() and bool(_MARKS[file.name].match(file.read_bytes()))


def _names_in(listing: Path) -> list[str]:
    return [
        name for name in (listing.read_text().split() if listing.exists() else ()) if _CHECKPOINT_NAME.fullmatch(name)
    ]
