"""The jobs that the check runs."""

from dataclasses import asdict
from importlib.util import find_spec
from typing import Any, NamedTuple

from benchmarks.gpu_check.inputs import Inputs, Size
from quantrun.config.file import build_job
from quantrun.config.job import Job
from quantrun.distributed.layout import Layout
from quantrun.quant.algorithms import ALGORITHMS


class _Case(NamedTuple):
    model: str
    settings: dict[str, Any]
    is_ragged: bool = False


ALONE = Layout(1, 1, 1)
_MIXTURES = ("mixtral", "llama4")
_EVALUATED = {"evaluation.enabled": True, "evaluation.samples": 32, "quantization.algorithm": "int4_gptq"}
_ROUNDED_AND_SEARCHED = {"quantization.algorithm": "fp8,int4_gptq"}
# Each is run on the CPU and on every layout. Those with an evaluation are compared by their KL.
_SMALL_CASES = {
    "every algorithm": _Case("llama", {"quantization.algorithm": list(ALGORITHMS), "quantization.kv_cache": "fp8"}),
    "unequal lengths": _Case("llama", _ROUNDED_AND_SEARCHED, is_ragged=True),
    "Mixtral with unequal lengths": _Case("mixtral", _ROUNDED_AND_SEARCHED, is_ragged=True),
    "Llama 4": _Case("llama4", _ROUNDED_AND_SEARCHED),
    "bfloat16": _Case("llama", {**_EVALUATED, "model.dtype": "bfloat16", "engine.compute_dtype": "bfloat16"}),
    "the head": _Case("llama", {**_EVALUATED, "quantization.head": "same"}),
    "propagate": _Case("llama", {**_EVALUATED, "quantization.propagate": True, "engine.window": 1}),
}
# Between them they write every format.
_FORMATS = {
    "fp8": "hf,modelopt,trtllm,nemo,bridge",
    "int4_gptq": "gptq",
    "int4_awq": "modelopt",
    "int8_weight": "torchao",
}
# Each takes other kernels of vLLM's. The model has a dense layer and one of experts.
_SERVED = {
    "int4_gptq": "hf",
    "int8_weight": "hf",
    "int8_dynamic": "hf",
    "fp8_dynamic": "hf",
    "block_fp8": "hf",
    "fp8": "modelopt",
    "nvfp4_weight": "modelopt",
}


def layouts_for(devices: int) -> list[Layout]:
    pairs = [Layout(2, 1, 1), Layout(1, 2, 1), Layout(1, 1, 2, ep=2)] if devices >= 2 else []
    return pairs + ([Layout(2, 2, min(devices, 8) // 4)] if devices >= 4 else [])


def small_jobs(inputs: Inputs, device: str, layout: Layout, folder: str) -> dict[str, Job]:
    shared = {"engine.window": 2, "output.export": False}
    return {
        name: _job(
            inputs, f"{folder}/{name}", device, case._replace(settings=shared | case.settings), Size(24, 64), layout
        )
        for name, case in _SMALL_CASES.items()
    }


def format_jobs(inputs: Inputs, device: str) -> dict[str, Job]:
    """Return jobs that between them write every format, on two layers of a real model's width."""
    cases = {
        f"{algorithm} as {names}": _Case("two-layers", {"quantization.algorithm": algorithm, "output.formats": names})
        for algorithm, names in _FORMATS.items()
        if names != "torchao" or find_spec("torchao")
    }
    cases["int4_gptq on unequal lengths"] = _Case("two-layers", {"quantization.algorithm": "int4_gptq"}, is_ragged=True)
    evaluated = {"evaluation.enabled": True, "evaluation.samples": 4, "engine.window": 1}
    cases["every algorithm, evaluated"] = _Case("two-layers", {"quantization.algorithm": list(ALGORITHMS), **evaluated})
    return {name: _job(inputs, f"formats/{name}", device, case, inputs.size(256)) for name, case in cases.items()}


def served_jobs(inputs: Inputs, device: str) -> dict[str, Job]:
    """Return jobs whose checkpoints are for vLLM."""
    jobs = {}
    for algorithm, format_name in _SERVED.items():
        settings = {"quantization.algorithm": algorithm, "output.formats": format_name, "output.engine": "vllm"}
        settings |= {"quantization.kv_cache": "fp8"} if algorithm == "fp8" else {}
        name = f"{algorithm} as {format_name}"
        jobs[name] = _job(inputs, f"served/{algorithm}", device, _Case("served", settings), Size(24, 64))
    return jobs


def expert_layer_job(inputs: Inputs, device: str, dtype: str) -> Job:
    case = _Case("expert-layer", {**_EVALUATED, "evaluation.samples": 8, "engine.compute_dtype": dtype})
    return _job(inputs, f"expert-layer/{dtype}", device, case, inputs.size(128))


def launched_job(inputs: Inputs, device: str, layout: Layout) -> Job:
    """Return a job for several ranks, with collectives of a real size, evaluation and export."""
    case = _Case("two-layers", {**_EVALUATED, "evaluation.samples": 8}, is_ragged=True)
    return _job(inputs, "launched", device, case, inputs.size(256), layout)


def race_job(inputs: Inputs, device: str, model: str, algorithm: str) -> Job:
    """Return the job that is timed against the peers, with the default size of data, evaluation and export."""
    case = _Case(model, {"quantization.algorithm": algorithm, "evaluation.enabled": True})
    return _job(inputs, f"race/{model}/{algorithm}", device, case, inputs.size(512))


def _job(inputs: Inputs, output: str, device: str, case: _Case, size: Size, layout: Layout = ALONE) -> Job:
    sizes = {**asdict(layout), "ep": layout.ep if case.model in _MIXTURES else 1}
    sections = {
        "model": str(inputs.model(case.model)),
        "data": {"source": str(inputs.data(size, case.is_ragged)), "packing": False, **size._asdict()},
        # The models are random, so their KL says nothing of the result.
        "evaluation": {"enabled": False, "accept": True},
        "parallel": {**sizes, "timeout_minutes": 1, "connect_minutes": 2},
        "engine": {"device": device},
        "output": str(inputs.folder / output),
    }
    return build_job(sections, case.settings)
