"""A rank that runs a list of jobs, since starting one takes longer than a small job does."""

import json
import sys
import traceback
from collections.abc import Iterator
from pathlib import Path

import torch

from quantrun.activity import Activity
from quantrun.engine.collectives import join_for_good
from quantrun.environment import started_ranks
from quantrun.job import Job
from quantrun.launching.worker import device_of
from quantrun.run.steps import run_rank


def listed_jobs(listing: Path) -> Iterator[tuple[Job, torch.device]]:
    """Each with this rank's device. The ranks are joined before the first, and part after the last."""
    jobs, place = [Job.model_validate(own) for own in json.loads(listing.read_bytes())], started_ranks()
    assert place
    device = device_of(jobs[0], place)
    join_for_good(device, jobs[0].parallel.timeout_minutes)
    for job in jobs:
        yield job, device
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def main(listing: Path) -> None:
    for job, device in listed_jobs(listing):
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        try:
            run_rank(job, device, Activity())
        except Exception:
            # Peers would wait in the job's collectives. A lone rank goes on, to show all faults in one run.
            if torch.distributed.get_world_size() > 1:
                raise
            traceback.print_exc()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
