"""Being one rank: running the job, and turning whatever stops it into one message."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from quantrun.activity import Activity
from quantrun.environment import StartedRanks, allocator_variables, first_gpu, usable_gpus, without_collecting
from quantrun.errors import AccuracyMissed, QuantrunError, Refusal, RunFailure, Stopped, first_line
from quantrun.job import Job
from quantrun.launching.errand import Errand
from quantrun.launching.watch import Watch
from quantrun.output import OutputFolder
from quantrun.run_folder import RunFolder
from quantrun.units import counted

if TYPE_CHECKING:
    import torch

# By the first word of what the rank was doing.
_MEMORY_ADVICE = {
    "loading": "Lower engine.window, or raise --tp",
    "running": "Lower --batch-size or engine.window, or raise --tp",
    "embedding": "Lower engine.boundary_memory",
    "restoring": "Lower engine.boundary_memory",
    "evaluating": "Lower --batch-size or engine.window, or pass --no-eval",
    "preparing": "Lower --samples",
    "exporting": "Finish with quantrun export, which needs less",
    "verifying": "Finish with quantrun export, which needs less",
}


def memory_advice(doing: str) -> str:
    return _MEMORY_ADVICE.get(doing.partition(" ")[0], "Lower engine.window")


def work(job: Job, errand: Errand, place: StartedRanks) -> None:
    os.environ.update(allocator_variables())
    activity = Activity(RunFolder.of_launcher())
    watch = Watch(activity, place, job.parallel.timeout_minutes)
    watch.start()
    try:
        _run(job, errand, place, activity, watch)
    except QuantrunError as error:
        watch.end(error)
    watch.finish()


def _run(job: Job, errand: Errand, place: StartedRanks, activity: Activity, watch: Watch) -> None:
    with without_collecting():
        device = device_of(job, place)
        watch.on_gpu = device.type == "cuda"
        # Every rank builds a model, for which transformers would import this later.
        import transformers.modeling_utils  # noqa: F401

        from quantrun.engine.collectives import follows_from_a_peer

    try:
        with explaining_failures(job, place, activity):
            errand.run(job, device, activity)
    except RunFailure as failure:
        if follows_from_a_peer(failure):
            watch.end_with_the_cause(failure)
        raise


def device_of(job: Job, place: StartedRanks) -> "torch.device":
    gpus = usable_gpus(job.engine.device)
    if 0 < gpus < place.local_size:
        raise Refusal(
            f"{place.local_size} ranks were started on {socket.gethostname()}, which shows {counted(gpus, 'GPU')}. "
            f"Each rank needs its own: use --nproc-per-node {gpus}."
        )
    import torch

    return torch.device("cuda", first_gpu() + place.local_rank) if gpus else torch.device("cpu")


@contextmanager
def explaining_failures(job: Job, place: StartedRanks, activity: Activity) -> Iterator[None]:
    import torch

    try:
        yield
    except (AccuracyMissed, Refusal, Stopped):
        raise
    except Exception as error:
        failed = f"rank {place.rank} on {socket.gethostname()} failed while {activity.current}"
        if isinstance(error, RunFailure):
            raise RunFailure(f"{failed}: {error}") from error
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
            raise RunFailure(f"{failed}: out of memory. {memory_advice(activity.current)}.") from error
        log_file = OutputFolder.of(job).logs / f"rank{place.rank}.log"
        details = f" (see {log_file})" if log_file.exists() else ""
        raise RunFailure(f"{failed}: {type(error).__name__}: {first_line(error)}{details}") from error
