"""`quantrun logs`: a job's messages, or one rank's steps."""

import sys
import time
from pathlib import Path

from quantrun.errors import Refusal
from quantrun.slurm.index import NamedJob
from quantrun.slurm.status import job_status, runs_of, slurm_id_of

_POLLS_BETWEEN_QUESTIONS = 10


def show_logs(job: NamedJob, rank: int | None, follow: bool) -> None:
    files = _files(job, rank)
    if not any(file.exists() for file in files) and not (follow and job_status(*job).is_active):
        raise Refusal(f"there is no {files[0]}: the job is {job_status(*job).state}.")
    shown, polls = dict.fromkeys(files, 0), 0
    while True:
        is_last = not follow or (polls % _POLLS_BETWEEN_QUESTIONS == 0 and not job_status(*job).is_active)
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


def _files(job: NamedJob, rank: int | None) -> list[Path]:
    logs = job.output.logs
    of_slurm = [logs / f"{run.path.name}.log" for run in runs_of(*job) if slurm_id_of(run)]
    if rank is not None or not of_slurm:
        return [logs / f"rank{rank or 0}.log"]
    # What went wrong before the script had its own log is in Slurm's.
    ended_early = not of_slurm[0].exists() and job_status(*job).state == "failed"
    return [logs / "slurm.out"] if ended_early else of_slurm
