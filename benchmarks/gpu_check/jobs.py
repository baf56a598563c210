"""The jobs that the check runs."""

from importlib.util import find_spec
from typing import Any

from benchmarks.gpu_check.inputs import Inputs
from quantrun.algorithms import ALGORITHMS
from quantrun.job import Job
from quantrun.job_file import build_job
from quantrun.planning.layout import Layout

ALONE = Layout(1, 1, 1)
_EVALUATED = {"evaluation.enabled": True, "evaluation.samples": 32, "quantization.algorithm": "int4_gptq"}
# Each is run on the CPU and on every layout. Those with an evaluation are compared by their KL.
_SMALL_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "every algorithm": ("small", {"quantization.algorithm": list(ALGORITHMS), "quantization.kv_cache": "fp8"}),
    "experts": ("experts", {"quantization.algorithm": "fp8,int4_gptq"}),
    "bfloat16": ("small", {**_EVALUATED, "model.dtype": "bfloat16", "engine.compute_dtype": "bfloat16"}),
    "propagate": ("small", {**_EVALUATED, "quantization.propagate": True, "engine.window": 1}),
}
# Between them they write every format.
_TIMED = {"fp8": "hf,modelopt,trtllm,nemo", "int4_gptq": "gptq", "int4_awq": "modelopt", "int8_weight": "torchao"}


def layouts_for(devices: int) -> list[Layout]:
    pairs = [Layout(2, 1, 1), Layout(1, 2, 1), Layout(1, 1, 2)] if devices >= 2 else []
    return pairs + ([Layout(2, 2, min(devices, 8) // 4)] if devices >= 4 else [])


def small_jobs(inputs: Inputs, device: str, layout: Layout, folder: str) -> dict[str, Job]:
    shared = {"data.samples": 24, "data.seq_len": 64, "engine.window": 2, "output.export": False}
    return {
        name: _job(inputs, model, f"{folder}/{name}", device, layout, {**shared, **settings})
        for name, (model, settings) in _SMALL_CASES.items()
    }


def timed_jobs(inputs: Inputs, device: str) -> dict[str, Job]:
    return {
        algorithm: _large_job(inputs, algorithm, device, {"quantization.algorithm": algorithm, "output.formats": names})
        for algorithm, names in _TIMED.items()
        if names != "torchao" or find_spec("torchao")
    }


def whole_job(inputs: Inputs, device: str) -> Job:
    settings = {"quantization.algorithm": list(ALGORITHMS), "evaluation.enabled": True, "evaluation.samples": 4}
    return _large_job(inputs, "whole", device, {**settings, "engine.window": 1})


def _large_job(inputs: Inputs, name: str, device: str, settings: dict[str, Any]) -> Job:
    size = {"data.samples": inputs.samples, "data.seq_len": inputs.seq_len}
    return _job(inputs, "large", f"large-{name}", device, ALONE, size | settings)


def _job(inputs: Inputs, model: str, output: str, device: str, layout: Layout, settings: dict[str, Any]) -> Job:
    sections = {
        "model": str(inputs.folder / model),
        "data": str(inputs.data),
        "evaluation": {"enabled": False},
        "parallel": {"tp": layout.tp, "pp": layout.pp, "dp": layout.dp, "timeout_minutes": 3},
        "engine": {"device": device},
        "output": str(inputs.folder / output),
    }
    return build_job(sections, settings)
