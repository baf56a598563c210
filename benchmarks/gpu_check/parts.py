"""The check's parts. Each makes what it needs, and can run alone."""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check.agreement import disagreements, expert_layer_disagreements, fallbacks, report_of
from benchmarks.gpu_check.inputs import Inputs
from benchmarks.gpu_check.jobs import (
    ALONE,
    expert_layer_job,
    format_jobs,
    launched_job,
    layouts_for,
    race_job,
    served_jobs,
    small_jobs,
)
from benchmarks.gpu_check.processes import Problems, Processes
from benchmarks.gpu_check.results import Check, Results, Skipped
from benchmarks.gpu_check.serving import compare_with_vllm
from benchmarks.workload import Workload
from quantrun.config.job import Job
from quantrun.distributed.layout import Layout
from quantrun.plan.forecast import forecast
from quantrun.plan.plan import make_plan
from quantrun.plan.workload import Machine
from quantrun.process.host import free_host_memory, usable_cores

_ALLOWED_OVER_PLAN = 1.25


@dataclass
class Setting:
    """What the parts of one run share."""

    inputs: Inputs
    device: str
    devices: int
    results: Results
    # The interpreter that has vLLM.
    vllm: str | None = None
    # By model and algorithm, the figures of quantrun's whole process.
    raced: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)


def kernels(setting: Setting, processes: Processes) -> None:
    file = setting.inputs.folder / "kernels.json"
    problem = processes.python(f"{__package__}.kernels", file, setting.device)
    for found in json.loads(file.read_bytes()) if file.exists() else ():
        setting.results.add(Check(**found))
    if problem:
        setting.results.add(Check("The remaining kernels", [problem]))


def one_gpu(setting: Setting, processes: Processes) -> None:
    _against_the_cpu([ALONE], setting, processes)


def several_gpus(setting: Setting, processes: Processes) -> None:
    if not (layouts := layouts_for(setting.devices)):
        raise Skipped("it takes two GPUs, so NCCL has not been tried")
    job = launched_job(setting.inputs, setting.device, widest := max(layouts, key=lambda each: (each.ranks, each.pp)))
    with setting.results.check(f"quantrun run at {widest}, to a verified checkpoint") as check:
        if report := _finished(job, processes.quantrun_run(job), check):
            _note_time_and_checkpoints(job, report, check)
    for ranks in sorted({layout.ranks for layout in layouts}):
        _against_the_cpu([layout for layout in layouts if layout.ranks == ranks], setting, processes)


def _against_the_cpu(layouts: list[Layout], setting: Setting, processes: Processes) -> None:
    references = small_jobs(setting.inputs, "cpu", ALONE, "reference")
    problems = processes.run_jobs((job for job in references.values() if report_of(job) is None), 1)
    cases = {layout: small_jobs(setting.inputs, setting.device, layout, str(layout)) for layout in layouts}
    problems |= processes.run_jobs((job for jobs in cases.values() for job in jobs.values()), layouts[0].ranks)
    for layout, jobs in cases.items():
        for name, job in jobs.items():
            with setting.results.check(f"{layout} against the CPU: {name}") as check:
                if _finished(job, problems, check) and _finished(references[name], problems, check):
                    check.problems += disagreements(job, references[name])


def experts(setting: Setting, processes: Processes) -> None:
    job, reference = (
        expert_layer_job(setting.inputs, *how) for how in ((setting.device, "bfloat16"), ("cpu", "float32"))
    )
    problems = processes.run_jobs([job], 1)
    with setting.results.check("A layer of experts in bfloat16, to a verified checkpoint") as check:
        _measure(job, problems, check)
    problems = processes.run_jobs([reference], 1)
    with setting.results.check("The same layer against the CPU in float32") as check:
        if _finished(reference, problems, check):
            check.problems += expert_layer_disagreements(job, reference)


def formats(setting: Setting, processes: Processes) -> None:
    jobs = format_jobs(setting.inputs, setting.device)
    problems = processes.run_jobs(jobs.values(), 1)
    for name, job in jobs.items():
        with setting.results.check(f"Two wide layers, {name}") as check:
            _measure(job, problems, check)
        shutil.rmtree(job.output.dir, ignore_errors=True)
    if not find_spec("torchao"):
        setting.results.add(Check("Two wide layers as torchao", skipped="torchao is not installed"))


def vllm(setting: Setting, processes: Processes) -> None:
    if not setting.vllm:
        raise Skipped("it takes a GPU and vLLM. --vllm names an interpreter that has it")
    jobs = served_jobs(setting.inputs, setting.device)
    problems = processes.run_jobs(jobs.values(), 1)
    for name, job in jobs.items():
        with setting.results.check(f"In vLLM: {name}") as check:
            if _finished(job, problems, check):
                compare_with_vllm(Path(job.output.dir, job.output.formats[0]), setting.vllm, processes, check)


