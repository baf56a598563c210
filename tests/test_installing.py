"""The package as it is installed. scripts/install-check does the same with clean environments and a real model."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from quantrun import __version__
from tests.support.jobs import child_environment, quantrun, read_report
from tests.support.models import ROOT


@pytest.mark.slow
def test_the_wheel_holds_every_file_and_runs_the_demo_job_anywhere(saved_model, tmp_path):
    litter = shutil.ignore_patterns("__pycache__", "*.egg-info")
    package = shutil.copytree(ROOT / "launcher", tmp_path / "clone" / "launcher", ignore=litter)
    files = {str(file.relative_to(package)) for file in package.rglob("*") if file.is_file()}
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, package.parent)
    build = f"from setuptools.build_meta import build_wheel; build_wheel({str(tmp_path)!r})"
    subprocess.run([sys.executable, "-c", build], cwd=package.parent, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == files
        wheel.extractall(site := tmp_path / "site")

    (elsewhere := tmp_path / "elsewhere").mkdir()
    command = [sys.executable, "-m", "quantrun", "run", ROOT / "jobs/demo.yaml", f"--model={saved_model()}", "--pp=1"]
    environment = child_environment(PYTHONPATH=str(site))
    result = subprocess.run(command, cwd=elsewhere, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    report = read_report(elsewhere / "out/demo")
    assert report["data"]["samples"] == 16 and report["job"]["data"]["source"] == "demo_corpus"
    where = [sys.executable, "-c", "import quantrun; print(quantrun.__file__)"]
    assert subprocess.check_output(where, cwd=elsewhere, env=environment, text=True).startswith(str(site))


def test_it_tells_its_version():
    assert quantrun("--version").stdout == f"quantrun {__version__}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("sub", ["submit"]),
        ("run --algo", ["--algorithm"]),
        ("run --algorithm fp8,int4_", ["fp8,int4_awq", "fp8,int4_gptq"]),
        ("export out --format t", ["trtllm", "torchao"]),
        ("plan --set engine.wi", ["engine.window"]),
    ],
)
def test_bash_completes(typed, offered):
    script = f"""
        eval "$(quantrun --show-completion)"
        COMP_WORDS=(quantrun {typed}) COMP_CWORD={len(typed.split())}
        _quantrun_completion quantrun
        echo "${{COMPREPLY[@]}}"
    """
    environment = child_environment(PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == offered
