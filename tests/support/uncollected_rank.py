"""A rank that runs a job, and fails if any matrix was left for Python's cycle collector to free."""

import gc
import sys
from pathlib import Path

import torch

from quantrun.config.job import Job
from quantrun.launch.rank import RunCommand, work
from quantrun.process.environment import started_ranks

if __name__ == "__main__":
    gc.set_threshold(0)
    work(Job.model_validate_json(Path(sys.argv[1]).read_text()), RunCommand(), started_ranks())
    gc.set_debug(gc.DEBUG_SAVEALL)
    gc.collect()
    tensors = [thing for thing in gc.garbage if issubclass(type(thing), torch.Tensor) and not thing.is_meta]
    shapes = [tuple(tensor.shape) for tensor in tensors if tensor.dim() > 1]
    assert not shapes, f"held by reference cycles: {shapes}"
