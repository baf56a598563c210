"""Samples that were chosen on a login node, or from the hub, for runs that should not need the data again."""

import base64
import json
from pathlib import Path
from typing import Any

from quantrun.atomic import write_text
from quantrun.data.digests import changed_data, file_stamp, local_files
from quantrun.data.held_out import evaluates_on_data, evaluation_size
from quantrun.data.locations import sources_of_job
from quantrun.data.samples import Pictures, Samples
from quantrun.job import DataSource, Job
from quantrun.sources.side_files import tokenizer_files

# They change neither the choice nor the tokens.
_WITHOUT_EFFECT = {"batch_size", "image_cache", "download_seconds"}


def store_samples(file: Path, job: Job, samples: Samples) -> None:
    """`job` is resolved."""
    write_text(
        file,
        json.dumps(
            {"chosen_by": _chosen_by(job, bool(samples.sequences)), "files": _data_stamps(job), **_as_json(samples)}
        ),
    )


def stored_samples(file: Path, job: Job, is_calibrated: bool = True) -> Samples | None:
    """None if they are damaged or were chosen otherwise, or if a data file is at hand and has changed."""
    try:
        stored = json.loads(file.read_bytes())
        is_current = stored["chosen_by"] == _chosen_by(job, is_calibrated)
        is_current = is_current and _data_stamps(job).items() <= stored["files"].items()
        if not is_current or bool(stored["ids"]) != is_calibrated:
            return None
        samples = _from_json(stored)
        return None if changed_data(samples.all_image_files, job) else samples
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def _as_json(samples: Samples) -> dict[str, Any]:
    pictures = {
        n: [[base64.b64encode(f).decode() for f in files], *own] for n, (files, *own) in samples.pictures.items()
    }
    found: dict[str, Any] = {
        "ids": samples.sequences,
        "pictures": pictures,
        "sources": samples.sources,
        "warnings": samples.warnings,
    }
    found["image_files"] = samples.image_files
    return {"digest": samples.digest, **found, "held_out": samples.held_out and _as_json(samples.held_out)}


def _from_json(stored: dict[str, Any]) -> Samples:
    pictures = {
        int(n): Pictures(tuple(map(base64.b64decode, files)), *own) for n, (files, *own) in stored["pictures"].items()
    }
    held_out = stored["held_out"] and _from_json(stored["held_out"])
    samples = Samples(
        stored["ids"], pictures, stored["sources"], stored["warnings"], held_out, stored.get("image_files", {})
    )
    if samples.digest != stored["digest"]:
        raise ValueError("the samples are damaged")
    return samples


def _chosen_by(job: Job, is_calibrated: bool) -> dict[str, Any]:
    # A hub model has no such folder. Its revision is a commit, which says as much.
    folder = Path(job.model.tokenizer or Path(job.model.source, job.model.subfolder or ""))
    folders = (folder, folder / "tokenizer", *folder.glob("context/*"))
    files = [file for own in folders for file in (*tokenizer_files(own), *own.glob("*processor*.json"))]
    is_own_data = job.evaluation.source or evaluates_on_data(job, is_calibrated) or job.evaluation.enabled is False
    evaluated = evaluation_size(job)[0] if is_own_data else [*evaluation_size(job)]
    return {
        "tokenizer": {file.name: file_stamp(file) for file in files},
        "model": job.model.model_dump(mode="json", include={"source", "revision", "subfolder"}),
        "data": job.data.model_dump(mode="json", exclude=_WITHOUT_EFFECT),
        "evaluation": [job.evaluation.model_dump(include=set(DataSource.model_fields)), evaluated],
    }


def _data_stamps(job: Job) -> dict[str, dict[str, list[int]]]:
    """For each local source that this node can see, those of all its files."""
    files = {str(settings.source): local_files(settings) for settings in sources_of_job(job)}
    return {source: {str(file): file_stamp(file) for file in found} for source, found in files.items() if found}
