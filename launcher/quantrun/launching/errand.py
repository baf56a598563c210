"""What ranks are started for."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from quantrun.activity import Activity
from quantrun.job import Job
from quantrun.planning.evaluation import plan_evaluation
from quantrun.planning.plan import make_plan
from quantrun.run_folder import RunFolder

if TYPE_CHECKING:
    import torch


class Errand:
    """To run the job."""

    def check(self, job: Job) -> None:
        """Rank 0 plans again. Doing it first refuses a bad job before anything slow is imported."""
        # Under the batch script the download is left to rank 0, which hears a request to stop.
        make_plan(job, "queue" if RunFolder.of_launcher() else "run")

    def arguments(self, job_file: Path) -> list[str]:
        return ["run", str(job_file)]

    def run(self, job: Job, device: "torch.device", activity: Activity) -> None:
        from quantrun.run.steps import run_rank

        run_rank(job, device, activity)


@dataclass(frozen=True)
class Evaluation(Errand):
    """To hold a checkpoint against the job's model, on the job's data."""

    checkpoint: Path
    as_json: bool

    def check(self, job: Job) -> None:
        plan_evaluation(job)

    def arguments(self, job_file: Path) -> list[str]:
        return ["eval", str(self.checkpoint), f"--job={job_file}", *["--json"] * self.as_json]

    def run(self, job: Job, device: "torch.device", activity: Activity) -> None:
        from quantrun.run.judging import judge_checkpoint

        judge_checkpoint(self.checkpoint, self.as_json, job, device, activity)
