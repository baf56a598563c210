"""`quantrun run`: join the ranks that were started, or start them."""

import sys

from quantrun.environment import started_ranks, usable_gpus
from quantrun.errors import Refusal
from quantrun.job import Job
from quantrun.launching.local import launch
from quantrun.launching.worker import work
from quantrun.planning.host import free_host_memory
from quantrun.planning.layout import Layout, layout_for_gpus, layout_for_ranks
from quantrun.planning.memory import describe_bytes
from quantrun.planning.plan import make_plan

# What torch, Megatron and transformers take of a process before it does anything.
_IMPORT_BYTES = 500 * 10**6


def start(job: Job) -> None:
    if place := started_ranks():
        layout_for_ranks(job.parallel, place.size)
        work(job, place)
        return
    # Rank 0 plans again. Doing it here first refuses a bad job before anything slow is imported.
    make_plan(job)
    _check_host_holds(layout_for_gpus(job.parallel, 0))
    gpus = usable_gpus(job.engine.device)
    layout = layout_for_gpus(job.parallel, gpus)
    if gpus > layout.ranks:
        print(f"warning: {layout} uses {layout.ranks} of the {gpus} visible GPUs.", file=sys.stderr)
    # A lone rank is launched too, so that something is left to say why it was killed.
    launch(job, layout.ranks)


def _check_host_holds(layout: Layout) -> None:
    free = free_host_memory()
    if layout.ranks > 1 and layout.ranks * _IMPORT_BYTES > free:
        raise Refusal(
            f"{layout} needs {layout.ranks} ranks, but the {describe_bytes(free)} of free memory here "
            f"holds {max(1, free // _IMPORT_BYTES)} at most. Choose a smaller layout."
        )
