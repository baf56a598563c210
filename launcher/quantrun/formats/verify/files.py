"""A checkpoint's files as a server opens them, and the faults that a verification finds."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch

from quantrun.errors import Refusal
from quantrun.models.headers import StoredTensor, read_header, shard_names
from quantrun.models.on_disk import RowReader
from quantrun.models.side_files import is_vocabulary
from quantrun.models.weights import on_disk
from quantrun.process.workers import TENSOR_COST, in_workers
from quantrun.store.files import read_json_object

Item = TypeVar("Item")

_LINES_SHOWN = 20
_INDEX = "model.safetensors.index.json"
_JSON_SIDE_FILES = ("tokenizer.json", "tokenizer_config.json", "generation_config.json")
# Side files whose absence changes what a served model answers.
_BEHAVIOUR_PREFIXES = ("tokenizer_config", "chat_template", "preprocessor", "processor", "modules.json")


class Fault(NamedTuple):
    """One thing that is wrong with a checkpoint."""

    # A tensor or a file.
    subject: str
    # The rest of a sentence that starts with the subject.
    problem: str

    def __str__(self) -> str:
        return f"{self.subject} {self.problem}."


class Unreadable(Exception):
    """A fault after which nothing more can be checked."""

    def __init__(self, subject: str, problem: str) -> None:
        self.fault = Fault(subject, problem)


@dataclass
class Findings:
    """The result of a verification, to which each check adds."""

    format: str | None = None
    faults: list[Fault] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    tensors: int = 0
    # Linears that were decoded and compared with the source, and the largest ‖Q - W‖ / ‖W‖ among them.
    compared: int = 0
    largest_error: float | None = None

    def fault(self, subject: str, problem: str) -> None:
        if Fault(subject, problem) not in self.faults:
            self.faults.append(Fault(subject, problem))

    def check_each(
        self, items: Sequence[Item], sizes: Sequence[int], check: Callable[[Item, "Findings"], None]
    ) -> None:
        """Run a check of each item on all cores, and add what they find in order. `sizes` count the tensors read."""

        def findings_of(item: Item) -> Findings:
            check(item, found := Findings())
            return found

        with closing(in_workers(findings_of, items, [TENSOR_COST * size for size in sizes])) as results:
            for found in results:
                for fault in found.faults:
                    self.fault(*fault)
                self.warnings += found.warnings
                self.compared += found.compared
                if found.largest_error is not None:
                    self.largest_error = max(found.largest_error, self.largest_error or 0)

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


@dataclass(frozen=True)
class Tensors:
    """The tensors that one process of a server loads."""

    stored: dict[str, StoredTensor]
    # The file to name in messages, where several files hold tensors of the same name.
    label: str = ""
    row_reader: RowReader = field(default_factory=RowReader)

    def subject(self, name: str) -> str:
        """Return the tensor's name as a fault gives it."""
        return f"{name} in {self.label}" if self.label else name

    def get(self, name: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor:
        """Read the tensor, or only these `rows` of it. With `axis` 1 they are a matrix's columns."""
        stored = on_disk(name, self.stored[name])
        if rows is None:
            return stored.read()
        return self.row_reader.read(stored.transposed, rows).T if axis else self.row_reader.read(stored, rows)


def read_document(path: Path) -> dict[str, Any]:
    try:
        return read_json_object(path)
    except Refusal:
        raise Unreadable(path.name, "is not a JSON object" if path.exists() else "is missing") from None


def open_files(files: Iterable[Path], label: str = "") -> Tensors:
    stored: dict[str, StoredTensor] = {}
    for file in files:
        if not file.is_file():
            raise Unreadable(file.name, "is missing")
        try:
            header = read_header(file)
        except Refusal as error:
            raise Unreadable(file.name, f"cannot be read: {str(error).rstrip('.')}") from None
        if twice := sorted(header.keys() & stored.keys()):
            raise Unreadable(twice[0], f"is stored twice, in {stored[twice[0]].file.name} and {file.name}")
        stored |= header
    return Tensors(stored, label)


def open_indexed(folder: Path, findings: Findings) -> Tensors:
    """Open the weights of a Hugging Face folder, and check its index against the shards."""
    present = sorted(file.name for file in folder.glob("*.safetensors"))
    if not (folder / _INDEX).exists():
        if len(present) != 1 or "-of-" in present[0]:
            raise Unreadable(_INDEX if present else "model.safetensors", "is missing")
        return open_files([folder / present[0]])
    weight_map: Any = read_document(folder / _INDEX).get("weight_map")
    try:
        listed = shard_names(folder / _INDEX)
    except Refusal:
        raise Unreadable(_INDEX, "has no 'weight_map' that names files of this folder") from None
    for name in sorted({*present} - {*listed}):
        if name == "model.safetensors":
            findings.fault(name, "is not in the index, and transformers would load it in place of the shards")
        else:
            findings.warnings.append(f"{name} is not in the index, so it was not checked.")
    tensors = open_files(folder / name for name in listed)
    for name in sorted(weight_map.keys() | tensors.stored.keys()):
        if name not in tensors.stored:
            findings.fault(name, f"is missing from {weight_map[name]}, where the index lists it")
        elif weight_map.get(name) != tensors.stored[name].file.name:
            findings.fault(name, f"is in {tensors.stored[name].file.name}, which the index does not say")
    return tensors


def check_side_files(files: dict[Path, Path], source_files: dict[Path, Path] | None, findings: Findings) -> None:
    """Check that the tokenizer and other side files are there, and that the JSON ones parse.

    Both dicts are keyed by the names in a Hugging Face folder. A problem that the source has too is only a warning.
    """
    problems = _side_file_problems(files)
    inherited = _side_file_problems(source_files) if problems and source_files is not None else {}
    for subject, problem in problems.items():
        if subject in inherited:
            findings.warnings.append(f"{subject} {problem}, as in the source.")
        else:
            findings.fault(subject, problem)
    needed = (*_BEHAVIOUR_PREFIXES, *(() if findings.format == "trtllm" else ("generation_config",)))
    for name in source_files or ():
        if (name.name.startswith(needed) or len(name.parts) > 1) and name not in files:
            findings.fault(str(name), "is missing, and the source has it")


def _side_file_problems(files: dict[Path, Path]) -> dict[str, str]:
    has_vocabulary = any(map(is_vocabulary, files))
    problems = {} if has_vocabulary else {"the tokenizer": "is missing: there is no tokenizer.json or vocabulary"}
    for path in (file for name, file in files.items() if str(name) in _JSON_SIDE_FILES):
        try:
            read_document(path)
        except Unreadable as error:
            problems[path.name] = error.fault.problem
    return problems
