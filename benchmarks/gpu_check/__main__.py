import json
import logging
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import torch
import transformers
import typer

from benchmarks.gpu_check.agreement import disagreements, report_of
from benchmarks.gpu_check.inputs import Inputs, make_inputs
from benchmarks.gpu_check.jobs import ALONE, layouts_for, small_jobs, timed_jobs, whole_job
from benchmarks.processes import TIMED_PHASES
from benchmarks.workload import Workload
from quantrun.activity import Activity
from quantrun.formats import FORMATS
from quantrun.job import Job
from quantrun.job_file import job_to_yaml
from quantrun.planning.forecast import forecast
from quantrun.planning.host import free_host_memory, usable_cores
from quantrun.planning.layout import Layout
from quantrun.planning.plan import make_plan
from quantrun.planning.workload import Machine
from quantrun.run.steps import run_rank
from quantrun.units import describe_bytes

# By library: its runs, each with the algorithm of quantrun's that it is compared to.
_PEERS = {
    "llmcompressor": {"llmcompressor-gptq": "int4_gptq", "llmcompressor-awq": "int4_awq"},
    "modelopt": {"modelopt-fp8": "fp8", "modelopt-awq": "int4_awq"},
}
_ALLOWED_OVER_PLAN = 1.25
_LOG_LINES_SHOWN = 40


