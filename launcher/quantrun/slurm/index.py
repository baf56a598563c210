"""Finding a job's output folder by the Slurm id that `submit` printed."""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantrun.errors import Refusal
from quantrun.output import OutputFolder

SLURM_ID = re.compile(r"\d+(_\d+)?")


class NamedJob(NamedTuple):
    output: OutputFolder
    # None means the folder's latest run.
    slurm_id: str | None


def _folder() -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "quantrun" / "jobs"


def remember(slurm_id: str, output: OutputFolder) -> None:
    with suppress(OSError):  # The folder's own name still works.
        _folder().mkdir(parents=True, exist_ok=True)
        (_folder() / slurm_id).write_text(str(output.root), encoding="utf-8")


def find_jobs(name: str) -> list[NamedJob]:
    """`name` is a folder or, if there is none, the id of a job, an array or one of its tasks."""
    if not SLURM_ID.fullmatch(name) or Path(name).exists():
        return [NamedJob(OutputFolder.existing(Path(name)), None)]
    entries = [*_folder().glob(name), *sorted(_folder().glob(f"{name}_*"), key=lambda path: (len(path.name), path))]
    if not entries:
        raise Refusal(f"'quantrun submit' has no record of a job {name}. Give the job's output folder.")
    return [NamedJob(OutputFolder.existing(Path(entry.read_text(encoding="utf-8"))), entry.name) for entry in entries]
