"""Finding a job by its Slurm id or output folder, and showing its logs."""

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from quantrun.errors import Refusal
from quantrun.slurm.status import job_status, runs_of, slurm_id_of
from quantrun.store.folder import OutputFolder

SLURM_ID = re.compile(r"\d+(_\d+)?")
_POLLS_BETWEEN_STATUS_CHECKS = 10


class NamedJob(NamedTuple):
    """A job that the user named on the command line."""

    output: OutputFolder
    # None means the folder's latest run.
    slurm_id: str | None


def remember(slurm_id: str, output: OutputFolder) -> None:
    """Record a submitted job's output folder, so that commands can take its Slurm id instead."""
    with suppress(OSError):  # The job can still be named by its folder.
        _records_folder().mkdir(parents=True, exist_ok=True)
        (_records_folder() / slurm_id).write_text(str(output.root), encoding="utf-8")


def find_jobs(name: str) -> list[NamedJob]:
    """Return the jobs that `name` stands for: an output folder, or else the id of a job, an array or an array task."""
    if not SLURM_ID.fullmatch(name) or Path(name).exists():
        return [NamedJob(OutputFolder.existing(Path(name)), None)]
    entries = [
        *_records_folder().glob(name),
        *sorted(_records_folder().glob(f"{name}_*"), key=lambda path: (len(path.name), path)),
    ]
    if not entries:
        raise Refusal(f"'quantrun submit' has no record of a job {name}. Give the job's output folder.")
    return [NamedJob(OutputFolder.existing(Path(entry.read_text(encoding="utf-8"))), entry.name) for entry in entries]


def show_logs(job: NamedJob, rank: int | None, follow: bool) -> None:
    """Print the job's Slurm logs, or one rank's log. With `follow`, go on until the job ends."""
    files = _log_files(job, rank)
    if not any(file.exists() for file in files) and not (follow and job_status(*job).is_active):
        raise Refusal(f"there is no {files[0]}: the job is {job_status(*job).state}.")
    shown, polls = dict.fromkeys(files, 0), 0
    while True:
        is_last = not follow or (polls % _POLLS_BETWEEN_STATUS_CHECKS == 0 and not job_status(*job).is_active)
        for file in filter(Path.exists, files):
            with file.open("rb") as opened:
                opened.seek(shown[file])
                while chunk := opened.read(2**20):
                    shown[file] += sys.stdout.buffer.write(chunk)
        sys.stdout.buffer.flush()
        if is_last:
            return
        polls += 1
        time.sleep(0.5)


def _records_folder() -> Path:
    """Return the user's folder that has a file for each submitted job id, holding that job's output folder."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state") / "quantrun" / "jobs"


def _log_files(job: NamedJob, rank: int | None) -> list[Path]:
    logs = job.output.logs
    slurm_logs = [logs / f"{run.path.name}.log" for run in runs_of(*job) if slurm_id_of(run)]
    if rank is not None or not slurm_logs:
        return [logs / f"rank{rank or 0}.log"]
    # A failure from before the batch script opened its log is in Slurm's output file.
    ended_early = not slurm_logs[0].exists() and job_status(*job).state == "failed"
    return [logs / "slurm.out"] if ended_early else slurm_logs
