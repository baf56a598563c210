"""What the ranks find to work with."""

import socket
from typing import NamedTuple

import torch

from quantrun.engine.collectives import World
from quantrun.job import Job
from quantrun.planning.host import free_host_memory, usable_cores
from quantrun.planning.memory import CUDA_HOST_BYTES, boundary_budget
from quantrun.planning.workload import Machine

# NCCL's buffers for collectives are made later, and outside of torch's cache. The plan counts those for sends.
_NCCL_BYTES = 10**9


class Room(NamedTuple):
    machine: Machine
    # The least that any rank's device has free.
    device_bytes: int
    # Of this rank's host memory, for activations between windows.
    boundary_budget: int


def _free_gpu_bytes(world: World) -> int:
    # What an earlier job of this process left in torch's cache would count as taken.
    torch.cuda.empty_cache()
    return max(0, torch.cuda.mem_get_info(world.device)[0] - _NCCL_BYTES * (world.size > 1))


def survey(job: Job, world: World) -> Room:
    hosts, on_gpu = world.share(socket.gethostname()), world.device.type == "cuda"
    ranks_here = hosts.count(socket.gethostname())
    host_bytes = free_host_memory() // ranks_here
    device_bytes = min(world.share(_free_gpu_bytes(world) if on_gpu else host_bytes))
    cores = min(usable_cores(), ranks_here * torch.get_num_threads())
    machine = Machine(len(set(hosts)), ranks_here * on_gpu, cores, device_bytes * on_gpu, host_bytes * ranks_here)
    return Room(machine, device_bytes, boundary_budget(job.engine, max(0, host_bytes - CUDA_HOST_BYTES * on_gpu)))
