"""What a verification found."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

_LINES_SHOWN = 20


class Fault(NamedTuple):
    # A tensor or a file.
    subject: str
    # Completes a sentence that starts with the subject.
    problem: str

    def __str__(self) -> str:
        return f"{self.subject} {self.problem}."


class Unreadable(Exception):
    """A fault after which nothing more can be checked."""

    def __init__(self, subject: str, problem: str) -> None:
        self.fault = Fault(subject, problem)


@dataclass
class Findings:
    format: str | None = None
    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tensors: int = 0
    # Linears that were decoded and held against the source, and the largest ‖Q - W‖ / ‖W‖ among them.
    compared: int = 0
    largest_error: float | None = None

    def fault(self, subject: str, problem: str) -> None:
        if Fault(subject, problem) not in self.faults:
            self.faults.append(Fault(subject, problem))

    def as_json(self) -> dict[str, Any]:
        return {"ok": not self.faults, **vars(self), "faults": [fault._asdict() for fault in self.faults]}

    def describe(self) -> str:
        lines = []
        for kind, found in (("warning", self.warnings), ("error", self.faults)):
            lines += [f"{kind}: {item}" for item in found[:_LINES_SHOWN]]
            if len(found) > _LINES_SHOWN:
                lines.append(f"{kind}: --json lists {len(found) - _LINES_SHOWN} more.")
        if not self.faults:
            lines.append(f"No fault in {self.tensors} tensors of the {self.format} format.")
            if not self.compared:
                lines.append("No weight was compared with its original; that takes --model SOURCE.")
            elif self.largest_error is not None:
                lines.append(f"The largest relative error of a weight is {self.largest_error:.3f}.")
        return "\n".join(lines)