def race(model: str, algorithm: str, peer: str, setting: Setting, processes: Processes) -> None:
    """Time quantrun and a peer as whole processes, each from its start to a checkpoint on the disk."""
    job, entry = race_job(setting.inputs, setting.device, model, algorithm), (model, algorithm)
    with setting.results.check(f"quantrun run, {algorithm}") as check:
        if entry not in setting.raced:
            started, problems = time.perf_counter(), processes.quantrun_run(job)
            seconds = time.perf_counter() - started
            _measure(job, problems, check)
            phases = check.figures.setdefault("seconds", {})
            phases["start_and_rest"] = round(seconds - sum(phases.values()), 1)
            check.figures["process_seconds"] = round(seconds, 1)
            shutil.rmtree(job.output.dir, ignore_errors=True)
            setting.raced |= {} if check.problems else {entry: check.figures}
        check.figures = setting.raced.get(entry, check.figures)
    with setting.results.check(peer) as check:
        check.figures = _run_peer(peer, job, processes)
        if ours := setting.raced.get(entry):
            check.figures["times_quantruns"] = round(check.figures["process_seconds"] / ours["process_seconds"], 2)


def _run_peer(peer: str, job: Job, processes: Processes) -> dict[str, Any]:
    """Run another tool on the job's model and data, and return its figures. If it fails, the check is skipped."""
    if not find_spec(library := peer.partition("-")[0]):
        raise Skipped(f"{library} is not installed")
    data, folder = job.data, processes.folder / peer
    assert data.source and data.seq_len
    size = {"samples": data.samples, "seq_len": data.seq_len, "batch_size": data.batch_size, "group_size": 128}
    dtype = "bfloat16" if job.engine.device == "cuda" else "float32"
    workload = Workload(model=job.model.source, data=Path(data.source), dtype=dtype, threads=usable_cores(), **size)
    evaluated = make_plan(job, "estimate").evaluated_samples
    folder.mkdir()
    try:
        started = time.perf_counter()
        problem = processes.python(f"{__package__}.peers", peer, workload.model_dump_json(), evaluated, folder)
        seconds = round(time.perf_counter() - started, 1)
        if problem:
            raise Skipped(f"it gave no result in {seconds} s: {problem}")
        return {"process_seconds": seconds, **json.loads((folder / "figures.json").read_bytes())}
    finally:
        shutil.rmtree(folder)


def _finished(job: Job, problems: Problems, check: Check) -> dict[str, Any] | None:
    """Return the job's report, if any. The check fails without one, after a problem, or if a kernel fell back."""
    report, problem = report_of(job), problems.get(job.output.dir)
    if report is None or problem:
        check.problems.append(f"the job did not end well: {problem}")
    check.problems += fallbacks(report) if report else []
    return report


def _measure(job: Job, problems: Problems, check: Check) -> None:
    """Notes the time and memory of a job on one rank. Its checkpoints must be verified, and its memory as planned."""
    if not (report := _finished(job, problems, check)):
        return
    (rank,), on_gpu = report["ranks"], job.engine.device == "cuda"
    gpu_bytes = torch.cuda.get_device_properties(0).total_memory if on_gpu else 0
    machine = Machine(1, int(on_gpu), usable_cores(), gpu_bytes, free_host_memory())
    proposal = forecast(make_plan(job, "estimate"), machine).proposal
    planned, peak = proposal.need.peak(proposal.depth), rank["peak_gpu_memory_bytes"] or 0
    _note_time_and_checkpoints(job, report, check)
    if on_gpu:
        check.figures["gpu_gigabytes"] = {"used": round(peak / 1e9, 2), "planned": round(planned / 1e9, 2)}
    if peak > _ALLOWED_OVER_PLAN * planned:
        check.problems.append("it took far more memory than planned")


def _note_time_and_checkpoints(job: Job, report: dict[str, Any], check: Check) -> None:
    """Notes rank 0's figures. Each format must have a verified checkpoint."""
    rank = report["ranks"][0]
    check.figures["seconds"] = {phase: round(spent, 1) for phase, spent in rank["seconds"].items() if phase != "total"}
    if rank["kernels"]:
        check.figures["kernels"] = {task: kernel["used"] for task, kernel in rank["kernels"].items()}
    if report["evaluation"] and len(results := report["evaluation"]["results"].values()) == 1:
        check.figures["kl"] = next(iter(results))["kl"]
    verified = {entry["format"] for entry in report["checkpoints"] if entry["verification"]}
    check.problems += [f"it wrote no verified {name} checkpoint" for name in job.output.formats if name not in verified]


# The most telling come first.
PARTS: dict[str, Callable[[Setting, Processes], None]] = {
    "kernels": kernels,
    "one-gpu": one_gpu,
    "several-gpus": several_gpus,
    "race-gptq": partial(race, "8b", "int4_gptq", "llmcompressor-gptq"),
    "race-experts": partial(race, "30b-a3b", "int4_gptq", "llmcompressor-gptq"),
    "experts": experts,
    "formats": formats,
    "vllm": vllm,
    "race-fp8": partial(race, "8b", "fp8", "modelopt-fp8"),
    "race-awq": partial(race, "8b", "int4_awq", "llmcompressor-awq"),
    "race-awq-modelopt": partial(race, "8b", "int4_awq", "modelopt-awq"),
}
