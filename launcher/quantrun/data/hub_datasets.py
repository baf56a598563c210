"""Datasets on the hub, and folders that `datasets` laid out. It is imported late, as that takes seconds."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

from quantrun.data.locations import LOCAL_ALTERNATIVES, Location
from quantrun.data.slices import parse_split
from quantrun.errors import Refusal, first_line, suggest
from quantrun.hub_errors import describe_answer, patiently
from quantrun.job import DataSource

_HUB_SECONDS = 20


def _unreachable(settings: DataSource, reason: str) -> Refusal:
    return Refusal(f"cannot read the hub dataset {settings.source}: {reason.rstrip('.'):.300}. {LOCAL_ALTERNATIVES}")


def hub_commit(settings: DataSource) -> str | None:
    """That which the dataset's revision stands for. One request shows whether it can be had."""
    from huggingface_hub import dataset_info, errors

    try:
        return patiently(
            lambda: dataset_info(str(settings.source), revision=settings.revision, timeout=_HUB_SECONDS)
        ).sha
    except errors.GatedRepoError:
        reason = "it is gated. Accept its terms, then run 'hf auth login' or set HF_TOKEN"
    except errors.RevisionNotFoundError:
        reason = f"it has no revision '{settings.revision}'"
    except errors.RepositoryNotFoundError:
        reason = "the hub has none of that name, and there is no such file or folder"
    except Exception as error:  # The hub client passes on the errors of whichever HTTP library it uses.
        reason = describe_answer(error) or f"the hub cannot be reached ({first_line(error):.200})"
    raise _unreachable(settings, reason)


@contextmanager
def _reading(location: Location) -> Iterator[None]:
    import datasets.utils

    was_shown = datasets.utils.is_progress_bar_enabled()
    datasets.utils.disable_progress_bars()
    try:
        with mock.patch.object(logging.getLogger("datasets"), "propagate", False):
            yield
    except Refusal:
        raise
    except Exception as error:  # `datasets` passes on the errors of its file systems and of every format's reader.
        reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
        if "Config name is missing" in reason or "BuilderConfig" in reason:
            reason = reason.partition(" Example of usage")[0]
            raise Refusal(f"{location.settings.source} needs another data.config: {reason:.600}") from None
        if location.kind == "hub":
            raise _unreachable(location.settings, describe_answer(error) or reason) from None
        raise Refusal(f"cannot read the dataset in {location.settings.source}: {reason:.300}") from None
    finally:
        if was_shown:
            datasets.utils.enable_progress_bars()


def dataset_rows(location: Location) -> Iterator[tuple[int, Any]]:
    """With each row's number in its split. Hub files are streamed, and images stay as they are stored."""
    with _reading(location):
        splits = patiently(lambda: _splits(location))
        for name, part in parse_split(location.settings.split):
            if not name and len(splits) > 1 and "train" not in splits:
                raise Refusal(f"{location.settings.source} has the splits {', '.join(splits)}. Name one as data.split.")
            name = name or ("train" if "train" in splits else next(iter(splits)))
            if name not in splits:
                raise Refusal(f"{location.settings.source} has no split {name!r:.40}. {suggest(name, splits)}")
            stream, size = splits[name]
            stream = stream.decode(False) if stream.features else stream
            yield from islice(enumerate(stream, start=1), *part.bounds(size))


def _splits(location: Location) -> dict[str, tuple[Any, int | None]]:
    """Each with its number of rows, where that is on record."""
    import datasets

    settings = location.settings
    source = str(settings.source) if location.kind == "hub" else str(Path(str(settings.source)).expanduser().absolute())
    if location.kind == "saved":
        if settings.config:
            raise Refusal(f"{source} has no configs. Leave out data.config.")
        saved = datasets.load_from_disk(source)
        whole = saved if isinstance(saved, dict) else {str(saved.split or "train"): saved}
        return {name: (split.with_format(None).to_iterable_dataset(), len(split)) for name, split in whole.items()}
    streams = datasets.load_dataset(source, settings.config, revision=settings.revision, streaming=True)
    sizes = {name: getattr((own.info.splits or {}).get(name), "num_examples", None) for name, own in streams.items()}
    return {name: (stream, sizes[name] or None) for name, stream in streams.items()}
