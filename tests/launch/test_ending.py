"""Real ranks that are stopped, killed or stuck on this machine, and the runs that continue after them."""

import json
import random
import shlex
import signal
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from unittest import mock

import psutil
import pytest

from quantrun.slurm.status import job_status
from quantrun.store.folder import OutputFolder
from tests.support.families import CONFIGS, save_family
from tests.support.jobs import (
    child_environment,
    errors,
    job_file,
    make_job,
    quantrun,
    quantrun_command,
    read_report,
    run_here,
    torchrun_command,
)
from tests.support.long_job import LAYERS, SETTINGS, assert_agrees, journalled_layers, layers_run
from tests.support.models import ROOT
from tests.support.preloaded import Forked
from tests.support.waiting import wait_until

HOST = socket.gethostname()


@contextmanager
def started(command, **environment):
    launcher = Forked(command, ROOT, child_environment(**environment))
    try:
        yield launcher
    finally:
        kill_all(launcher)
        launcher.communicate(timeout=90)


def kill_all(launcher):
    if launcher.poll() is None:
        ranks = psutil.Process(launcher.pid).children(recursive=True)
        for process in [*ranks, launcher]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        # The kernel closes a killed process's pipes a moment before it is dead.
        wait_until(lambda: all(map(is_dead, ranks)), pause=0.02)


def is_dead(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


def ranks_at(layers, launcher, out):
    """Waits until so many layers are journalled."""
    wait_until(lambda: journalled_layers(out) >= layers or launcher.poll() is not None, pause=0.02)
    assert launcher.poll() is None, launcher.communicate()[1]
    return {state.rank: psutil.Process(state.pid) for state in OutputFolder(out).latest_run().ranks()}


def cause_of(launcher):
    """The ranks hold the same pipe, so it closes only when they are gone."""
    said = launcher.communicate(timeout=90)[1]
    assert "Traceback" not in said
    (message,) = errors(said)
    return message


def continue_here(long_job, out):
    report = run_here(make_job(long_job.model, out, *SETTINGS, "engine.window=16"))
    long_job.assert_matches(out)
    return report


@pytest.mark.slow
def test_a_killed_rank_is_named_and_the_job_continues_on_another_layout(long_job, tmp_path):
    out = tmp_path / "out"
    with started(quantrun_command("run", long_job.file(tmp_path), "--pp", 2)) as launcher:
        ranks = ranks_at(4, launcher, out)
        assert job_status(OutputFolder(out)).state == "running"
        ranks[1].kill()
        message = cause_of(launcher)
    assert launcher.returncode == 1 and f"rank 1 on {HOST} was killed by SIGKILL while" in message
    assert "layer" in message and not ranks[0].is_running() and not (out / "hf").exists()
    status = quantrun("status", out)
    assert status.returncode == 1 and message.removeprefix("error: ") in status.stdout
    assert continue_here(long_job, out)["ranks"][0]["groups_reused"] >= 8


@pytest.mark.parametrize(
    ("sent", "layout"),
    [
        (signal.SIGTERM, ["--pp", 2]),
        (signal.SIGINT, ["--tp", 2, "--dp", 2]),
        (signal.SIGUSR1, ["--tp", 2, "--pp", 2]),
    ],
)
@pytest.mark.slow
def test_a_signal_saves_and_nothing_is_replayed(sent, layout, long_job, tmp_path):
    out = tmp_path / "out"
    with started(quantrun_command("run", long_job.file(tmp_path), *layout)) as launcher:
        ranks_at(6, launcher, out)
        launcher.send_signal(sent)
        message = cause_of(launcher)
    status = job_status(OutputFolder(out))
    assert (launcher.returncode, status.state) == (75, "stopped")
    assert f"with {status.layers_done} of {LAYERS} layers saved" in message and status.layers_done >= 4
    continue_here(long_job, out)
    assert layers_run(out) == list(range(status.layers_done, LAYERS))


@pytest.mark.slow
def test_a_rank_that_is_suspended_for_a_while_goes_on(long_job, tmp_path):
    with started(quantrun_command("run", long_job.file(tmp_path))) as launcher:
        rank = ranks_at(2, launcher, tmp_path / "out")[0]
        rank.suspend()
        time.sleep(1.5)
        rank.resume()
        said = launcher.communicate(timeout=180)[1]
    assert launcher.returncode == 0, said


@pytest.mark.slow
def test_no_rank_outlives_a_launcher_that_is_killed(long_job, tmp_path):
    with started(quantrun_command("run", long_job.file(tmp_path), "--pp", 2)) as launcher:
        ranks_at(4, launcher, tmp_path / "out")
        launcher.kill()
        assert "the launcher of rank" in cause_of(launcher) and not (tmp_path / "out" / "hf").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "cause"), [("torchrun", "layers saved"), (1, f"rank 1 on {HOST} died while")])
