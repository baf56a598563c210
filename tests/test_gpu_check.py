"""scripts/gpu-check on CPU, so that it works when it meets a GPU."""

import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.gpu_check import experts
from benchmarks.gpu_check.agreement import disagreements
from quantrun.engine.expert_kernels import RoutedOnDevice
from quantrun.families import GroupId
from quantrun.formats import FORMATS
from quantrun.journal import Journal
from tests.support.jobs import child_environment, make_job, run_here
from tests.support.models import ROOT
from tests.support.simulated_gpu import GPU, simulated_gpu


@pytest.mark.slow
def test_the_whole_check_passes_on_two_cpu_ranks(tmp_path):
    command = [ROOT / "scripts" / "gpu-check", "--cpu", "--minutes=20", f"--scratch={tmp_path}"]
    environment = child_environment(QUANTRUN_PYTHON=sys.executable)
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"Formats written and verified: {', '.join(FORMATS)}." in result.stdout
    assert result.stdout.count("against the CPU") == 16 and result.stdout.count("x the time of") == 4
    assert "ok     Experts' kernels, a tiny layer" in result.stdout
    assert not any(tmp_path.iterdir())


def test_a_wrong_kernel_is_found(monkeypatch):
    (shape,), times = experts.TINY_SHAPES.values(), RoutedOnDevice.times
    with simulated_gpu():
        assert experts.compare(shape, GPU)[1] == []
        monkeypatch.setattr(RoutedOnDevice, "times", lambda *arguments: 1.05 * times(*arguments))
        assert experts.compare(shape, GPU)[1] == ["the products are 5.0e-02 from torch's"]


def shifted_codes(solved):
    return replace(
        solved, linears={path: replace(own, codes=own.codes.roll(1)) for path, own in solved.linears.items()}
    )


def larger(part):
    def change(solved):
        linears = {path: replace(own, **{part: getattr(own, part) * 1.001}) for path, own in solved.linears.items()}
        return replace(solved, linears=linears)

    return change


def worse(solved):
    records = {path: replace(own, relative_error=own.relative_error * 1.02) for path, own in solved.records.items()}
    return replace(solved, records=records)


def test_a_wrong_result_is_found(saved_model, tmp_path):
    job, reference, unrun = (
        make_job(saved_model(), tmp_path / name, "output.export=no", algorithm="int8,int4_gptq") for name in "abc"
    )
    run_here(job)
    run_here(reference)
    assert not list(disagreements(job, reference)) and list(disagreements(unrun, reference))
    journal, entry = Journal(tmp_path / "a/work/journal"), GroupId(4, "down")
    for algorithm, change, said in [
        ("int8", shifted_codes, "of the codes"),
        ("int8", larger("scale"), "of the scales"),
        ("int8", larger("input_scale"), "input_scale is 1.0e-03"),
        ("int4_gptq", worse, "output error"),
    ]:
        journal.write(algorithm, entry, change(right := journal.read(algorithm, entry)))
        (problem,) = disagreements(job, reference)
        assert said in problem
        journal.write(algorithm, entry, right)
