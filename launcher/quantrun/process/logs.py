"""A process's log file, its messages on the console, and its progress bar."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from quantrun.errors import Stopped, redacted
from quantrun.units import describe_seconds

log = logging.getLogger(__name__)

_package_log = logging.getLogger("quantrun")

_SECONDS_BETWEEN_LINES = 10


class _Redacting(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


class _Console(logging.Handler):
    """Looks up stderr for each message, because a progress bar replaces it while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + redacted(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def logged_to(path: Path, on_console: bool) -> Iterator[None]:
    path.parent.mkdir(exist_ok=True)
    file = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    file.setFormatter(_Redacting("%(asctime)s %(levelname)s %(message)s"))
    handlers = [file, _Console(logging.INFO)] if on_console else [file]
    before = _package_log.level, _package_log.propagate
    _package_log.setLevel(logging.DEBUG)
    _package_log.propagate = False
    for handler in handlers:
        _package_log.addHandler(handler)
    try:
        yield
    except Stopped:
        _package_log.debug("stopped on request")
        raise
    except BaseException:
        # The console gets one message from the launcher; the traceback is for this file alone.
        _package_log.debug("stopped by an error", exc_info=True)
        raise
    finally:
        for handler in handlers:
            _package_log.removeHandler(handler)
            handler.close()
        _package_log.setLevel(before[0])
        _package_log.propagate = before[1]


def remaining_seconds(share: float, elapsed: float, first_share: float = 0) -> float | None:
    return elapsed * (1 - share) / (share - first_share) if share > first_share else None


def describe_progress(share: float, elapsed: float, first_share: float = 0) -> str:
    remaining = remaining_seconds(share, elapsed, first_share)
    eta = "not yet known" if remaining is None else describe_seconds(remaining)
    return f"{share:.0%}, {describe_seconds(elapsed)} elapsed, ETA {eta}"


@contextmanager
def progress(title: str, total: float, shown: bool) -> Iterator[Callable[[float], float | None]]:
    """Yields a function to call with how much of `total` is done, which returns the seconds left.

    What its first call gives was done by an earlier run.
    """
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

    first_share: float | None = None

    def update(done: float) -> float | None:
        nonlocal last_line, first_share
        now = time.monotonic()
        first_share = done / total if first_share is None else first_share
        text = describe_progress(done / total, now - started, first_share)
        bar.update(task, completed=done, description=text)
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            log.log(line_level, "%s: %s", title, text)
        return remaining_seconds(done / total, now - started, first_share)

    with bar:
        yield update
    log.info("%s: done in %s", title, describe_seconds(time.monotonic() - started))
