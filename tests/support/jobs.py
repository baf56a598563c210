"""Making and running jobs: in this process, on ranks that take many jobs per launch, or as a user does."""

import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from transformers import AutoTokenizer

from quantrun.activity import Activity
from quantrun.data.samples import choose_samples
from quantrun.job_file import build_job, parse_assignments
from quantrun.run.steps import run_rank
from tests.support.models import CORPUS, ROOT

# Tests of the CUDA path set this to cuda. All others stay on CPU, where any number of ranks can run.
DEVICE = os.environ.get("QUANTRUN_TEST_DEVICE", "cpu")


def make_job(model, output, *assignments, algorithm="int4_gptq", data=CORPUS):
    settings = {
        "model": str(model),
        "quantization": algorithm,
        "data": {"source": str(data), "samples": 10, "seq_len": 64, "batch_size": 2},
        "engine": {"device": DEVICE},
        "output": str(output),
    }
    return build_job(settings, parse_assignments(assignments))


def run_here(job):
    run_rank(job, torch.device("cuda", 0) if DEVICE == "cuda" else torch.device("cpu"), Activity())
    return read_report(job.output.dir)


def samples_of(job):
    return choose_samples(job.data, job.data.seq_len, AutoTokenizer.from_pretrained(job.model.source)).sequences


def read_report(output):
    return json.loads(Path(output, "report.json").read_text())


def torchrun(ranks, *arguments):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    return _finish([*command, f"--nproc-per-node={ranks}", *map(str, arguments)])


def run_on_ranks(ranks, jobs, scratch):
    """One launch for all `jobs`, since importing takes longer than they do."""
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


def _finish(command, **environment):
    return subprocess.run(
        command, cwd=ROOT, env=child_environment(**environment), capture_output=True, text=True, timeout=900
    )
