"""How fast an export is against copying its source, and whether its memory follows the model's depth."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from benchmarks.random_models import save_random_llama, save_random_mixture
from quantrun.process.host import usable_cores
from quantrun.units import describe_bytes

# Algorithms that need no data, in the formats that hold them. Others have the same layouts.
_CASES = (
    ("int4", "hf", 1),
    ("int4", "modelopt", 1),
    ("int4", "gptq", 1),
    ("int4", "trtllm", 8),
    ("fp8_dynamic", "hf", 1),
    ("nvfp4_weight", "modelopt", 1),
    ("no_quant", "trtllm", 8),
)
_ALLOWED_SLOWDOWN = 1.2
_LEAST_SPEED_UP = 1.7
# What `quantrun export` does once it has started. Its imports would flatter the run, which has made them already.
_TIMED_EXPORT = """
import pathlib, sys, time
from quantrun.export.command import export_later
started = time.perf_counter()
export_later(pathlib.Path(sys.argv[1]), {})
print(time.perf_counter() - started)
"""


def export(
    scratch: Annotated[Path | None, typer.Option(help="A folder on the disk to measure.")] = None,
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    layers: int = 32,
    rounds: int = 3,
) -> None:
    """The whole `quantrun export` process against cp and sync. Its memory also at a tenth of the depth."""
    with tempfile.TemporaryDirectory(prefix="quantrun-export-", dir=scratch) as name:
        folder = Path(name)
        shallow, deep = (_journal(folder / str(depth), tokenizer, depth) for depth in (max(1, layers // 10), layers))
        size = sum(file.stat().st_size for file in (deep / "model").iterdir())
        print(
            f"Source: {describe_bytes(size)}\n| Export | Seconds | Copy | Share of its speed | Peak memory | Shallow |"
        )
        print("|---|---|---|---|---|---|")
        for case in _CASES:
            copies, exports = zip(*((_copy(deep), _export(deep, *case)) for _ in range(rounds)), strict=True)
            seconds, peak = median(seconds for seconds, _ in exports), max(peak for _, peak in exports)
            times = f"{seconds:.1f} | {median(copies):.1f} | {median(copies) / seconds:.2f}"
            peaks = f"{describe_bytes(peak)} | {describe_bytes(_export(shallow, *case)[1])}"
            print("| {}, {}, TP {} | {} | {} |".format(*case, times, peaks), flush=True)


def export_in_run(
    scratch: Annotated[Path | None, typer.Option(help="A folder on the disk to measure.")] = None,
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    layers: int = 16,
    rounds: int = 3,
    threads: int = usable_cores(),
) -> None:
    """Exporting and verifying int4 inside `quantrun run`, against `quantrun export`. Fails over 1.2 times."""
    os.environ["OMP_NUM_THREADS"] = str(threads)
    with tempfile.TemporaryDirectory(prefix="quantrun-export-", dir=scratch) as name:
        model, output, inside, alone = Path(name, "model"), Path(name, "out"), [], []
        save_random_llama(model, tokenizer, layers, hidden=2048, intermediate=8192)
        for _ in range(rounds):
            _measured("run", f"--model={model}", "--algorithm=int4", f"--output={output}", "--dp=1", "--accept")
            seconds = json.loads((output / "report.json").read_text())["ranks"][0]["seconds"]
            inside.append(seconds["export"] + seconds["verify"])
            alone.append(_export_again(output, os.sched_getaffinity(0)))
            shutil.rmtree(output)
    ratio = median(inside) / median(alone)
    print(f"Inside the run {median(inside):.1f} s, alone {median(alone):.1f} s: {ratio:.2f} times as long.")
    if ratio > _ALLOWED_SLOWDOWN:
        raise SystemExit(f"The export inside the run took more than {_ALLOWED_SLOWDOWN} times as long.")


def export_cores(
    scratch: Annotated[Path | None, typer.Option(help="A folder on the disk to measure.")] = None,
    tokenizer: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    rounds: int = 3,
) -> None:
    """Exporting and verifying int4 on one core and on two, and with ten times the experts. Without imports."""
    models = {
        "dense": partial(save_random_llama, layers=32, hidden=2048, intermediate=8192),
        "20 experts": partial(save_random_mixture, layers=8, hidden=512, experts=20),
        "200 experts": partial(save_random_mixture, layers=8, hidden=512, experts=200),
    }
    print("| Model | One core | Two cores | Speed-up |\n|---|---|---|---|")
    cores, seconds = sorted(os.sched_getaffinity(0)), {}
    for name, save in models.items():
        with tempfile.TemporaryDirectory(prefix="quantrun-export-", dir=scratch) as folder:
            model, output = Path(folder, "model"), Path(folder, "out")
            save(model, tokenizer)
            _measured("run", f"--model={model}", "--algorithm=int4", f"--output={output}", "--dp=1", "--no-eval")
            pairs = [[_export_again(output, cores[:count]) for count in (1, 2)] for _ in range(rounds)]
        one, two = seconds[name] = [median(times) for times in zip(*pairs, strict=True)]
        print(f"| {name} | {one:.1f} s | {two:.1f} s | {one / two:.2f} |", flush=True)
    growth = seconds["200 experts"][1] / seconds["20 experts"][1]
    print(f"Ten times the experts take {growth:.1f} times as long.")
    is_slow = any(seconds[name][0] / seconds[name][1] < _LEAST_SPEED_UP for name in ("dense", "200 experts"))
    raise typer.Exit(int(is_slow or growth > 10))


def _export_again(output: Path, cores: Iterable[int]) -> float:
    """Return the seconds that exporting a job's `hf` checkpoint anew takes on these cores."""
    shutil.rmtree(output / "hf")
    os.sync()
    command = ["taskset", "-c", ",".join(map(str, cores)), sys.executable, "-c", _TIMED_EXPORT, str(output)]
    return float(subprocess.run(command, capture_output=True, check=True).stdout)


