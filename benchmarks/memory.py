"""Whether a rank's peak memory stays put when the model gets deeper."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.random_models import save_random_llama
from quantrun.units import describe_bytes

ALLOWED_GROWTH = 0.10


def memory(
    data: Annotated[Path, typer.Option(help="Calibration text.")],
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    algorithm: str = "int4_gptq",
    layers: Annotated[int, typer.Option(help="The shallow model's depth. The deep one has ten times as many.")] = 8,
    tp: int = 1,
    pp: int = 2,
    window: int = 4,
) -> None:
    """Peak memory of each rank, less the imports and with the export, at two depths. Fails over 10% growth."""
    flags = f"--algorithm {algorithm} --tp {tp} --pp {pp} --dp 1 --samples 8 --seq-len 256 --set engine.window={window}"
    peaks = []
    for depth in (layers, 10 * layers):
        with tempfile.TemporaryDirectory(prefix="quantrun-memory-") as scratch:
            model, output = Path(scratch, "model"), Path(scratch, "out")
            save_random_llama(model, tokenizer, depth, hidden=1024, intermediate=3072)
            command = [
                "run",
                "--model",
                str(model),
                "--data",
                str(data),
                "--output",
                str(output),
                "--accept",
                *flags.split(),
            ]
            subprocess.run([sys.executable, "-m", "quantrun", *command], check=True)
            report = json.loads((output / "report.json").read_text())
        peaks.append(rank_peaks(report))
        size = describe_bytes(report["checkpoints"][0]["source_weight_bytes"])
        print(f"{depth} layers, {size} of weights:", {name: describe_bytes(peak) for name, peak in peaks[-1].items()})
    growth = {name: peaks[1][name] / peaks[0][name] - 1 for name in peaks[0]}
    print("Growth:", {name: f"{fraction:+.1%}" for name, fraction in growth.items()})
    if max(growth.values()) >= ALLOWED_GROWTH:
        raise SystemExit(f"Peak memory grew by {ALLOWED_GROWTH:.0%} or more.")


def rank_peaks(report: dict[str, Any]) -> dict[str, int]:
    """Return each rank's peak host memory less its imports, and its peak GPU memory if it has a GPU."""
    peaks = {}
    for rank in report["ranks"]:
        peaks[f"rank {rank['rank']}"] = rank["peak_memory_bytes"] - rank["import_memory_bytes"]
        if rank["peak_gpu_memory_bytes"]:
            peaks[f"rank {rank['rank']} GPU"] = rank["peak_gpu_memory_bytes"]
    return peaks
