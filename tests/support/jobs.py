"""Making and running jobs: in this process, on ranks that take many jobs per launch, or as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from transformers import AutoTokenizer

from quantrun.config.file import build_job, job_to_yaml, parse_assignments
from quantrun.data.select import choose_samples
from quantrun.distributed.megatron import parallel_state
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity
from tests.support.models import CORPUS, ROOT
from tests.support.preloaded import Forked, can_fork

# Tests of the CUDA path set this to cuda. All others stay on CPU, where any number of ranks can run.
DEVICE = os.environ.get("QUANTRUN_TEST_DEVICE", "cpu")


# For tests of other things than who loads a checkpoint.
ANY_ENGINE = "output.engine=transformers,vllm"


def make_job(model, output, *assignments, algorithm="int4_gptq", data=CORPUS):
    settings = {
        "model": str(model),
        "quantization": algorithm,
        "data": {"source": str(data), "samples": 10, "seq_len": 64, "batch_size": 2},
        "evaluation": {"enabled": False},
        "engine": {"device": DEVICE},
        "output": str(output),
    }
    return build_job(settings, parse_assignments(assignments))


def job_file(folder, model, *settings, output="out", **options):
    path = folder / "job.yaml"
    path.write_text(job_to_yaml(make_job(model, folder / output, *settings, **options)))
    return path


def errors(stderr):
    return [line for line in stderr.splitlines() if line.startswith("error: ")]


def imported(result):
    """Of a process that ran with PYTHONPROFILEIMPORTTIME."""
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


def run_here(job, activity=None):
    run_rank(job, torch.device("cuda", 0) if DEVICE == "cuda" else torch.device("cpu"), activity or Activity())
    return read_report(job.output.dir if job.output.export else Path(job.output.dir, "work"))


def fail(job, error, message, activity=None):
    """A failed rank leaves its groups for the end of the process to free, which does not come here."""
    with pytest.raises(error, match=message):
        run_here(job, activity)
    if dist.is_initialized():
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def weights(output):
    return (output / "hf" / "model.safetensors").read_bytes()


def samples_of(job):
    return choose_samples(job.data, job.data.seq_len, AutoTokenizer.from_pretrained(job.model.source)).sequences


def read_report(output):
    return json.loads(Path(output, "report.json").read_text())


def reader_python(name):
    return subprocess.check_output([ROOT / "scripts" / "reader-env", name], text=True).strip()


def torchrun_command(ranks, *arguments, python=sys.executable):
    command = [python, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return [*command, f"--nproc-per-node={ranks}", *map(str, arguments)]


def torchrun(ranks, *arguments, python=sys.executable, cold=False):
    return _finish(torchrun_command(ranks, *arguments, python=python), cold)


def run_on_ranks(ranks, jobs, scratch):
    """Runs all `jobs` in one launch."""
    listing = scratch / f"jobs-{ranks}.json"
    listing.write_text(json.dumps([job.model_dump(mode="json") for job in jobs]))
    result = torchrun(ranks, "-m", "tests.support.probed_rank", listing)
    assert result.returncode == 0, result.stderr[-6000:]


def quantrun_command(*arguments):
    return [sys.executable, "-m", "quantrun", *map(str, arguments)]


def quantrun(*arguments, **environment):
    return _finish(quantrun_command(*arguments), **environment)


def child_environment(**extra):
    hidden_gpus = {"CUDA_VISIBLE_DEVICES": ""} if DEVICE == "cpu" else {}
    return {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", **hidden_gpus, **extra}


def _finish(command, cold=False, **environment):
    """Runs the command to its end. With `cold`, and if its environment needs that, in a new interpreter."""
    environment = child_environment(**environment)
    if cold or DEVICE != "cpu" or not can_fork(command, environment):
        return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=900)
    process = Forked(command, ROOT, environment)
    try:
        output = process.communicate(timeout=900)
    finally:
        process.kill()
    return subprocess.CompletedProcess(command, process.returncode, *output)
