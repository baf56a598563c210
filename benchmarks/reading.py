"""How much of the source a job reads, and how well it hides slow reads. As a program, it is one rank of such a job."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Annotated, Any, BinaryIO
from unittest import mock

import torch
import typer

from benchmarks.random_models import save_random_llama, save_random_mixture
from quantrun.config.file import build_job
from quantrun.models.on_disk import OnDisk
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity

_MOST_BYTES, _MOST_SLOWDOWN = 2.2, 1.3


def reading(
    data: Annotated[Path, typer.Option(help="Calibration text.")],
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    algorithm: str = "int4_gptq",
    ranks: int = 4,
) -> None:
    """Bytes that all DP ranks read to calibrate and solve, and their time with reads as slow as the compute."""
    print("| Model | Read / source | Seconds | With slow reads | Ratio |\n|---|---|---|---|---|")
    is_over = False
    with tempfile.TemporaryDirectory(prefix="quantrun-reading-") as name:
        scratch = Path(name)
        save_random_llama(scratch / "dense", tokenizer, layers=32, hidden=512, intermediate=1536)
        save_random_mixture(scratch / "mixture", tokenizer, layers=32, hidden=256, experts=32)
        for model in (scratch / "dense", scratch / "mixture"):
            settings = {
                "model": str(model),
                "quantization": algorithm,
                "data": {"source": str(data.absolute()), "samples": 16, "seq_len": 256},
                "evaluation": {"enabled": False},
                "parallel": {"dp": ranks, "ep": 1},
                "output": {"dir": str(scratch / "out"), "export": False},
            }
            read, seconds = _run(settings, ranks, 0)
            _, slowed = _run(settings, ranks, seconds * ranks / read)
            share = read / sum(file.stat().st_size for file in model.glob("*.safetensors"))
            print(f"| {model.name} | {share:.2f} | {seconds:.1f} | {slowed:.1f} | {slowed / seconds:.2f} |", flush=True)
            is_over |= share > _MOST_BYTES or slowed / seconds > _MOST_SLOWDOWN
    raise typer.Exit(int(is_over))


def _run(settings: dict[str, Any], ranks: int, seconds_per_byte: float) -> tuple[int, float]:
    """Return the bytes that all ranks read, and the job's seconds without imports."""
    output = Path(settings["output"]["dir"])
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    rank = ["-m", __name__, json.dumps(settings), str(seconds_per_byte)]
    ended = subprocess.run([*torchrun, f"--nproc-per-node={ranks}", *rank], capture_output=True, text=True)
    if ended.returncode:
        raise SystemExit(ended.stderr)
    read = sum(int(file.read_text()) for file in output.glob("read-*"))
    seconds = json.loads((output / "work/report.json").read_text())["ranks"][0]["seconds"]["total"]
    shutil.rmtree(output)
    return read, seconds


def _as_a_rank(settings: dict[str, Any], seconds_per_byte: float) -> None:
    """Run the job on a storage that serves this rank one read at a time, at the given pace."""
    storage, fill, read, free_at = threading.Lock(), OnDisk._fill, 0, 0.0

    def slow_fill(tensor: OnDisk, file: BinaryIO, target: memoryview, offset: int) -> None:
        nonlocal read, free_at
        with storage:
            read += len(target)
            done_at = free_at = max(free_at, time.monotonic()) + len(target) * seconds_per_byte
        if seconds_per_byte:
            time.sleep(max(0, done_at - time.monotonic()))
        fill(tensor, file, target, offset)

    with mock.patch.object(OnDisk, "_fill", slow_fill):
        run_rank(build_job(settings, {}), torch.device("cpu"), Activity())
    Path(settings["output"]["dir"], f"read-{os.environ['RANK']}").write_text(str(read))


if __name__ == "__main__":
    _as_a_rank(json.loads(sys.argv[1]), float(sys.argv[2]))
