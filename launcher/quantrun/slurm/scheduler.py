"""Calling Slurm's commands. Their output is read in explicit text formats, as their JSON differs between versions."""

import os
import re
import subprocess
from collections.abc import Sequence
from typing import NamedTuple

from quantrun.errors import Refusal, redacted

_SECONDS_TO_ANSWER = 120
_CLUSTER_VARIABLES = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS", "SLURM_JWT")
_ACCOUNTING_IS_DOWN = re.compile("did not answer|talking to the database")
_ENDED_STATES = (
    *("BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY", "PREEMPTED"),
    *("REVOKED", "TIMEOUT"),
)


class SlurmError(Refusal):
    """Slurm refused, or could not be asked."""


class SlurmJob(NamedTuple):
    """A job's state, as squeue or sacct gives it."""

    state: str
    # Why it is pending.
    reason: str = ""

    @property
    def has_ended(self) -> bool:
        return self.state in _ENDED_STATES


def submit(script: str, options: Sequence[str], arguments: Sequence[str] = ()) -> str:
    """Queue a script with sbatch, and return the job's id."""
    printed = _run(["sbatch", "--parsable", *options, "/dev/stdin", *arguments], script)
    if not (ids := re.findall(r"^(\d+)(?:;\S+)?$", printed, re.MULTILINE)):
        raise SlurmError(f"sbatch gave no job id, but: {printed.strip():.300}")
    return str(ids[-1])


def try_out(script: str, options: Sequence[str]) -> None:
    """Raise SlurmError if Slurm would reject this job. Nothing is queued."""
    _run(["sbatch", "--test-only", *options, "/dev/stdin"], script)


def cancel(job_ids: Sequence[str]) -> None:
    _run(["scancel", *job_ids])


def find(job_id: str) -> SlurmJob | None:
    """Return a job's state, or None if Slurm has forgotten it, which without accounting takes only minutes."""
    try:
        rows = _run(["squeue", "--noheader", "--states=all", f"--jobs={job_id}", "--format=%T|%r"]).splitlines()
    except SlurmError as error:
        if "Invalid job id" not in str(error):
            raise
        rows = []
    if not rows:
        try:
            rows = _run(
                ["sacct", "--allocations", "--noheader", "--parsable2", f"--jobs={job_id}", "--format=State"]
            ).splitlines()
        except SlurmError as error:
            if _ACCOUNTING_IS_DOWN.search(str(error)):
                raise
            return None
    # An array gives a row for each task, and accounting says "CANCELLED by 1000".
    jobs = [SlurmJob(state.split()[0], reason) for state, _, reason in (row.partition("|") for row in rows) if state]
    return min(jobs, key=lambda job: (job.has_ended, job.state == "COMPLETED"), default=None)


def _environment() -> dict[str, str]:
    """Return the environment for Slurm's commands, without the variables that would mislead them.

    Slurm would pass the settings of a job that submits on to the new one, and a user's filters would hide our jobs.
    """
    dropped = ("SQUEUE_", "SCANCEL_", *(("SLURM_", "SRUN_") if "SLURM_JOB_ID" in os.environ else ()))
    return {
        name: value for name, value in os.environ.items() if name in _CLUSTER_VARIABLES or not name.startswith(dropped)
    }


def _run(command: list[str], stdin: str = "") -> str:
    try:
        ended = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_SECONDS_TO_ANSWER,
            env=_environment(),
        )
    except FileNotFoundError:
        raise SlurmError(f"there is no {command[0]} here. Use a login node of the cluster.") from None
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{command[0]} did not answer in {_SECONDS_TO_ANSWER} seconds.") from None
    if ended.returncode:
        lines = [re.sub(r"^\w+: (error|fatal): ", "", line).strip(" .") for line in ended.stderr.splitlines()]
        raise SlurmError(redacted(f"{command[0]} says: {'. '.join(filter(None, lines)):.1000}."))
    return ended.stdout
