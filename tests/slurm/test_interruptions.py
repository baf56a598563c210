"""Jobs on a real Slurm that are signalled, cancelled or lose a rank."""

import json
import subprocess
import time

import pytest

from tests.support.cluster import private_cluster, profile_file
from tests.support.jobs import errors, quantrun_command, read_report
from tests.support.long_job import LAYERS, journalled_layers, layers_run
from tests.support.marks import for_release
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def submit_and_let_start(cluster, long_job, folder, **keys):
    job_id = cluster.submit(long_job.file(folder), "--cluster", profile_file(folder, **keys), "--nodes", 2, "--pp", 2)
    wait_until(lambda: journalled_layers(folder / "out") >= 6 or cluster.has_left_the_queue(job_id), pause=0.2)
    assert cluster.state(job_id) == "RUNNING", cluster.quantrun("logs", job_id).stdout
    return job_id


@pytest.mark.parametrize("tracker", for_release(["linuxproc", "pgid"], ["pgid"]))
def test_a_signalled_job_requeues_and_matches_an_uninterrupted_one(tracker, long_job, tmp_path):
    out = tmp_path / "out"
    with private_cluster(PROCTRACK=tracker) as cluster:
        job_id = submit_and_let_start(cluster, long_job, tmp_path)
        running = cluster.status(job_id)
        assert running["state"] == "running" and 0 < running["layers_done"] < LAYERS and running["eta_seconds"] > 0
        follow = quantrun_command("logs", job_id, "--follow")
        with subprocess.Popen(follow, env=cluster.environment, stdout=subprocess.PIPE, text=True) as follower:
            # What Slurm sends before the time limit.
            cluster.ask("scancel", "--batch", "--signal=USR1", job_id)
            wait_until(lambda: cluster.state(job_id) not in ("RUNNING", "COMPLETING"), pause=0.5)
            waiting = cluster.status(job_id)
            assert (waiting["state"], waiting["requeues"]) == ("pending", 1)
            cluster.ask("scontrol", "update", f"JobId={job_id}", "StartTime=now")
            assert cluster.finish(job_id)["state"] == "finished" and cluster.state(job_id) == "COMPLETED"
            log = follower.communicate(timeout=60)[0]
    assert "attempt 2" in log and "Report: " in log and "Traceback" not in log
    assert layers_run(out) == list(range(waiting["layers_done"], LAYERS))
    long_job.assert_matches(out)


def test_a_job_that_slurm_pre_empts_saves_and_continues(cluster, long_job, tmp_path):
    """Requeueing from outside ends the steps as pre-emption does: with SIGTERM, and no warning."""
    job_id = submit_and_let_start(cluster, long_job, tmp_path)
    cluster.ask("scontrol", "requeue", job_id)
    wait_until(lambda: cluster.state(job_id) == "PENDING", pause=0.5)
    saved = cluster.status(job_id)["layers_done"]
    cluster.ask("scontrol", "update", f"JobId={job_id}", "StartTime=now")
    assert cluster.finish(job_id)["state"] == "finished"
    assert layers_run(tmp_path / "out") == list(range(saved, LAYERS)) and saved >= 4
    long_job.assert_matches(tmp_path / "out")


def test_requeues_are_bounded(cluster, long_job, tmp_path):
    job_id = submit_and_let_start(cluster, long_job, tmp_path, max_requeues=0)
    cluster.ask("scancel", "--batch", "--signal=USR1", job_id)
    status = cluster.finish(job_id)
    assert (status["state"], status["exit_code"]) == ("stopped", 75)
    assert "Not requeued" in cluster.quantrun("logs", job_id).stdout


@pytest.mark.parametrize("command", [quantrun_command("cancel"), ["scancel"]], ids=["quantrun", "scancel"])
def test_a_cancelled_job_saves_and_does_not_requeue(command, cluster, long_job, tmp_path):
    job_id = submit_and_let_start(cluster, long_job, tmp_path)
    cluster.ask(*command, job_id)
    status = cluster.finish(job_id, seconds=60)
    assert (status["state"], status["slurm_state"], status["requeues"]) == ("cancelled", "CANCELLED", 0)
    assert status["exit_code"] == 75
    assert (tmp_path / f"out/work/journal/activations/{status['layers_done']:04d}/index.json").exists()
    assert "nothing to cancel" in cluster.quantrun("cancel", job_id).stderr


def test_a_killed_rank_frees_the_nodes_and_is_the_cause(cluster, long_job, tmp_path):
    job_id = submit_and_let_start(cluster, long_job, tmp_path)
    rank = json.loads((tmp_path / f"out/work/runs/slurm-{job_id}/rank1.json").read_text())
    cluster.ask("slurm-on", rank["host"], "kill", "-KILL", rank["pid"])
    killed_at = time.monotonic()
    wait_until(lambda: cluster.ask("sinfo", "--noheader", "--format=%t %D") == "idle 2", seconds=30, pause=0.5)
    print(f"The nodes were free after {time.monotonic() - killed_at:.1f} s.")
    status = cluster.status(job_id)
    assert (status["state"], status["slurm_state"]) == ("failed", "FAILED")
    assert status["message"].startswith("rank 1 on n2 was killed by SIGKILL while") and "layer" in status["message"]
    log = cluster.quantrun("logs", job_id).stdout
    assert errors(log) == [f"error: {status['message']}"] and "Traceback" not in log

    # Its lock blocks nobody, and any layout continues.
    job = long_job.file(tmp_path)
    assert cluster.quantrun("submit", job, "--cluster", profile_file(tmp_path), "--wait").returncode == 0
    assert read_report(tmp_path / "out")["ranks"][0]["groups_reused"] >= 4 * status["layers_done"] > 0
    long_job.assert_matches(tmp_path / "out")