def test_under_the_users_torchrun(victim, cause, long_job, tmp_path):
    command = torchrun_command(2, "-m", "quantrun", "run", long_job.file(tmp_path), "--pp=2")
    with started(command) as launcher:
        ranks = ranks_at(4, launcher, tmp_path / "out")
        launcher.terminate() if victim == "torchrun" else ranks[victim].kill()
        (message,) = errors(launcher.communicate(timeout=90)[1])
    assert cause in message


@pytest.mark.slow
def test_a_frozen_rank_ends_the_job_after_the_timeout(long_job, tmp_path):
    job = long_job.file(tmp_path, "parallel.timeout_minutes=0.1")
    with started(quantrun_command("run", job, "--pp", 2)) as launcher:
        ranks = ranks_at(4, launcher, tmp_path / "out")
        ranks[1].suspend()
        assert f"rank 1 on {HOST} stopped responding while" in cause_of(launcher)
    assert launcher.returncode == 1 and not ranks[1].is_running()


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_a_stop_does_not_wait_for_a_frozen_rank(stages, long_job, tmp_path):
    """Nothing else would end it within the 90 seconds that `cause_of` waits."""
    with started(quantrun_command("run", long_job.file(tmp_path), "--pp", stages)) as launcher:
        frozen = ranks_at(4, launcher, tmp_path / "out")[stages - 1]
        frozen.suspend()
        launcher.terminate()
        assert f"could not save because rank {stages - 1} on {HOST} stopped responding" in cause_of(launcher)
    assert launcher.returncode == 75 and is_dead(frozen)
    assert job_status(OutputFolder(tmp_path / "out")).state == "stopped"


@pytest.mark.slow
def test_a_stop_under_the_users_torchrun_names_a_frozen_rank(long_job, tmp_path):
    command = torchrun_command(2, "-m", "quantrun", "run", long_job.file(tmp_path), "--pp=2")
    with started(command) as launcher:
        ranks_at(4, launcher, tmp_path / "out")[1].suspend()
        launcher.terminate()
        (message,) = errors(launcher.communicate(timeout=90)[1])
    assert f"could not save because rank 1 on {HOST} stopped responding" in message


@pytest.mark.slow
def test_a_rank_that_freezes_while_it_prepares_ends_the_job(model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, signal\nfrom quantrun.launch import watchdog\nfrom quantrun.store.folder import OutputFolder\n"
        "watchdog._SILENT_SECONDS = 10\nOutputFolder.claim = lambda *_, **__: os.kill(os.getpid(), signal.SIGSTOP)\n"
    )
    command = quantrun_command("run", job_file(tmp_path, model), "--pp", 2)
    with started(command, PYTHONPATH=f"{tmp_path}:{ROOT / 'launcher'}") as launcher:
        assert f"rank 0 on {HOST} stopped responding while preparing the job" in cause_of(launcher)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("time.sleep(600)", f"rank 1 on {HOST} is stuck while running layer 3. The others waited 0.1 minutes"),
        ("__import__('torch').empty(2**50)", "running layer 3: out of memory. Lower --batch-size or engine.window"),
    ],
    ids=["stuck", "out-of-memory"],
)
def test_a_fault_in_one_rank_is_named(fault, cause, long_job, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import time\nfrom quantrun.process.activity import Activity\nbegin = Activity.begin\n"
        f"Activity.begin = lambda self, *step: (begin(self, *step), step[0] == 'running layer 3' and {fault})\n"
    )
    job = long_job.file(tmp_path, "parallel.timeout_minutes=0.1")
    with started(quantrun_command("run", job, "--pp", 2), PYTHONPATH=f"{tmp_path}:{ROOT / 'launcher'}") as launcher:
        assert cause in cause_of(launcher)
    assert launcher.returncode == 1


