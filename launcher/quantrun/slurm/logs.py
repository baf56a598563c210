"""`quantrun logs`: a job's messages, or one rank's steps."""

import sys
import time
from pathlib import Path

from quantrun.errors import Refusal
from quantrun.output import OutputFolder
from quantrun.slurm.status import job_status, latest_runs, slurm_id_of

_POLLS_BETWEEN_QUESTIONS = 10


def show_logs(output: OutputFolder, rank: int | None, follow: bool) -> None:
    files = _files(output, rank)
    if not any(file.exists() for file in files) and not (follow and job_status(output).is_active):
        raise Refusal(f"there is no {files[0]}: the job is {job_status(output).state}.")
    shown, polls = dict.fromkeys(files, 0), 0
    while True:
        is_last = not follow or (polls % _POLLS_BETWEEN_QUESTIONS == 0 and not job_status(output).is_active)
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


def _files(output: OutputFolder, rank: int | None) -> list[Path]:
    of_slurm = [output.logs / f"{run.path.name}.log" for run in latest_runs(output) if slurm_id_of(run)]
    return of_slurm if of_slurm and rank is None else [output.logs / f"rank{rank or 0}.log"]
