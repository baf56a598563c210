"""Ranks that never come, or hang while they connect or part. And the address on which gloo listens."""

import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from quantrun.distributed.rendezvous import Overdue, Rendezvous, open_store
from tests.support.jobs import child_environment, errors, job_file, quantrun, quantrun_command, read_report
from tests.support.models import ROOT

HOST = socket.gethostname()
ADVICE = "NCCL_DEBUG=INFO", "NCCL_SOCKET_IFNAME", "parallel.connect_minutes"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def outcomes(size, step, present, minutes=0.02):
    """What each present rank's `step` returns or raises, with a thread for each."""
    store = open_store("127.0.0.1", free_port(), True, 1, "job")

    def rank(number):
        try:
            return step(Rendezvous(store, number, size, minutes), number)
        except Overdue as error:
            return str(error).partition(" after ")[0]

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(rank, present))


def test_ranks_that_never_come_are_named():
    assert outcomes(7, lambda rendezvous, _: rendezvous.meet(), [0, 4, 5]) == ["ranks 1-3, 6 are missing"] * 3


@pytest.mark.parametrize(
    ("stuck", "message"), [({1}, f"rank 1 on {HOST} is missing"), ({0, 1, 2}, f"ranks 0-2 on {HOST} are all stuck")]
)
@pytest.mark.slow_after_first
def test_ranks_that_hang_in_a_step_are_named(stuck, message):
    over = threading.Event()

    def step(rendezvous, number):
        assert rendezvous.connect(lambda: number) == number
        rendezvous.connect(lambda: number in stuck and over.wait())

    assert outcomes(3, step, range(3), minutes=0.05) == [message] * 3
    over.set()


@pytest.mark.slow
def test_a_store_that_does_not_answer_means_that_rank_0_is_missing():
    """In a process of its own, as the attempt that is left behind goes on."""
    program = f"from {open_store.__module__} import *; open_store('127.0.0.1', {free_port()}, False, 0.01, 'job')"
    said = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, timeout=120).stderr
    assert "rank 0 is missing after 0.01 minutes: nothing answers at 127.0.0.1:" in said


def run_with_fault(fault, model, folder, *settings):
    """`fault` runs when rank 1 starts."""
    (folder / "sitecustomize.py").write_text(f"import os, time\nif os.environ.get('RANK') == '1':\n    {fault}\n")
    job = job_file(folder, model, *settings, algorithm="fp8")
    return quantrun("run", job, "--pp", 2, PYTHONPATH=f"{folder}:{ROOT / 'launcher'}")


@pytest.mark.slow
def test_a_rank_that_never_connects_ends_the_job(model, tmp_path):
    result = run_with_fault("time.sleep(900)", model, tmp_path, "parallel.connect_minutes=0.05")
    (message,) = errors(result.stderr)
    assert "failed while connecting the ranks: rank 1 is missing after 0.05 minutes" in message
    assert all(name in message for name in ADVICE)
    assert result.returncode == 1 and result.stderr.count("\n") == 1 and not (tmp_path / "out").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("function", "replacement", "message"),
    [
        ("batch_isend_irecv", "time.sleep(900)", f"connecting the groups: ranks 0-1 on {HOST} are all stuck after"),
        ("destroy_process_group", "time.sleep(900)", f"disconnecting the ranks: rank 1 on {HOST} is missing after"),
        ("all_reduce", "real(a[0].clone(), **k)", "a sum over 2 ranks arrived as 1 and not as 2. NCCL_DEBUG=INFO"),
    ],
    ids=["warm-up", "teardown", "wrong-sum"],
)
def test_a_fault_in_a_connection_ends_the_job(function, replacement, message, model, tmp_path):
    fault = f"import torch.distributed as d; real = d.{function}; d.{function} = lambda *a, **k: {replacement}"
    result = run_with_fault(fault, model, tmp_path, "parallel.connect_minutes=0.3")
    (said,) = errors(result.stderr)
    assert result.returncode == 1 and message in said and "NCCL_SOCKET_IFNAME" in said


@pytest.mark.slow
def test_a_rank_that_hangs_as_it_exits_does_not_hold_a_finished_job(model, tmp_path):
    fault = "import atexit; atexit.register(time.sleep, 900)"
    result = run_with_fault(fault, model, tmp_path, "parallel.connect_minutes=0.3")
    assert (result.returncode, errors(result.stderr)) == (0, []) and read_report(tmp_path / "out")["checkpoints"]


def test_the_ranks_of_a_node_that_never_comes_are_named(model, tmp_path):
    step = {"PROCID": 0, "STEP_NUM_TASKS": 2, "LOCALID": 0, "STEP_NUM_NODES": 2, "STEP_NODELIST": "n[1-2]"}
    variables = {f"SLURM_{name}": str(value) for name, value in step.items()}
    job = job_file(tmp_path, model, "parallel.connect_minutes=0.02")
    result = quantrun("run", job, "--dp", 6, **variables, MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    (message,) = errors(result.stderr)
    assert "could not meet the other nodes: ranks 3-5 are missing" in message
    assert result.returncode == 1 and all(name in message for name in ADVICE)


_TWO_HOSTS = """
set -e
mount -t tmpfs none /run
ip netns add second
ip link add near type veth peer name far netns second
start() {
    local rank=$1 device=$2
    shift 2
    hostname "n$rank"
    mount --bind "hosts$rank" /etc/hosts
    ip address add "10.9.0.1$rank/24" dev "$device"
    ip link set "$device" up
    ip link set lo up
    RANK=$rank exec "$@"
}
export -f start
ip netns exec second unshare --uts --mount bash -ec 'start "$@"' - 1 far "$@" &
(start 0 near "$@")
wait $!
"""


@pytest.mark.slow
def test_hosts_whose_own_names_resolve_to_a_loopback_address_connect(model, tmp_path):
    """As Debian sets them up. The ranks are started without torchrun, so rank 0 also serves the store."""
    unshare = "unshare", "--net", "--mount", "--uts"
    if subprocess.run([*unshare, "ip", "link"], capture_output=True).returncode:
        pytest.skip("two hosts within this one need root and iproute2")
    (tmp_path / "hosts0").write_text("127.0.0.1 localhost\n127.0.1.1 n0\n10.9.0.11 n1\n")
    (tmp_path / "hosts1").write_text("127.0.0.1 localhost\n127.0.1.1 n1\n10.9.0.10 n0\n")
    environment = child_environment(WORLD_SIZE="2", MASTER_ADDR="n0", MASTER_PORT="29500")
    del environment["GLOO_SOCKET_IFNAME"]
    run = quantrun_command("run", job_file(tmp_path, model, "engine.device=cpu", algorithm="fp8"))
    command = [*unshare, "bash", "-c", _TWO_HOSTS, "-", *run]
    result = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr
    assert [rank["host"] for rank in read_report(tmp_path / "out")["ranks"]] == ["n0", "n1"]