@dataclass
class Check:
    inputs: Inputs
    device: str
    deadline: float
    failures: list[str] = field(default_factory=list)
    # Of calibrating and solving the large model, by algorithm.
    seconds: dict[str, float] = field(default_factory=dict)
    formats: set[str] = field(default_factory=set)

    def run(self, devices: int) -> None:
        references = small_jobs(self.inputs, "cpu", ALONE, "reference")
        for job in references.values():
            run_rank(job, torch.device("cpu"), Activity())
        timed = timed_jobs(self.inputs, self.device)
        self._compare([ALONE], references, timed.values())
        for name, job in timed.items():
            self._measure(name, job)
        (file := self.inputs.folder / "job.yaml").write_text(job_to_yaml(whole := whole_job(self.inputs, self.device)))
        self._python("quantrun", "run", str(file))
        self._measure("every algorithm, by 'quantrun run'", whole)
        print(f"Formats written and verified: {', '.join(name for name in FORMATS if name in self.formats)}.")
        self._check_expert_kernels()
        layouts = layouts_for(devices)
        for ranks in sorted({layout.ranks for layout in layouts}):
            self._compare([layout for layout in layouts if layout.ranks == ranks], references)
        for library, runs in _PEERS.items():
            self._race(library, runs)

    def _compare(self, layouts: list[Layout], references: dict[str, Job], others: Iterable[Job] = ()) -> None:
        """In one launch, which also takes the `others`."""
        cases = {layout: small_jobs(self.inputs, self.device, layout, str(layout)) for layout in layouts}
        jobs = [*(job for own in cases.values() for job in own.values()), *others]
        (listing := self.inputs.folder / "jobs.json").write_text(json.dumps([j.model_dump(mode="json") for j in jobs]))
        torchrun = "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
        self._python(*torchrun, f"--nproc-per-node={layouts[0].ranks}", "-m", f"{__package__}.ranks", str(listing))
        for layout, own in cases.items():
            for name, job in own.items():
                self._say(f"{layout} against the CPU, {name}", list(disagreements(job, references[name])))

    def _measure(self, name: str, job: Job) -> None:
        if (report := report_of(job)) is None:
            self._say(f"Large model, {name}", ["the job did not finish"])
            return
        (rank,), on_gpu = report["ranks"], self.device == "cuda"
        gpu_bytes = torch.cuda.get_device_properties(0).total_memory if on_gpu else 0
        machine = Machine(1, int(on_gpu), usable_cores(), gpu_bytes, free_host_memory())
        proposal = forecast(make_plan(job, "estimate"), machine).proposal
        planned, peak = proposal.need.peak(proposal.depth), rank["peak_gpu_memory_bytes"] or 0
        self.seconds[name] = sum(rank["seconds"].get(phase, 0) for phase in TIMED_PHASES)
        self.formats |= {entry["format"] for entry in report["checkpoints"] if entry["verification"]}
        phases = ", ".join(f"{phase} {spent:.1f}" for phase, spent in rank["seconds"].items())
        figures = f"{self.seconds[name]:.1f} s ({phases}); {describe_bytes(peak)} of GPU memory"
        problems = ["it took far more memory than planned"] * (peak > _ALLOWED_OVER_PLAN * planned)
        self._say(f"Large model, {name}: {figures}, {describe_bytes(planned)} planned", problems)
        shutil.rmtree(job.output.dir)

    def _check_expert_kernels(self) -> None:
        self._python(f"{__package__}.experts", str(file := self.inputs.folder / "experts.json"), self.device)
        if not file.exists():
            self._say("Experts' kernels", ["the comparison did not finish"])
            return
        for name, (figures, problems) in json.loads(file.read_bytes()).items():
            self._say(f"Experts' kernels, {name}: {figures}", problems)

    def _race(self, library: str, runs: dict[str, str]) -> None:
        """Another tool's failure is no failure of the check."""
        if not find_spec(library):
            print(f"{library} is not installed, so there is no ratio to it.")
            return
        inputs = self.inputs
        size = {"samples": inputs.samples, "seq_len": inputs.seq_len, "batch_size": 4, "group_size": 128}
        dtype = "bfloat16" if self.device == "cuda" else "float32"
        workload = Workload(model=str(inputs.folder / "large"), data=inputs.data, dtype=dtype, threads=1, **size)
        self._python(f"{__package__}.peers", str(inputs.folder), workload.model_dump_json(), *runs)
        for name, algorithm in runs.items():
            if (file := inputs.folder / f"{name}.json").exists() and algorithm in self.seconds:
                spent = json.loads(file.read_bytes())
                print(f"{name}: {spent:.1f} s, {spent / self.seconds[algorithm]:.2f} x the time of {algorithm}.")
            else:
                print(f"{name} gave no ratio.")

    def _python(self, module: str, *arguments: str) -> None:
        """Shows the end of the output if it fails or runs out of time, and any word of a fallback."""
        log = self.inputs.folder / "console.log"
        command = [sys.executable, "-m", module, *arguments]
        with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
            try:
                process.wait(max(0, self.deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                print(f"Out of time in {module}. --minutes gives more.")
                process.terminate()
        lines = log.read_text(errors="replace").splitlines()
        starts = [number for number, line in enumerate(lines) if "Traceback (most recent call last)" in line]
        shown = {own for start in starts[:5] for own in range(start, start + 2 * _LOG_LINES_SHOWN)}
        shown |= set(range(len(lines) - _LOG_LINES_SHOWN, len(lines)) if process.returncode else ())
        for number, line in enumerate(lines):
            if number in shown or "column by column" in line or "one by one" in line:
                print(f"    {line}")

    def _say(self, what: str, problems: list[str]) -> None:
        print(f"{'FAILED' if problems else 'ok':<7}{what}", *problems[:5], sep="\n         ")
        self.failures += [what] * bool(problems)


def main(
    cpu: Annotated[
        bool, typer.Option("--cpu", help="Try the check itself: on two CPU ranks, with a tiny model.")
    ] = False,
    minutes: Annotated[float, typer.Option(help="What has not run by then is stopped.")] = 9.5,
    scratch: Annotated[Path | None, typer.Option(help="A folder with 25 GB free. Default: TMPDIR.")] = None,
) -> None:
    """Run every algorithm and format on CUDA with NCCL, and hold the results to the CPU's and to the plan."""
    started, devices = time.monotonic(), 2 if cpu else torch.cuda.device_count()
    if not devices:
        raise SystemExit("torch sees no GPU. --cpu tries the check itself without one.")
    hardware = "CPU ranks" if cpu else f"x {torch.cuda.get_device_name(0)}"
    print(f"{devices} {hardware}, torch {torch.__version__}, transformers {transformers.__version__}")
    transformers.logging.disable_progress_bar()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory(prefix="gpu-check-", dir=scratch) as folder:
        inputs = make_inputs(Path(folder).absolute(), is_full_size=not cpu)
        check = Check(inputs, "cpu" if cpu else "cuda", started + 60 * minutes)
        check.run(devices)
    print(f"{len(check.failures)} checks failed, in {(time.monotonic() - started) / 60:.1f} minutes.")
    raise typer.Exit(bool(check.failures))


if __name__ == "__main__":
    typer.run(main)
