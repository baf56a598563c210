"""What `quantrun plan` says against what the job then takes."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.memory import rank_peaks
from benchmarks.random_models import save_random_llama
from quantrun.units import describe_bytes

# Layers, width and MLP width. Between them the peak comes from solving, from the forward pass and from the statistics.
_CASES = (
    ((4, 2048, 5632), "--algorithm int4_gptq --tp 1 --pp 1 --dp 1 --samples 4 --seq-len 256 --set engine.window=1"),
    ((8, 1536, 4096), "--algorithm fp8 --format modelopt --tp 2 --dp 1 --samples 8 --seq-len 512"),
    ((16, 1024, 3072), "--algorithm int4_awq --format gptq --pp 2 --dp 1 --samples 8 --seq-len 256"),
    ((12, 1024, 4096), "--algorithm int8_gptq --dp 2 --samples 16 --seq-len 128"),
)
_ALLOWED = {"output": 0.02, "memory": 0.25}


def plan(
    data: Annotated[Path, typer.Option(help="Calibration text.")],
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
) -> None:
    """Output size and peak memory, planned and measured. Fails if they are more than 2% and 25% apart."""
    print("| Model | Flags | Planning | Output | Memory | Seconds |\n|---|---|---|---|---|---|")
    missed = set()
    for shape, flags in _CASES:
        with tempfile.TemporaryDirectory(prefix="quantrun-plan-") as scratch:
            model, output = Path(scratch, "model"), Path(scratch, "out")
            save_random_llama(model, tokenizer, *shape)
            job = [f"--model={model}", f"--data={data}", f"--output={output}", *flags.split()]
            started = time.perf_counter()
            planned = json.loads(_quantrun("plan", *job, "--json"))
            planning_seconds = time.perf_counter() - started
            _quantrun("run", *job, "--accept")
            report = json.loads((output / "report.json").read_text())
            figures = _planned_and_measured(planned, report, output)
        missed |= {name for name, (said, seen) in figures.items() if abs(said / seen - 1) > _ALLOWED[name]}
        cells = [f"{describe_bytes(a)} for {describe_bytes(b)} ({a / b - 1:+.1%})" for a, b in figures.values()]
        seconds = f"{sum(planned['seconds'].values()):.0f} for {report['ranks'][0]['seconds']['total']:.0f}"
        row = " x ".join(map(str, shape)), flags, f"{planning_seconds:.1f} s", *cells, seconds
        print(f"| {' | '.join(row)} |", flush=True)
    if missed:
        raise SystemExit(f"The plan is too far out in: {', '.join(missed)}.")


def _planned_and_measured(planned: dict[str, Any], report: dict[str, Any], output: Path) -> dict[str, tuple[int, int]]:
    (name,) = report["job"]["output"]["formats"]
    written = sum(file.stat().st_size for file in (output / name).iterdir())
    device = "gpu" if planned["memory_bytes"]["gpu"] else "rank"
    peak = max(size for rank, size in rank_peaks(report).items() if rank.endswith("GPU") == (device == "gpu"))
    return {"output": (planned["disk_bytes"][name], written), "memory": (planned["memory_bytes"][device], peak)}


def _quantrun(*arguments: str) -> str:
    ended = subprocess.run([sys.executable, "-m", "quantrun", *arguments], capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(ended.stderr)
    return ended.stdout
