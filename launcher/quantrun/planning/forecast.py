"""`quantrun plan`: what a job will take of a machine, before any of it is allocated."""

import math
import shutil
import subprocess
from dataclasses import asdict, dataclass
from typing import Any

from quantrun.errors import Refusal
from quantrun.planning.host import free_host_memory, usable_cores, visible_gpu_memory
from quantrun.planning.layout import describe_layers, layout_for_nodes
from quantrun.planning.memory import CUDA_HOST_BYTES, IMPORT_BYTES, boundary_budget, boundary_bytes
from quantrun.planning.plan import Plan
from quantrun.planning.proposal import Proposal, propose
from quantrun.planning.sizes import checkpoint_bytes, journal_bytes
from quantrun.planning.timing import EXPORT_RATE, describe_rates
from quantrun.planning.workload import Machine, Workload
from quantrun.sources.headers import DTYPES
from quantrun.units import counted, describe_bytes, describe_seconds

# What CUDA and NCCL keep for themselves on the GPU.
_CUDA_BYTES = 2 * 10**9
# The tokenizer, the empty model, library code that is paged in, and chunks of the embedding.
_RUNNING_BYTES = 70 * 10**6


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    workload: Workload
    machine: Machine
    proposal: Proposal
    # Peaks of the rank that needs most. The host's is without the imports.
    gpu_bytes: int
    host_bytes: int
    disk_bytes: dict[str, int]
    export_seconds: float
    warnings: tuple[str, ...]

    @property
    def node_bytes(self) -> int:
        """Of a node's ranks and their launcher."""
        return self.proposal.layout.ranks // self.machine.nodes * (self.host_bytes + IMPORT_BYTES) + IMPORT_BYTES

    def stage_layers(self, stage: int) -> list[range]:
        return [window.stages[stage] for window in self.proposal.windows if window.stages[stage]]

    def assumptions(self) -> str:
        samples, length = self.workload.samples, self.workload.seq_len
        data = f"{counted(samples, 'sample')} of {length} tokens in {self.workload.compute_dtype}, " if samples else ""
        return f"{data}{describe_rates(self.machine)}"

    def as_json(self) -> dict[str, Any]:
        layout = self.proposal.layout
        seconds = {**self.proposal.seconds, "export": self.export_seconds}
        stages = [[layer for run in self.stage_layers(stage) for layer in run] for stage in range(layout.pp)]
        return {
            "machine": asdict(self.machine),
            "layout": asdict(layout),
            "window": self.proposal.window,
            "ranks": [{"rank": r, "layers": stages[r // (layout.tp * layout.dp)]} for r in range(layout.ranks)],
            "memory_bytes": {"gpu": self.gpu_bytes, "rank": self.host_bytes, "node": self.node_bytes},
            "disk_bytes": self.disk_bytes,
            "seconds": {phase: round(spent, 1) for phase, spent in seconds.items()},
            "assumptions": self.assumptions(),
            "notes": self.plan.notes,
            "warnings": self.warnings,
        }

    def describe(self) -> str:
        plan, proposal, machine, layout = self.plan, self.proposal, self.machine, self.proposal.layout
        devices = f"{machine.gpus} x {describe_bytes(machine.gpu_bytes)} GPU" if machine.gpus else "CPU"
        gpu = f"{describe_bytes(self.gpu_bytes)} on each GPU, " if machine.gpus else ""
        phases = ", ".join(f"{phase} {describe_seconds(spent)}" for phase, spent in proposal.seconds.items())
        rows = [
            ("Job", f"{plan.job.model.source} with {', '.join(candidate.name for candidate in plan.candidates)}"),
            ("Layout", f"{layout} on {machine.nodes} node{'s' * (machine.nodes > 1)} ({devices})"),
            ("Window", f"{proposal.window} of {plan.source.architecture.layers} layers"),
            *(self._stage_row(stage) for stage in range(layout.pp)),
            ("Memory", f"{gpu}{describe_bytes(self.node_bytes)} on each node"),
            ("Disk", ", ".join(f"{name} {describe_bytes(size)}" for name, size in self.disk_bytes.items())),
            ("Calibration", f"about {describe_seconds(proposal.total_seconds)} ({phases})"),
            ("Export", f"about {describe_seconds(self.export_seconds)}, on one node's CPU"),
            ("Assuming", self.assumptions()),
        ]
        lines = [f"{label:<14} {text}" for label, text in rows]
        return "\n".join([*lines, "These are estimates.", *plan.notes])

    def _stage_row(self, stage: int) -> tuple[str, str]:
        count = self.proposal.layout.tp * self.proposal.layout.dp
        label = f"Rank {stage}" if count == 1 else f"Ranks {stage * count}-{(stage + 1) * count - 1}"
        if self.proposal.layout.pp == 1:
            return label, describe_layers(range(self.plan.source.architecture.layers))
        runs = [describe_layers(run).split()[1] for run in self.stage_layers(stage)]
        return label, f"layers {', '.join(runs if len(runs) <= 8 else [*runs[:6], '...', runs[-1]])}"


def this_machine(device: str) -> Machine:
    try:
        gpus = [] if device == "cpu" else visible_gpu_memory()
    except (OSError, ValueError, subprocess.SubprocessError):
        gpus = []
    if device == "cuda" and not gpus:
        raise Refusal("engine.device is cuda, but nvidia-smi shows no GPU here. Pass --gpus and --gpu-memory.")
    return Machine(1, len(gpus), usable_cores(), min(gpus, default=0), free_host_memory())


def forecast(plan: Plan, machine: Machine) -> Forecast:
    job, workload = plan.job, Workload.of(plan, on_gpu=machine.gpus > 0)
    ranks = layout_for_nodes(job.parallel, machine.nodes, machine.gpus).ranks
    per_node = ranks // machine.nodes
    host_share = 2**60 if machine.host_bytes is None else max(0, machine.host_bytes // per_node - IMPORT_BYTES)
    device_bytes = max(0, machine.gpu_bytes - _CUDA_BYTES) if machine.gpus else host_share
    proposal = propose(job, workload, machine, ranks, device_bytes)

    budget = boundary_budget(job.engine, max(0, host_share - CUDA_HOST_BYTES * bool(machine.gpus)))
    boundary = boundary_bytes(workload, proposal.layout, proposal.window)
    peak = proposal.need.peak(proposal.depth)
    # A weight that is read may be held twice, to change its dtype or its layout.
    reading = (
        2 * DTYPES[workload.stored_dtype].bytes * max(map(math.prod, workload.architecture.linear_shapes().values()))
    )
    host_bytes = _RUNNING_BYTES + min(budget, boundary) + (CUDA_HOST_BYTES + reading if machine.gpus else peak)
    if machine.gpus and host_bytes > host_share:
        raise Refusal(
            f"{per_node} ranks need about {describe_bytes(per_node * (host_bytes + IMPORT_BYTES))} of a node's memory, "
            f"but it has {describe_bytes(machine.host_bytes or 0)}. Ask for more memory, or fewer GPUs on each node."
        )

    checkpoints = {target.name: checkpoint_bytes(plan, target) for target in plan.targets}
    disk = {"journal": journal_bytes(plan), **checkpoints}
    if workload.samples:
        # The next snapshot is written before the last one goes.
        disk["saved activations"] = 2 * workload.activation_bytes
    if boundary > budget:
        disk["spilled activations"] = (boundary - budget) * ranks // proposal.layout.pp * min(2, proposal.layout.pp)
    warnings = list(plan.warnings)
    if ranks < machine.nodes * machine.gpus:
        warnings.append(f"{proposal.layout} uses {ranks} of the {machine.nodes * machine.gpus} GPUs.")
    if peak > device_bytes:
        warnings.append(f"engine.window={proposal.window} may not fit: it needs about {describe_bytes(peak)} a rank.")
    gpu_bytes = peak + _CUDA_BYTES if machine.gpus else 0
    export_seconds = sum(checkpoints.values()) / EXPORT_RATE
    return Forecast(plan, workload, machine, proposal, gpu_bytes, host_bytes, disk, export_seconds, tuple(warnings))


def disk_warnings(plan: Plan) -> list[str]:
    """Only a warning: quotas and compression can make the free space say too much or too little."""
    if (plan.output.journal / "manifest.json").exists():
        return []
    needed = journal_bytes(plan) + sum(checkpoint_bytes(plan, target) for target in plan.targets)
    free = shutil.disk_usage(next(path for path in (plan.output.root, *plan.output.root.parents) if path.exists())).free
    if needed <= free:
        return []
    return [f"the job writes about {describe_bytes(needed)}, and {plan.output.root} has {describe_bytes(free)} free."]
