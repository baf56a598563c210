"""Progress with an ETA: a bar on a terminal, plain lines anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


def describe_seconds(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02d}:{seconds:02d}" if hours else f"{minutes}:{seconds:02d}"


def describe_progress(share: float, elapsed: float) -> str:
    eta = describe_seconds(elapsed * (1 - share) / share) if share else "not yet known"
    return f"{share:.0%}, {describe_seconds(elapsed)} elapsed, ETA {eta}"


@contextmanager
def progress(title: str, total: float, shown: bool) -> Iterator[Callable[[float], None]]:
    """Yields a function to call with how much of `total` is done."""
    on_terminal = shown and sys.stderr.isatty()
    started = last_line = time.monotonic()
    bar = Progress(
        TextColumn(title),
        BarColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        transient=True,
        disable=not on_terminal,
    )
    task = bar.add_task("", total=total)
    line_level = logging.INFO if shown and not on_terminal else logging.DEBUG

    def update(done: float) -> None:
        nonlocal last_line
        now = time.monotonic()
        text = describe_progress(done / total, now - started)
        bar.update(task, completed=done, description=text)
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            log.log(line_level, "%s: %s", title, text)

    with bar:
        yield update
    log.info("%s: done in %s", title, describe_seconds(time.monotonic() - started))
