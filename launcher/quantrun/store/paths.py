"""Where everything lies in an output folder."""

import re
from dataclasses import dataclass
from pathlib import Path

from quantrun.config.names import FORMAT_NAMES

# The files that quantrun writes in the subfolders of `work`, partial ones included. Nothing else there is removed.
ACTIVATION_FILES = re.compile(r"\d+/\.?(index\.json|\d+\.safetensors)(\.partial)?")
ENTRY_FILES = re.compile(r"\.?\d{4,}\.[\w-]+\.safetensors(\.partial)?")
JOURNAL_FILES = re.compile(
    rf"\.?manifest\.json(\.partial)?|[^/]+/{ENTRY_FILES.pattern}|activations/{ACTIVATION_FILES.pattern}"
)
EXPORT_FILES = re.compile(
    rf"(\w+\.)?({'|'.join(FORMAT_NAMES)})\.(json|partial/.+)|trial/.+|journal/({JOURNAL_FILES.pattern})"
)


@dataclass(frozen=True)
class OutputPaths:
    """The paths in a job's output folder. docs/output.md describes the files."""

    root: Path
    # The name of a checkpoint that is published outside of `root`, and its place.
    elsewhere: tuple[str, Path] | None = None

    def place(self, name: str) -> Path:
        """Return where the checkpoint or other result of this name is published."""
        return self.elsewhere[1] if self.elsewhere and self.elsewhere[0] == name else self.root / name

    @property
    def job_file(self) -> Path:
        return self.root / "job.yaml"

    @property
    def report(self) -> Path:
        return self.root / "report.json"

    @property
    def page(self) -> Path:
        return self.root / "report.html"

    @property
    def tuned_job(self) -> Path:
        return self.root / "tuned.yaml"

    @property
    def held_out(self) -> Path:
        return self.work / "held-out.jsonl"

    @property
    def report_draft(self) -> Path:
        """The report from the end of calibration until the job's last checkpoint is published."""
        return self.work / "report.json"

    @property
    def exports(self) -> Path:
        return self.work / "exports"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def work(self) -> Path:
        return self.root / "work"

    @property
    def journal(self) -> Path:
        return self.work / "journal"

    @property
    def samples(self) -> Path:
        return self.work / "samples.json"

    @property
    def runs(self) -> Path:
        return self.work / "runs"

    @property
    def _lock(self) -> Path:
        """The lock file. It is made before anything else, so it also marks the folder as quantrun's."""
        return self.work / "quantrun.lock"

    @property
    def _checkpoint_list(self) -> Path:
        return self.work / "checkpoints.txt"

    @property
    def _superseded_list(self) -> Path:
        """Lists the checkpoints of an earlier job that stay in place until those of this one are whole."""
        return self.work / "superseded.json"

    @property
    def _digests(self) -> Path:
        """Holds the digests of the reports and job files as quantrun wrote them, which show whether one was edited."""
        return self.work / "written.json"

    @property
    def replaced(self) -> Path:
        """Holds an earlier job's reports and checkpoints between being set aside and being removed."""
        return self.work / "replaced"
