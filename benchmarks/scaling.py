"""How time follows the number of ranks and of samples."""

import tempfile
from pathlib import Path
from typing import Annotated

import torch
import typer

from benchmarks.processes import Cost, run_quantrun
from benchmarks.workload import Workload
from quantrun.planning.host import usable_cores
from quantrun.planning.memory import describe_bytes

Data = Annotated[Path, typer.Option(help="Calibration text.")]
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _cost(model: str, data: Path, samples: int, threads: int, *flags: str) -> Cost:
    dtype = "bfloat16" if torch.cuda.is_available() else "float32"
    workload = Workload(
        model=model, data=data, samples=samples, seq_len=512, batch_size=4, group_size=0, dtype=dtype, threads=threads
    )
    with tempfile.TemporaryDirectory(prefix="quantrun-scaling-") as scratch:
        return run_quantrun(workload, Path(scratch), *flags)


def ranks(data: Data, model: str = DEFAULT_MODEL, algorithm: str = "int4_gptq", samples: int = 32) -> None:
    """One rank against DP 2 and PP 2, with one thread a rank."""
    layouts = {"one rank": ["--dp=1"], "DP 2": ["--dp=2"], "PP 2": ["--pp=2", "--dp=1"]}
    seconds = {}
    for name, flags in layouts.items():
        seconds[name] = _cost(model, data, samples, 1, f"--algorithm={algorithm}", *flags).seconds
        print(f"{name}: {seconds[name]:.1f} s, {seconds['one rank'] / seconds[name]:.2f} times as fast", flush=True)


def samples(data: Data, model: str = DEFAULT_MODEL, algorithm: str = "int4_gptq", fewer: int = 32) -> None:
    """Time and peak memory of one rank with ten times the samples, the boundary activations kept on disk."""
    flags = f"--algorithm={algorithm}", "--dp=1", "--set=engine.boundary_memory=0"
    for count in (fewer, 10 * fewer):
        cost = _cost(model, data, count, usable_cores(), *flags)
        print(f"{count} samples: {cost.seconds:.1f} s, peak {describe_bytes(cost.peak_bytes)}", flush=True)
