"""What a process can tell about how it was started, and which devices it has."""

import os
from dataclasses import dataclass

from quantrun.errors import Refusal

# glibc reads this only when a process starts. engine/heap.py says why ranks want it.
NO_THREAD_CACHE = "glibc.malloc.tcache_count=0"


@dataclass(frozen=True)
class StartedRanks:
    rank: int
    size: int
    local_rank: int
    local_size: int


def started_ranks() -> StartedRanks | None:
    """This process's place among ranks that torchrun started, if it did."""
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    # Some clusters set the two in every container, also for a job that has no peers to meet.
    if os.environ["WORLD_SIZE"] == "1" and "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    try:
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        local_size = int(os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1))
        return StartedRanks(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), local_rank, local_size)
    except ValueError:
        raise Refusal("RANK, WORLD_SIZE, LOCAL_RANK and LOCAL_WORLD_SIZE must be whole numbers.") from None


def usable_gpus(device: str) -> int:
    """How many GPUs a job with this `engine.device` takes from. 0 means the CPU."""
    if device == "cpu":
        return 0
    import torch

    gpus = torch.cuda.device_count()
    if device == "cuda" and not gpus:
        raise Refusal("engine.device is cuda, but torch sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES.")
    return gpus
