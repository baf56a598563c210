"""Real NeMo-Run, driven from NeMo's environment, in which none of quantrun's dependencies fit."""

import ast
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.cluster import private_cluster
from tests.support.jobs import child_environment, read_report, reader_python
from tests.support.models import CORPUS, ROOT

pytestmark = pytest.mark.slow

# Whatever a shell would make something of.
AWKWARD = 'it\'s $HOME; a `b` "c"'


@pytest.fixture(scope="module")
def bare_quantrun(tmp_path_factory):
    """As `pip install --no-deps` leaves it."""
    folder, source = tmp_path_factory.mktemp("site"), tmp_path_factory.mktemp("source")
    # Building leaves files where the source is.
    shutil.copytree(ROOT / "launcher", source / "launcher", ignore=shutil.ignore_patterns("*.egg-info"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", "--no-deps", "--target", folder, source]
    subprocess.run(command, check=True)
    return folder


def run_example(model, data, scratch, site, environment, *flags):
    python = Path(reader_python("nemo"))
    path = (
        environment["PATH"].replace(":", f":{python.parent}:", 1) if flags else f"{python.parent}:{environment['PATH']}"
    )
    environment = {**environment, "PATH": path, "PYTHONPATH": str(site), "NEMORUN_HOME": str(scratch / "nemo-run")}
    command = [python, ROOT / "examples" / "nemo_run_experiment.py", "--model", model, "--data", data, *flags]
    command += ["--output", scratch / AWKWARD, "--python", sys.executable]
    result = subprocess.run(command, cwd=scratch, env=environment, capture_output=True, text=True, timeout=1500)
    assert result.stdout.rstrip().endswith("}"), result.stdout[-3000:] + result.stderr[-3000:]
    states = ast.literal_eval(result.stdout.splitlines()[-1])
    assert (result.returncode == 0) == (set(states.values()) == {"SUCCEEDED"})
    return states


def check_both_outcomes(model, tmp_path, *arguments):
    for name in ("good", "bad"):
        (tmp_path / name).mkdir()
    states = run_example(model, CORPUS, tmp_path / "good", *arguments)
    assert states == {"fine_tune": "SUCCEEDED", "quantize": "SUCCEEDED"}
    quantized = tmp_path / "good" / AWKWARD / "quantized"
    assert json.loads((quantized / "hf_quant_config.json").read_text())["quantization"]["quant_algo"] == "FP8"
    states = run_example(model, tmp_path / "missing.json", tmp_path / "bad", *arguments)
    assert states == {"fine_tune": "SUCCEEDED", "quantize": "FAILED"}
    return [rank["host"] for rank in read_report(f"{quantized}.quantrun")["ranks"]]


def test_two_steps_under_torchrun(model, bare_quantrun, tmp_path):
    assert len(check_both_outcomes(model, tmp_path, bare_quantrun, child_environment())) == 2


@pytest.mark.release
def test_two_steps_on_slurm(model, bare_quantrun, tmp_path):
    with private_cluster(ACCOUNTING="1") as cluster:
        flags = "--partition", "debug", "--account", "test"
        hosts = check_both_outcomes(model, tmp_path, bare_quantrun, cluster.environment, *flags)
    assert sorted(hosts) == ["n1", "n2"]


def test_nemo_runs_command_line_finds_the_step(model, bare_quantrun, tmp_path):
    """That form runs in one environment, so NeMo-Run is lent to ours, behind our own packages."""
    (packages,) = Path(reader_python("nemo")).parents[1].glob("lib/*/site-packages")
    lend = f"import sys; sys.path += {[str(packages), str(bare_quantrun)]!r}; from nemo_run.__main__ import app; app()"
    settings = f"model_path={model} export_config.path={tmp_path / 'out'} quantization_config.algorithm=int4"
    settings += " export_config.export_format=nemo quantization_config.enable_kv_cache=False"
    environment = child_environment(NEMORUN_HOME=os.fspath(tmp_path))
    command = [sys.executable, "-c", lend, "quantrun", "ptq", *settings.split(), "--yes"]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    assert read_report(tmp_path / "out.quantrun")["checkpoints"][0]["algorithm"] == "int4"
