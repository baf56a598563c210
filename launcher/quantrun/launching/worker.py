"""Being one rank: running the job, and turning whatever stops it into one message."""

import os
import socket
import threading
import time
from functools import partial

from quantrun.activity import Activity
from quantrun.environment import StartedRanks, usable_gpus
from quantrun.errors import Refusal, RunFailure, UnexpectedFailure, first_line
from quantrun.job import Job
from quantrun.launching.status import StatusFolder
from quantrun.output import OutputFolder


def work(job: Job, place: StartedRanks) -> None:
    status = StatusFolder.of_launcher()
    if status:
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    gpus = usable_gpus(job.engine.device)
    if 0 < gpus < place.local_size:
        raise Refusal(
            f"{place.local_size} ranks were started on {socket.gethostname()}, which shows {gpus} GPUs. "
            f"Each rank needs its own: use --nproc-per-node {gpus}."
        )
    import torch

    from quantrun.run.steps import run_rank

    activity = Activity(partial(status.note_activity, place.rank) if status else None)
    try:
        run_rank(job, torch.device("cuda", place.local_rank) if gpus else torch.device("cpu"), activity)
    except Refusal:
        raise
    except Exception as error:
        failed = f"rank {place.rank} failed while {activity.current}"
        if isinstance(error, RunFailure):
            raise RunFailure(f"{failed}: {error}") from error
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise RunFailure(f"{failed}: out of memory. Lower engine.window or --batch-size, or raise --tp.") from error
        log_file = OutputFolder.of(job).logs / f"rank{place.rank}.log"
        details = f" (see {log_file})" if log_file.exists() else ""
        raise UnexpectedFailure(f"{failed}: {type(error).__name__}: {first_line(error)}{details}") from error


def _exit_with_parent(parent: int) -> None:
    """torchrun's ranks would outlive a launcher that is killed outright, and keep their GPUs."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)
