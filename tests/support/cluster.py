"""A real, private Slurm cluster of two nodes, and quantrun as it is used from that cluster's login node."""

import json
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import yaml

from tests.support.jobs import child_environment, quantrun_command
from tests.support.models import ROOT
from tests.support.waiting import wait_until

SCRIPT = Path(__file__).with_name("slurm-cluster.sh")
DAEMONS = "/usr/sbin:/usr/bin:/sbin:/bin"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        path = f"{folder / 'bin'}:{os.environ['PATH']}"
        self.environment = child_environment(PATH=path, XDG_STATE_HOME=str(folder / "user"))
        del self.environment["GLOO_SOCKET_IFNAME"]

    def run(self, *command, cwd=ROOT, **environment):
        command, environment = list(map(str, command)), {**self.environment, **environment}
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=900)

    def ask(self, *command):
        result = self.run(*command)
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def quantrun(self, *arguments, **options):
        return self.run(*quantrun_command(*arguments), **options)

    def submit(self, *arguments):
        return self.ask(*quantrun_command("submit", *arguments))

    def status(self, job):
        result = self.quantrun("status", job, "--json")
        assert result.stdout, result.stderr
        (status,) = json.loads(result.stdout)
        assert result.returncode == status["exit_code"]
        return status

    def state(self, job_id):
        return self.ask("squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T")

    def has_left_the_queue(self, job_id):
        return job_id not in self.ask("squeue", "--noheader", "--array", "--format=%i").split()

    def finish(self, job_id, seconds=600):
        wait_until(lambda: self.has_left_the_queue(job_id), seconds, pause=0.5)
        return self.status(job_id)

    def clear(self):
        self.ask("scancel", "--partition=debug")
        wait_until(lambda: not self.ask("squeue", "--noheader"), pause=0.5)


def profile_file(folder, **keys):
    path = folder / "cluster.yaml"
    path.write_text(yaml.safe_dump({"partition": "debug", "cpus_per_node": 2, **keys}))
    return path


@contextmanager
def private_cluster(**settings):
    """`settings` are those of slurm-cluster.sh."""
    programs = ["slurmctld", "slurmd", "munged", "ip", *(["slurmdbd", "mariadbd"] if "ACCOUNTING" in settings else [])]
    if os.geteuid():
        pytest.skip("a private Slurm cluster needs root")
    if missing := [program for program in programs if not shutil.which(program, path=DAEMONS)]:
        pytest.skip(f"a private Slurm cluster needs {', '.join(missing)}; .ci/run names the packages")
    if subprocess.run(["unshare", "--net", "--mount", "--pid", "--fork", "true"], capture_output=True).returncode:
        pytest.skip("a private Slurm cluster needs namespaces, which this machine does not allow")
    # The folder holds sockets, so its path must be short.
    with tempfile.TemporaryDirectory(prefix="slurm-", dir="/tmp") as folder:
        subprocess.run([SCRIPT, "up", folder], env={**os.environ, **settings}, stdout=subprocess.DEVNULL, check=True)
        try:
            yield Cluster(Path(folder))
        finally:
            subprocess.run([SCRIPT, "down", folder], check=True)