@pytest.mark.slow
def test_a_disk_that_fills_is_the_one_cause_and_the_job_goes_on_with_more_room(model, tmp_path):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")
    disk, out = tmp_path / "disk", tmp_path / "disk" / "out"
    disk.mkdir()
    run_here(make_job(model, tmp_path / "whole", algorithm="no_quant"))
    room = sum(file.stat().st_size for file in (tmp_path / "whole" / "hf").iterdir())
    run = shlex.join(quantrun_command("run", job_file(tmp_path, model, algorithm="no_quant", output="disk/out")))
    status = shlex.join(quantrun_command("status", out))
    steps = f"mount -t tmpfs -o size={room} small $0; {run}; {status}; ls $0/out; mount -o remount,size=1g $0; {run}"
    command = ["unshare", "--mount", "bash", "-c", steps, disk]
    result = subprocess.run(command, env=child_environment(), capture_output=True, text=True)
    (message,) = errors(result.stderr)
    assert "No space left on device" in message and message.removeprefix("error: ") in result.stdout
    assert result.returncode == 0 and "hf" not in result.stdout.splitlines()


LAYOUTS = [(1, 1, 1), (2, 1, 1), (1, 2, 1), (1, 1, 2), (1, 3, 1), (2, 2, 1)]


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.release) for seed in (1, 2, 3))])
def test_five_kills_at_random_moments_on_changing_layouts(seed, long_job, tmp_path):
    """Four fall while calibrating, on one rank or on all processes, and the last falls in the export."""
    generator, out = random.Random(seed), tmp_path / "out"
    job = long_job.file(tmp_path, "output.shard_size=100KB")
    for number, (tp, pp, dp) in enumerate(generator.sample(LAYOUTS, 5)):
        settings = f"engine.window={generator.randint(pp, 5)}", f"engine.save_every={generator.choice(['0.3s', '10m'])}"
        flags = "--tp", tp, "--pp", pp, "--dp", dp, "--batch-size", generator.randint(2, 5)
        with started(quantrun_command("run", job, *flags, *(f"--set={each}" for each in settings))) as launcher:
            if number < 4:
                ranks = ranks_at(journalled_layers(out) + generator.randint(1, 12), launcher, out)
                time.sleep(generator.uniform(0, 0.3))
                generator.choice([lambda: kill_all(launcher), *(rank.kill for rank in ranks.values())])()
            else:
                shards = generator.randint(1, 10)
                wait_until(lambda: len(list(out.glob("work/exports/**/*.safetensors"))) >= shards, pause=0.005)  # noqa: B023
                kill_all(launcher)
            launcher.communicate(timeout=90)
        assert not (out / "report.json").exists() and not (out / "hf").exists()
        assert job_status(OutputFolder(out)).state in ("failed", "vanished")
    run_here(make_job(long_job.model, out, *SETTINGS, "output.shard_size=100KB"))
    long_job.assert_matches(out)
    assert read_report(out)["ranks"][0]["groups_reused"] == 4 * LAYERS
    assert json.loads(quantrun("verify", out / "hf", "--model", long_job.model, "--json").stdout)["faults"] == []


@pytest.mark.slow
def test_a_mixture_that_is_killed_and_stopped_at_random_continues_at_another_ep(tmp_path):
    """Its ranks write their experts' files in the background, so a kill leaves some of a layer's."""
    generator, out, layers = random.Random(0), tmp_path / "out", 24
    config = CONFIGS["mixtral"]()
    config.num_hidden_layers = layers
    with mock.patch.dict(CONFIGS, mixtral=lambda: config):
        model = save_family(tmp_path / "model", "mixtral")
    run_here(make_job(model, tmp_path / "reference", *SETTINGS))
    job = job_file(tmp_path, model, *SETTINGS, "engine.save_every=1s")

    def begun():
        return len({file.name[:4] for file in out.glob("work/journal/int4_gptq/*.expert*.safetensors")})

    for flags in (("--ep", 2), ("--ep", 4), ("--tp", 2, "--ep", 2), ("--pp", 2, "--ep", 2)):
        wanted = begun() + generator.randint(2, 4)
        with started(quantrun_command("run", job, *flags)) as launcher:
            wait_until(lambda: begun() >= wanted, pause=0.005)  # noqa: B023
            time.sleep(generator.uniform(0, 0.2))
            launcher.terminate() if "--pp" in flags else kill_all(launcher)
            launcher.communicate(timeout=90)
        assert launcher.returncode == (75 if "--pp" in flags else -signal.SIGKILL)
    result = quantrun("run", job, "--dp", 3, "--ep", 3)
    assert result.returncode == 0, result.stderr
    assert_agrees(out, tmp_path / "reference")
    assert sum(rank["groups_reused"] for rank in read_report(out)["ranks"]) >= 4 * 10
