"""Trying the kernels that a job needs before it starts, and saying which ranks go without."""

import logging
from collections import defaultdict
from typing import NamedTuple

from quantrun.activity import Activity
from quantrun.algorithms import Candidate
from quantrun.engine.collectives import World
from quantrun.engine.expert_trial import expert_kernels_failure
from quantrun.solvers.gptq_blocks import gptq_kernel_failure
from quantrun.sources.weights import HOST, torch_dtype
from quantrun.units import describe_ranks

log = logging.getLogger(__name__)

_WITHOUT = {"gptq": "GPTQ runs column by column", "experts": "experts run one by one"}


class Kernel(NamedTuple):
    """What a rank uses for one task: "triton", or "torch" on a CPU and after a failed trial."""

    used: str
    failure: str | None = None


def try_kernels(
    candidates: tuple[Candidate, ...], runs_experts: bool, compute_dtype: str, world: World, activity: Activity
) -> dict[str, Kernel]:
    """Returns this rank's kernels by their task, and warns of those that failed on any rank. All ranks call it."""
    device, kernels = world.device, dict[str, Kernel]()
    activity.begin("trying the kernels")
    with activity.timed("prepare"):
        if any(recipe.uses_gptq for candidate in candidates for recipe in candidate.distinct_recipes):
            kernels["gptq"] = _after_trial(gptq_kernel_failure(device)) if device.type == "cuda" else Kernel("torch")
        if runs_experts:
            dtype = torch_dtype(compute_dtype)
            kernels["experts"] = (
                Kernel("torch") if device == HOST else _after_trial(expert_kernels_failure(device, dtype))
            )
    failed = defaultdict[tuple[str, str], list[int]](list)
    for rank, of_rank in enumerate(world.share(kernels)):
        for task, kernel in of_rank.items():
            if kernel.failure:
                failed[task, kernel.failure].append(rank)
    for (task, failure), ranks in failed.items() if world.rank == 0 else ():
        log.warning(
            "%s on %s, which is slower, as the kernel failed: %s", _WITHOUT[task], describe_ranks(ranks), failure
        )
    return kernels


def _after_trial(failure: str | None) -> Kernel:
    return Kernel("torch" if failure else "triton", failure)
