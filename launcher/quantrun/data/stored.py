"""Samples that were chosen on a login node, for nodes that cannot reach the data."""

import json
from pathlib import Path
from typing import Any

from quantrun.atomic import write_text
from quantrun.data.samples import Samples
from quantrun.job import Job
from quantrun.sources.side_files import tokenizer_files


def store_samples(file: Path, job: Job, samples: Samples) -> None:
    """`job` is resolved."""
    stored = {"chosen_by": _chosen_by(job), "file": _data_stamp(job), "digest": samples.digest}
    write_text(file, json.dumps({**stored, "ids": samples.sequences}))


def stored_samples(file: Path, job: Job) -> Samples | None:
    """None if they are damaged or were chosen otherwise, or if the data file is at hand and has changed."""
    try:
        stored = json.loads(file.read_bytes())
        samples = Samples(stored["ids"])
        is_current = stored["chosen_by"] == _chosen_by(job) and _data_stamp(job) in (None, stored["file"])
        return samples if is_current and samples.digest == stored["digest"] else None
    except (OSError, ValueError, KeyError, TypeError, OverflowError):
        return None


def _chosen_by(job: Job) -> dict[str, Any]:
    # A hub model has no such folder. Its revision is a commit, which says as much.
    folder = Path(job.model.tokenizer or Path(job.model.source, job.model.subfolder or ""))
    folders = (folder, folder / "tokenizer", *folder.glob("context/*"))
    return {
        "tokenizer": {file.name: _stamp(file) for own in folders for file in tokenizer_files(own)},
        "model": job.model.model_dump(mode="json", include={"source", "revision", "subfolder"}),
        "data": job.data.model_dump(mode="json", exclude={"batch_size"}),
    }


def _data_stamp(job: Job) -> list[int] | None:
    path = Path(job.data.source or "")
    return _stamp(path) if path.is_file() else None


def _stamp(file: Path) -> list[int]:
    return [file.stat().st_size, file.stat().st_mtime_ns]
