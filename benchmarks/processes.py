"""Running one contender in a fresh process, and what is measured of it."""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.workload import Workload

# Loading is left out of the peers' time. quantrun loads as it goes, and is charged for it.
TIMED_PHASES = ("load", "forward", "merge", "solve", "journal")


@dataclass(frozen=True)
class Cost:
    # Calibrating and solving.
    seconds: float
    process_seconds: float
    peak_bytes: int
    peak_gpu_bytes: int | None
    # quantrun's seconds by phase, on its slowest rank.
    phases: dict[str, float] = field(default_factory=dict)


def run_quantrun(workload: Workload, folder: Path, *flags: str, evaluates: bool = False) -> Cost:
    flags += ("--accept",) if evaluates else ("--no-eval",)
    process_seconds = _run(
        ["quantrun", "run", *workload.flags(), f"--output={folder}", "--overwrite", *flags], workload, folder
    )
    ranks = json.loads((folder / "report.json").read_text())["ranks"]
    by_rank = [{phase: rank["seconds"].get(phase, 0) for phase in TIMED_PHASES} for rank in ranks]
    slowest = max(by_rank, key=lambda phases: sum(phases.values()))
    return Cost(
        sum(slowest.values()),
        process_seconds,
        max(rank["peak_memory_bytes"] for rank in ranks),
        max(rank["peak_gpu_memory_bytes"] or 0 for rank in ranks) or None,
        slowest,
    )


def run_peer(workload: Workload, folder: Path, name: str) -> Cost:
    process_seconds = _run(["benchmarks.peers", name, workload.model_dump_json(), str(folder)], workload, folder)
    return Cost(process_seconds=process_seconds, **json.loads((folder / "measured.json").read_text()))


def _run(module_and_arguments: list[str], workload: Workload, folder: Path) -> float:
    folder.mkdir(parents=True, exist_ok=True)
    log = folder / "console.log"
    environment = {**os.environ, "OMP_NUM_THREADS": str(workload.threads)}
    started = time.perf_counter()
    with log.open("w") as file:
        ended = subprocess.run([sys.executable, "-m", *module_and_arguments], env=environment, stdout=file, stderr=file)
    if ended.returncode:
        raise SystemExit(f"{folder.name} failed with exit code {ended.returncode}: see {log}.")
    return time.perf_counter() - started
