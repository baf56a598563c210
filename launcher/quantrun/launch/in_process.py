"""Running a job from a caller's Python program, without ending its process or taking over its signals."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from quantrun.config.job import Job
from quantrun.distributed.layout import layout_for_ranks
from quantrun.errors import AccuracyMissed, QuantrunError, Refusal, RunFailure, Stopped
from quantrun.launch.rank import RunCommand, device_of, explaining_failures
from quantrun.plan.plan import Plan, make_plan, plan_model
from quantrun.process.activity import Activity
from quantrun.process.environment import StartedRanks, srun_task, started_ranks
from quantrun.store.run_folder import RUN_FOLDER_VARIABLE, RunFolder

if TYPE_CHECKING:
    from quantrun.distributed.collectives import World

ALONE = StartedRanks(rank=0, size=1, local_rank=0, local_size=1)


def check_not_among_tasks() -> None:
    """Refuse work that must run in the caller's process if srun started several tasks. Each would do it all alone."""
    if not started_ranks() and (task := srun_task()):
        raise Refusal(
            f"srun started {task.count} copies of this program, which cannot share what they hold in memory. "
            "Start it with torchrun, on each node."
        )


@contextmanager
def callers_world(job: Job) -> Iterator["World"]:
    """Yield the world of the ranks that torchrun started, or of this process alone."""
    from quantrun.distributed.collectives import joined_world, open_default_group

    check_not_among_tasks()
    place = started_ranks()
    device = device_of(job, place or ALONE)
    if place:
        open_default_group(device, job.parallel)
    with joined_world(device, job.parallel, Activity()) as world:
        yield world


def call(job: Job, metric: Callable[[Path], float] | None = None, plan: Plan | None = None) -> None:
    """Run the job and return when it is done. Under torchrun every rank calls this.

    Otherwise a child process starts the ranks, unless there is a `metric`, which only this process can call.
    """
    if started_ranks() or metric:
        _run_as_a_rank(job, started_ranks() or ALONE, metric, plan)
    else:
        # Each of srun's tasks gets here, and only rank 0 should download the model.
        if srun_task():
            make_plan(job, "queue", plan_model(job))
        _run_in_a_child(job, None if srun_task() else plan or make_plan(job))


def _run_as_a_rank(job: Job, place: StartedRanks, metric: Callable[[Path], float] | None, plan: Plan | None) -> None:
    from quantrun.distributed.collectives import is_communication_failure
    from quantrun.distributed.megatron import callers_groups_set_aside
    from quantrun.distributed.rendezvous import Overdue
    from quantrun.pipeline import run_rank

    layout_for_ranks(job.parallel, place.size)
    activity, failure = Activity(), None
    with _callers_gpu_restored(), callers_world(job) as world:
        try:
            with callers_groups_set_aside(), explaining_failures(job, place, activity):
                run_rank(job, world.device, activity, metric, plan)
        except RunFailure as error:
            # The peers are in other collectives or gone, so they cannot be told. They end with this process.
            if activity.has_peers or isinstance(error.__cause__, Overdue) or is_communication_failure(error):
                raise
            failure = error
        # Rank 0 exports alone, and no rank may return before the checkpoint is there.
        of_rank_zero = world.from_rank_zero(lambda: failure)
    if failure := failure or of_rank_zero:
        raise failure


@contextmanager
def _callers_gpu_restored() -> Iterator[None]:
    """On exit, restore the caller's current GPU and free the memory that the job left in torch's cache."""
    import torch

    is_alone = not started_ranks()
    with ExitStack() as restore:
        if is_alone:
            restore.callback(torch.cuda.empty_cache)
        if is_alone and torch.cuda.is_initialized():
            restore.callback(torch.cuda.set_device, torch.cuda.current_device())
        yield
    # Skipped after a failure under torchrun: freeing would wait for a collective that never ends.
    torch.cuda.empty_cache()


def _run_in_a_child(job: Job, plan: Plan | None) -> None:
    """Run the job with `quantrun run` in a child process, and raise the error that it ended with."""
    if torch := sys.modules.get("torch"):
        # The ranks could not use GPU memory that the caller's forward passes left in torch's cache.
        torch.cuda.empty_cache()
    with tempfile.TemporaryDirectory(prefix="quantrun-") as scratch:
        folder, job_file = RunFolder(Path(scratch)), Path(scratch, "job.json")
        job_file.write_text(job.model_dump_json(), encoding="utf-8")
        command = [sys.executable, "-P", "-m", "quantrun", *RunCommand(plan).arguments(job_file)]
        with subprocess.Popen(command, env={**os.environ, RUN_FOLDER_VARIABLE: scratch}) as child:
            try:
                code = child.wait()
            except KeyboardInterrupt:
                folder.request_stop()
                child.wait()
                raise
        if code:
            ending = folder.current().ending()
            kinds: dict[int, type[QuantrunError]] = {kind.exit_code: kind for kind in (Refusal, Stopped)}
            kind = kinds.get(code) or (AccuracyMissed if folder.current().has_missed_accuracy else RunFailure)
            raise kind(ending.message if ending else f"the job ended with the code {code}.")
