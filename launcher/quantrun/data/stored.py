"""Samples that are kept for later runs, and the digests that show whether their data has changed since."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from quantrun.config.job import DataSection, DataSource, Job
from quantrun.data.held_out import evaluates_on_data, evaluation_size
from quantrun.data.locations import is_bundled, is_local, local_root, locate, sources_of, sources_of_job
from quantrun.data.samples import Samples
from quantrun.errors import Refusal
from quantrun.models.side_files import tokenizer_files
from quantrun.store.files import write_text

_SAMPLES = TypeAdapter(Samples)
# The keys of `data` that change neither which samples are chosen nor their tokens.
_WITHOUT_EFFECT = {"batch_size", "image_cache", "download_seconds"}
# A source of over this size is identified by its files' sizes and modification times, and not by their content.
_HASHED_BYTES = 256 * 2**20


def store_samples(file: Path, job: Job, samples: Samples) -> None:
    """Write the samples, with all that decided their choice. `job` is the plan's, with its paths made absolute."""
    origin = {"chosen_by": _chosen_by(job, bool(samples.sequences)), "files": _data_stamps(job)}
    content = _SAMPLES.dump_python(samples, mode="json", by_alias=True) | {"digest": samples.digest}
    if samples.held_out:
        content["held_out"]["digest"] = samples.held_out.digest
    write_text(file, json.dumps(origin | content))


def stored_samples(file: Path, job: Job, is_calibrated: bool = True) -> Samples | None:
    """The samples in `file`. None if they are damaged or were chosen otherwise, or if their data has changed."""
    try:
        stored = json.loads(file.read_bytes())
        is_current = stored["chosen_by"] == _chosen_by(job, is_calibrated)
        is_current = is_current and _data_stamps(job).items() <= stored["files"].items()
        if not is_current or bool(stored["ids"]) != is_calibrated:
            return None
        samples = _SAMPLES.validate_python(stored)
        is_intact = samples.digest == stored["digest"]
        is_intact = is_intact and (not samples.held_out or samples.held_out.digest == stored["held_out"]["digest"])
        return samples if is_intact and not _changed_image(samples.all_image_files) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError, OverflowError):
        return None


def _chosen_by(job: Job, is_calibrated: bool) -> dict[str, Any]:
    """The settings and tokenizer files that decide which samples a job gets."""
    # A hub model has no such folder. Its revision is a commit, which identifies the tokenizer as well.
    folder = Path(job.model.tokenizer or Path(job.model.source, job.model.subfolder or ""))
    folders = (folder, folder / "tokenizer", *folder.glob("context/*"))
    files = [file for place in folders for file in (*tokenizer_files(place), *place.glob("*processor*.json"))]
    omits_token_count = (
        job.evaluation.source or evaluates_on_data(job, is_calibrated) or job.evaluation.enabled is False
    )
    evaluated = evaluation_size(job)[0] if omits_token_count else [*evaluation_size(job)]
    return {
        "tokenizer": {file.name: file_stamp(file) for file in files},
        "model": job.model.model_dump(mode="json", include={"source", "revision", "subfolder"}),
        "data": job.data.model_dump(mode="json", exclude=_WITHOUT_EFFECT),
        "evaluation": [job.evaluation.model_dump(include=set(DataSource.model_fields)), evaluated],
    }


def _data_stamps(job: Job) -> dict[str, dict[str, list[int]]]:
    """The `file_stamp` of each file of each local source that this node can see."""
    files = {str(settings.source): local_files(settings) for settings in sources_of_job(job)}
    return {source: {str(file): file_stamp(file) for file in found} for source, found in files.items() if found}


def data_digests(sections: Iterable[DataSection], job: Job) -> dict[str, str]:
    """A digest of each local source that this node can see, by its path."""
    return _digests([settings for data in sections for settings in sources_of(data)], job)


def changed_data(digests: dict[str, str], job: Job) -> str | None:
    """The first source or image that differs from its entry in `digests`, or None.

    One that is gone does not count as changed, since it has already been read.
    """
    sources = [settings for settings in sources_of_job(job) if settings.source in digests]
    changed = (name for name, digest in _digests(sources, job).items() if digest != digests[name])
    # The other names are those of images that records refer to.
    images = digests.keys() - {settings.source for settings in sources}
    return next(changed, None) or _changed_image({name: digests[name] for name in sorted(images)})


def _changed_image(digests: dict[str, str]) -> str | None:
    return next((name for name in digests if Path(name).is_file() and _content(Path(name)) != digests[name]), None)


def local_files(settings: DataSource) -> list[Path]:
    """The files of a local source. Empty for a source on the hub, and for one that this node cannot see."""
    source = str(settings.source)
    try:
        if not is_local(source):
            return []
        return list(locate(settings).files) or sorted(filter(Path.is_file, local_root(source).rglob("[!.]*")))
    except Refusal:
        return []


def _digests(sources: list[DataSource], job: Job) -> dict[str, str]:
    digests, output = {}, Path(job.output.dir)
    for settings in (settings for settings in sources if not is_bundled(str(settings.source))):
        # The output folder may lie within the data's. Its files are left out, unless the source itself lies in it.
        is_within = local_root(str(settings.source)).is_relative_to(output)
        if files := [file for file in local_files(settings) if is_within or not file.is_relative_to(output)]:
            is_small = sum(file.stat().st_size for file in files) <= _HASHED_BYTES
            states = [(str(file), _content(file) if is_small else file_stamp(file)) for file in files]
            digests[str(settings.source)] = hashlib.sha256(json.dumps(states).encode()).hexdigest()
    return digests


def _content(file: Path) -> str:
    with file.open("rb") as opened:
        return hashlib.file_digest(opened, "sha256").hexdigest()


def file_stamp(file: Path) -> list[int]:
    """The file's size and modification time."""
    return [file.stat().st_size, file.stat().st_mtime_ns]
