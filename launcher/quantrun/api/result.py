"""What `quantize` returns."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantrun.accuracy import Accuracy, result_of
from quantrun.errors import Refusal
from quantrun.output import OutputFolder


@dataclass(frozen=True)
class Result:
    output: Path
    # The content of report.json.
    report: dict[str, Any] = field(repr=False)

    @property
    def page(self) -> Path:
        return OutputFolder(self.output).page

    @property
    def checkpoints(self) -> list[Path]:
        """By algorithm and then by format, in the job's order."""
        return [Path(entry["path"]) for entry in self.report["checkpoints"]]

    @property
    def checkpoint(self) -> Path:
        """The first."""
        if not self.checkpoints:
            raise Refusal(f"the job in {self.output} wrote no checkpoint, since output.export is false.")
        return self.checkpoints[0]

    @property
    def accuracy(self) -> Accuracy | None:
        """Of the first algorithm. None if the job did not evaluate."""
        result = result_of(self.report, self.report["algorithms"][0])
        return Accuracy.from_result(result) if result else None
