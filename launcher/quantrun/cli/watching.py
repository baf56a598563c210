"""The commands for a job that has been started: status, logs and cancel."""

import json
import signal
import sys
from typing import Annotated

import typer

from quantrun.cli.flags import AsJson, flag
from quantrun.errors import Refusal
from quantrun.launch.exiting import ending_on_errors
from quantrun.slurm import status as slurm_status
from quantrun.slurm.lookup import find_jobs, show_logs

_HELP = "A job's output folder, or the id that submit printed."
Jobs = Annotated[list[str], typer.Argument(metavar="DIR|ID...", help=_HELP)]


def status(jobs: Jobs, as_json: AsJson = False) -> None:
    """Show how far jobs are, or why they ended. Exits with the code of one that did not succeed."""
    with ending_on_errors("asking was stopped."):
        found = [(job.output, slurm_status.job_status(*job)) for name in jobs for job in find_jobs(name)]
        if as_json:
            print(json.dumps([state.as_json(output) for output, state in found], indent=2))
        else:
            print("\n".join(state.describe(output) for output, state in found))
        raise typer.Exit(next((state.exit_code for _, state in found if state.exit_code), 0))


def logs(
    job: Annotated[str, typer.Argument(metavar="DIR|ID", help=_HELP)],
    follow: Annotated[bool, flag("", "Go on until the job ends.", "--follow", "-f")] = False,
    rank: Annotated[int | None, flag("N", "Show this rank's steps, and its traceback if it failed.")] = None,
) -> None:
    """Print a job's messages."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with ending_on_errors("following was stopped. The job goes on."):
        named, *others = find_jobs(job)
        if others:
            raise Refusal(f"{job} is an array. Give one of its tasks, such as {job}_0.")
        show_logs(named, rank, follow)


def cancel(jobs: Jobs) -> None:
    """End jobs. Each keeps its finished layers, and continues if it is run or submitted again."""
    with ending_on_errors("cancelling was stopped. Run it again."):
        states = {job: slurm_status.job_status(*job) for name in jobs for job in find_jobs(name)}
        if not (active := [job for job, state in states.items() if state.is_active]):
            first = next(iter(states))
            raise Refusal(f"there is nothing to cancel: the job in {first.output.root} is {states[first].state}.")
        for job in active:
            slurm_status.cancel(*job)
            print(f"Cancelled the job in {job.output.root}.", file=sys.stderr)
