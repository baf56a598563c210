"""How time follows the number of ranks and of samples, and what the evaluation adds."""

import json
import os
import tempfile
from pathlib import Path
from statistics import median
from typing import Annotated
from unittest import mock

import torch
import typer

from benchmarks.processes import Cost, run_quantrun
from benchmarks.random_models import save_random_mixture
from benchmarks.workload import Workload
from quantrun.process.host import usable_cores

Data = Annotated[Path, typer.Option(help="Calibration text.")]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _cost(model: str, data: Path, samples: int, threads: int, *flags: str) -> Cost:
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    workload = Workload(
        model=model, data=data, samples=samples, seq_len=512, batch_size=4, group_size=0, dtype=dtype, threads=threads
    )
    with tempfile.TemporaryDirectory(prefix="quantrun-scaling-") as scratch:
        return run_quantrun(workload, Path(scratch), *flags)


def ranks(
    data: Data, model: str = DEFAULT_MODEL, algorithm: str = "int4_gptq", samples: int = 32, rounds: int = 3
) -> None:
    """One rank against DP 2 and PP 2, with one thread a rank. Layouts take turns, as a machine's speed drifts."""
    layouts = {"one rank": ["--dp=1"], "DP 2": ["--dp=2"], "PP 2": ["--pp=2", "--dp=1"]}
    seconds: dict[str, list[float]] = {name: [] for name in layouts}
    for _ in range(rounds):
        for name, flags in layouts.items():
            cost = _cost(model, data, samples, 1, f"--algorithm={algorithm}", *flags)
            seconds[name].append(cost.seconds)
            phases = ", ".join(f"{phase} {spent:.1f}" for phase, spent in cost.phases.items())
            print(f"{name}: {cost.seconds:.1f} s ({phases})", flush=True)
    for name, spent in seconds.items():
        print(f"{name}: median {median(spent):.1f} s, {median(seconds['one rank']) / median(spent):.2f} times as fast")


def samples(data: Data, model: str = DEFAULT_MODEL, algorithm: str = "int4_gptq", fewer: int = 32) -> None:
    """Time and peak memory of one rank with ten times the samples, the boundary activations kept on disk."""
    flags = f"--algorithm={algorithm}", "--dp=1", "--set=engine.boundary_memory=0"
    for count in (fewer, 10 * fewer):
        cost = _cost(model, data, count, usable_cores(), *flags)
        print(f"{count} samples: {cost.seconds:.1f} s, peak {cost.peak_bytes / 1e6:.0f} MB", flush=True)


def many_experts(
    data: Data,
    against: Annotated[Path, typer.Option(help="A checkout of another version of quantrun.")],
    tokenizer: str = DEFAULT_MODEL,
    algorithm: str = "int4_gptq",
    experts: int = 100,
) -> None:
    """The whole process on a small random mixture, here and in another version."""
    seconds = {}
    with tempfile.TemporaryDirectory(prefix="quantrun-experts-") as model:
        save_random_mixture(Path(model), tokenizer, layers=12, hidden=256, experts=experts)
        for name, checkout in {"this": Path(__file__).parents[1], "the other": against.absolute()}.items():
            with mock.patch.dict(os.environ, PYTHONPATH=str(checkout / "launcher")):
                cost = _cost(model, data, 32, usable_cores(), f"--algorithm={algorithm}", "--dp=1")
            seconds[name] = cost.process_seconds
            print(f"{name} version: {cost.process_seconds:.1f} s, {cost.phases}", flush=True)
    print(f"This one is {seconds['the other'] / seconds['this']:.2f} times as fast.")


def evaluation(data: Data, model: str = DEFAULT_MODEL, algorithm: str = "fp8", dtype: str = "bfloat16") -> None:
    """What the default evaluation adds to a job of the default size. Fails above a quarter."""
    workload = Workload(
        model=model,
        data=data,
        samples=512,
        seq_len=512,
        batch_size=4,
        group_size=0,
        dtype=dtype,
        threads=usable_cores(),
    )
    with tempfile.TemporaryDirectory(prefix="quantrun-evaluation-") as scratch:
        run_quantrun(workload, Path(scratch), f"--algorithm={algorithm}", evaluates=True)
        report = json.loads(Path(scratch, "report.json").read_text())
    if report["data"]["samples"] < workload.samples:
        raise SystemExit(f"{data} gives only {report['data']['samples']} of {workload.samples} samples.")
    spent, total = (report["ranks"][0]["seconds"][phase] for phase in ("evaluate", "total"))
    fraction = spent / (total - spent)
    print(f"{report['evaluation']['tokens']} tokens took {spent:.1f} s of {total:.1f} s, and added {fraction:.0%}.")
    raise typer.Exit(int(fraction > 0.25))
