"""Telling whether a job's local data has changed since the job read it."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path

from quantrun.data.locations import is_bundled, is_local, local_root, locate, sources_of, sources_of_job
from quantrun.errors import Refusal
from quantrun.job import DataSection, DataSource, Job

# More data than this is known by its files' sizes and times, and not by its content.
_HASHED_BYTES = 256 * 2**20


def data_digests(sections: Iterable[DataSection], job: Job) -> dict[str, str]:
    """A digest of each local source that this node can see, by its path."""
    return _digests([settings for data in sections for settings in sources_of(data)], job)


def changed_data(digests: dict[str, str], job: Job) -> str | None:
    """A source or image that is not what `digests` say. One that is gone has not changed: it was read long ago."""
    sources = [settings for settings in sources_of_job(job) if settings.source in digests]
    # The other names are those of images that records refer to.
    images = digests.keys() - {settings.source for settings in sources}
    now = _digests(sources, job) | {name: _content(Path(name)) for name in sorted(images) if Path(name).is_file()}
    return next((name for name, digest in now.items() if digest != digests[name]), None)


def local_files(settings: DataSource) -> list[Path]:
    """Empty for a source on the hub, and for one that this node cannot see."""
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
        # The output folder may lie within the data's.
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
    """Its size and modification time."""
    return [file.stat().st_size, file.stat().st_mtime_ns]
