"""A rank that runs a list of jobs on the simulated GPU, and saves its calls and waits in each one's output folder."""

import json
import pickle
import sys
from pathlib import Path

import torch.distributed as dist

from quantrun.activity import Activity
from quantrun.job import Job
from quantrun.run.steps import run_rank
from tests.support.nccl_rules import noted_calls
from tests.support.simulated_gpu import GPU, simulated_gpu

if __name__ == "__main__":
    dist.init_process_group("gloo")
    for job in map(Job.model_validate, json.loads(Path(sys.argv[1]).read_text())):
        with simulated_gpu() as gpu, noted_calls() as calls:
            run_rank(job, GPU, Activity())
        Path(job.output.dir, f"guards-{dist.get_rank()}.pickle").write_bytes(pickle.dumps((calls, gpu.waits)))
    dist.barrier()
    dist.destroy_process_group()
