"""Both ways to start, and how each of them ends, with real processes."""

import signal
import subprocess
import time

import psutil
import pytest

from quantrun.job_file import job_to_yaml
from tests.support.jobs import child_environment, make_job, quantrun, quantrun_command, read_report, torchrun
from tests.support.models import edit_tensors, save_model


def job_file(tmp_path, model, *settings, output="out"):
    path = tmp_path / "job.yaml"
    path.write_text(job_to_yaml(make_job(model, tmp_path / output, *settings)))
    return path


def errors(stderr):
    return [line for line in stderr.splitlines() if line.startswith("error: ")]


def test_it_starts_its_own_ranks_and_keeps_odd_paths_as_text(model, tmp_path):
    odd = "a b $(touch x) 'q\" ${local_rank} %j,é"
    result = quantrun("run", job_file(tmp_path, model.rename(tmp_path / f"m {odd}"), output=odd), "--pp", 2)
    assert result.returncode == 0, result.stderr
    assert [rank["layers"] for rank in read_report(tmp_path / odd)["ranks"]] == [[0, 1, 2], [3, 4]]
    assert result.stderr.count("Samples: ") == 1 and "Warning" not in result.stderr and "\x1b" not in result.stderr


def test_ranks_from_the_users_torchrun_become_replicas(model, tmp_path):
    result = torchrun(2, "-m", "quantrun", "run", job_file(tmp_path, model))
    assert result.returncode == 0, result.stderr
    assert read_report(tmp_path / "out")["layout"] == {"tp": 1, "pp": 1, "dp": 2}


def test_too_few_ranks_are_refused_once(model, tmp_path):
    result = torchrun(2, "-m", "quantrun", "run", job_file(tmp_path, model), "--tp", 2, "--pp", 2)
    assert result.returncode != 0 and not (tmp_path / "out").exists()
    (message,) = errors(result.stderr)
    assert "needs a multiple of 4 ranks, but the job was started with 2" in message


def test_a_refusal_from_the_ranks_is_one_line_and_exit_2(model, tmp_path):
    (model / "tokenizer.json").write_text("{")
    result = quantrun("run", job_file(tmp_path, model), "--dp", 2)
    assert result.returncode == 2 and not (tmp_path / "out").exists()
    assert result.stderr.count("\n") == 1 and "cannot load the tokenizer" in result.stderr


@pytest.mark.parametrize(
    ("value", "layout", "message"),
    [
        (float("nan"), "--tp", "rank 1 failed while loading layer 3: model.layers.3.mlp.up_proj.weight in"),
        (3e38, "--pp", "rank 1 failed while running layer 3: the input of model.layers.3.mlp.down_proj holds NaN"),
    ],
    ids=["weight", "activation"],
)
def test_a_failing_rank_ends_the_job_and_is_named(value, layout, message, model, tmp_path):
    edit_tensors(model, lambda tensors: tensors["model.layers.3.mlp.up_proj.weight"][-1].fill_(value))
    result = quantrun("run", job_file(tmp_path, model), layout, 2)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    (said,) = errors(result.stderr)
    assert message in said and not (tmp_path / "out" / "hf").exists()


@pytest.fixture
def running_job(tmp_path):
    """A launcher and its two ranks, once they have journalled something and have much left."""
    model = save_model(tmp_path / "model", num_hidden_layers=120)
    path = job_file(tmp_path, model, "engine.window=2", "data.samples=60")
    command = quantrun_command("run", path, "--pp", 2)
    with subprocess.Popen(command, env=child_environment(), stderr=subprocess.PIPE, text=True) as launcher:
        while not any(tmp_path.glob("out/work/journal/*/0003.*")):
            assert launcher.poll() is None, launcher.stderr.read()
            time.sleep(0.05)
        ranks = {int(child.environ()["RANK"]): child for child in psutil.Process(launcher.pid).children()}
        yield launcher, ranks, path
        launcher.kill()


def test_a_killed_rank_is_named_and_the_job_continues_on_another_layout(running_job, tmp_path):
    launcher, ranks, path = running_job
    ranks[1].kill()
    (message,) = errors(launcher.communicate(timeout=60)[1])
    assert launcher.returncode == 1 and "rank 1 was killed by SIGKILL while" in message and "layer" in message
    assert not ranks[0].is_running() and not (tmp_path / "out" / "hf").exists()
    assert quantrun("run", path, "--dp", 1).returncode == 0
    assert read_report(tmp_path / "out")["ranks"][0]["groups_reused"] >= 8


@pytest.mark.parametrize(("sent", "exit_code"), [(signal.SIGTERM, 75), (signal.SIGKILL, -signal.SIGKILL)])
def test_no_rank_outlives_its_launcher(running_job, sent, exit_code, tmp_path):
    launcher, _, _ = running_job
    launcher.send_signal(sent)
    # The ranks hold the same pipe, so it closes only when they are gone.
    launcher.communicate(timeout=60)
    assert launcher.returncode == exit_code and not (tmp_path / "out" / "hf").exists()
