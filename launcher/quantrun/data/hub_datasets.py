"""Reading datasets on the hub or in a folder that `datasets` laid out, and parsing the slices of `data.split`."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from quantrun.config.job import DataSource
from quantrun.data.locations import LOCAL_ALTERNATIVES, Location
from quantrun.errors import Refusal, first_line, suggest
from quantrun.models.hub import describe_answer, with_retries

_HUB_SECONDS = 20
# One part of `data.split`, such as train[10%:20%]: a name and two bounds, each optional.
_BOUND = r"\s*(-?\d[\d_]{0,17}%?)?\s*"
_PART = re.compile(rf"\s*([\w.-]*)\s*(?:\[{_BOUND}:{_BOUND}])?\s*")


def dataset_rows(location: Location) -> Iterator[tuple[int, Any]]:
    """Yield each row that `data.split` selects, after its number in its split.

    Hub files are streamed, and images are not decoded.
    """
    with _reading(location):
        splits = with_retries(lambda: _splits(location))
        for name, part in parse_split(location.settings.split):
            if not name and len(splits) > 1 and "train" not in splits:
                raise Refusal(f"{location.settings.source} has the splits {', '.join(splits)}. Name one as data.split.")
            name = name or ("train" if "train" in splits else next(iter(splits)))
            if name not in splits:
                raise Refusal(f"{location.settings.source} has no split {name!r:.40}. {suggest(name, splits)}")
            stream, size = splits[name]
            stream = stream.decode(False) if stream.features else stream
            yield from islice(enumerate(stream, start=1), *part.bounds(size))


def hub_commit(settings: DataSource) -> str | None:
    """The commit that the dataset's revision stands for. This one request also shows whether it can be read."""
    from huggingface_hub import dataset_info, errors

    try:
        return with_retries(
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


def _splits(location: Location) -> dict[str, tuple[Any, int | None]]:
    """Each split's stream and number of rows, by name. The number is None where the dataset does not record it."""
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
    sizes = {
        name: getattr((stream.info.splits or {}).get(name), "num_examples", None) for name, stream in streams.items()
    }
    return {name: (stream, sizes[name] or None) for name, stream in streams.items()}


@contextmanager
def _reading(location: Location) -> Iterator[None]:
    """Silence `datasets`, and turn its errors into refusals."""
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


def _unreachable(settings: DataSource, reason: str) -> Refusal:
    return Refusal(f"cannot read the hub dataset {settings.source}: {reason.rstrip('.'):.300}. {LOCAL_ALTERNATIVES}")


class RowSlice(NamedTuple):
    """The bounds of a slice as `data.split` spells them, such as "512", "-100" or "10%"."""

    start: str | None
    stop: str | None

    def bounds(self, size: int | None) -> tuple[int, int | None]:
        """The start and stop as row indices. Percentages and negative bounds need the split's `size`."""

        def bound(text: str | None) -> int | None:
            if text is None or (text[0] != "-" and text[-1] != "%"):
                return None if text is None else int(text.replace("_", ""))
            if size is None:
                raise Refusal(f"data.split counts {text} of the rows, whose number is not known. Count from the start.")
            number = int(text.rstrip("%").replace("_", ""))
            number = round(size * number / 100) if text[-1] == "%" else number
            return max(0, size + number) if text[0] == "-" else number

        return bound(self.start) or 0, bound(self.stop)


def parse_split(split: str | None) -> list[tuple[str, RowSlice]]:
    """Parse `data.split` into a name and a slice for each part between plus signs. "" names the default split."""
    parts = [_PART.fullmatch(part) for part in (split or "").split("+")]
    if not all(parts):
        raise Refusal(f"bad value {split!r:.60} for data.split: it should be like test, test[:512] or train[10%:20%].")
    return [(part[1], RowSlice(part[2], part[3])) for part in parts if part]