def _journal(folder: Path, tokenizer: str, layers: int) -> Path:
    save_random_llama(folder / "model", tokenizer, layers, hidden=2048, intermediate=8192)
    algorithms = ",".join(dict.fromkeys(algorithm for algorithm, _, _ in _CASES))
    _measured(
        "run",
        f"--model={folder / 'model'}",
        f"--algorithm={algorithms}",
        f"--output={folder / 'out'}",
        "--dp=1",
        "--no-eval",
    )
    for checkpoint in folder.glob("out/*/hf"):
        shutil.rmtree(checkpoint)
    return folder


def _copy(folder: Path) -> float:
    """Return the seconds that copying the model takes, with a sync, as an export also ends with its bytes on disk."""
    os.sync()
    started = time.perf_counter()
    subprocess.run(["cp", "-r", "--reflink=never", folder / "model", folder / "copy"], check=True)
    os.sync()
    seconds = time.perf_counter() - started
    shutil.rmtree(folder / "copy")
    return seconds


def _export(folder: Path, algorithm: str, format_name: str, tp: int) -> tuple[float, int]:
    flags = f"--algorithm={algorithm}", f"--format={format_name}", f"--inference-tp={tp}"
    measured = _measured("export", str(folder / "out"), *flags)
    shutil.rmtree(folder / "out" / algorithm / format_name)
    return measured


def _measured(*arguments: str) -> tuple[float, int]:
    """Run quantrun, and return its seconds and peak resident bytes.

    GNU time starts it, as the peak of a direct child would start from this process's.
    """
    os.sync()
    command = ["time", "--format=%e %M", sys.executable, "-m", "quantrun", *arguments]
    ended = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if ended.returncode:
        raise SystemExit(ended.stderr)
    seconds, kibibytes = ended.stderr.splitlines()[-1].split()
    return float(seconds), int(kibibytes) * 1024
