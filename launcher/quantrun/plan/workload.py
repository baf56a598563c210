"""What the estimates of memory and time need to know of a job and of the machine that it runs on."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from quantrun.config.job import Job
from quantrun.models.architecture import Architecture
from quantrun.models.headers import DTYPES
from quantrun.models.source import Source
from quantrun.plan.plan import Plan
from quantrun.quant.algorithms import Candidate

# Ranking a level's parts takes five passes over half of the samples.
_PROBING_PASSES = 3


def compute_dtype_of(job: Job, source: Source, on_gpu: bool) -> str:
    if job.engine.compute_dtype != "auto":
        return job.engine.compute_dtype
    # 16-bit matrix products are many times slower on CPUs without native support.
    return source.dtype if on_gpu else "float32"


@dataclass(frozen=True)
class Machine:
    nodes: int
    # On each node. Without GPUs, ranks run on its cores.
    gpus: int
    cores: int
    # Free on each GPU and on each node. None is not known.
    gpu_bytes: int
    host_bytes: int | None


class Group(NamedTuple):
    """A kind of fused group in a layer."""

    outputs: int
    inputs: int
    # With experts a layer has many, of which a token passes through a few.
    copies: int
    passes: int

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs


@dataclass(frozen=True)
class Workload:
    architecture: Architecture
    candidates: tuple[Candidate, ...]
    # 0 if nothing is calibrated.
    samples: int
    seq_len: int
    batch_size: int
    compute_dtype: str
    stored_dtype: str
    propagate: bool
    on_gpu: bool
    # Held-out samples, and the most passes that they make through a model.
    evaluated: int = 0
    evaluation_passes: int = 0
    tunes: bool = False

    @classmethod
    def of(cls, plan: Plan, on_gpu: bool, samples: int | None = None) -> "Workload":
        """Every sample is taken to be of the full length."""
        job = plan.job
        passes = 1 + (
            job.tune.trials + _PROBING_PASSES * (len(plan.candidates) - 1) if plan.tuning else len(plan.candidates)
        )
        return cls(
            plan.source.architecture,
            plan.candidates,
            (samples or job.data.samples) if plan.needs_data else 0,
            plan.seq_len,
            job.data.batch_size,
            compute_dtype_of(job, plan.source, on_gpu),
            plan.source.dtype,
            job.quantization.propagate,
            on_gpu,
            plan.evaluated_samples,
            passes,
            plan.tuning is not None,
        )

    @property
    def evaluation(self) -> "Workload":
        """One pass of the held-out samples, as if it were a calibration that gathers nothing."""
        dtype = "float32" if self.stored_dtype == "float32" else self.compute_dtype
        return replace(self, candidates=(), samples=self.evaluated, compute_dtype=dtype, propagate=False, evaluated=0)

    @property
    def groups(self) -> list[Group]:
        """Those of the largest kind of layer."""
        architecture = self.architecture
        routed = architecture.experts, architecture.experts_per_token
        return [
            Group(*architecture.group_shape(group), *((1, 1) if group.expert is None else routed))
            for group in architecture.groups_of(architecture.largest_layer)
            if not group.expert
        ]

    @property
    def layer_weights(self) -> int:
        return sum(group.weights * group.copies for group in self.groups)

    @property
    def with_hessian(self) -> bool:
        return any(candidate.needs_hessian for candidate in self.candidates)

    @property
    def element_bytes(self) -> int:
        return DTYPES[self.compute_dtype].bytes

    @property
    def activation_bytes(self) -> int:
        """Of all samples between two layers."""
        return self.samples * self.seq_len * self.architecture.hidden * self.element_bytes

    def batch_tokens(self, dp: int) -> int:
        return min(self.batch_size, math.ceil(self.samples / dp)) * self.seq_len
