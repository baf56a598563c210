"""A rank that runs a list of jobs, since starting one takes longer than a small job does."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from quantrun.config.job import Job
from quantrun.distributed.collectives import open_default_group
from quantrun.launch.rank import device_of
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity
from quantrun.process.environment import started_ranks
from quantrun.store.files import write_text


def listed_jobs(listing: Path) -> Iterator[tuple[Job, torch.device]]:
    """Yield each job with this rank's device. The process group is created before the first and ends after the last."""
    jobs, place = [Job.model_validate(settings) for settings in json.loads(listing.read_bytes())], started_ranks()
    assert place
    device = device_of(jobs[0], place)
    open_default_group(device, jobs[0].parallel)
    for job in jobs:
        yield job, device
    if place.size > 1:
        torch.distributed.barrier()
    torch.distributed.destroy_process_group()


def progress_file(listing: Path) -> Path:
    """Return the file that holds how many of the jobs have been begun."""
    return listing.with_suffix(".begun")


def main(listing: Path) -> None:
    """Run the listed jobs until one fails.

    A failure ends the ranks, since peers would wait in the job's collectives and a CUDA error is permanent.
    """
    for number, (job, device) in enumerate(listed_jobs(listing), 1):
        if torch.distributed.get_rank() == 0:
            write_text(progress_file(listing), str(number))
        if device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(device)
        run_rank(job, device, Activity())


if __name__ == "__main__":
    main(Path(sys.argv[1]))
