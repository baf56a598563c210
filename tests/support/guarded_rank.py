"""A rank that runs a list of jobs on the simulated GPU, and saves its calls and waits in each one's output folder."""

import pickle
import sys
from pathlib import Path

import torch.distributed as dist

from benchmarks.gpu_check.ranks import listed_jobs
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity
from tests.support.nccl_rules import noted_calls
from tests.support.simulated_gpu import GPU, simulated_gpu

if __name__ == "__main__":
    for job, _ in listed_jobs(Path(sys.argv[1])):
        with simulated_gpu() as gpu, noted_calls() as calls:
            run_rank(job, GPU, Activity())
        Path(job.output.dir, f"guards-{dist.get_rank()}.pickle").write_bytes(pickle.dumps((calls, gpu.waits)))
