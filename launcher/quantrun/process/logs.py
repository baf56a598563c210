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
    """Prints messages to stderr, which it looks up each time because a progress bar replaces it while shown."""

    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        print(prefix + redacted(record.getMessage()), file=sys.stderr, flush=True)


@contextmanager
def logged_to(path: Path, on_console: bool) -> Iterator[None]:
    """Send quantrun's log and any traceback to `path`, and with `on_console` its messages to stderr too."""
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


def remaining_seconds(fraction: float, elapsed: float, first_fraction: float = 0) -> float | None:
    """Estimate the time left, given that it took `elapsed` seconds to get from `first_fraction` to `fraction`."""
    return elapsed * (1 - fraction) / (fraction - first_fraction) if fraction > first_fraction else None


def describe_progress(fraction: float, elapsed: float, first_fraction: float = 0) -> str:
    remaining = remaining_seconds(fraction, elapsed, first_fraction)
    eta = "not yet known" if remaining is None else describe_seconds(remaining)
    return f"{fraction:.0%}, {describe_seconds(elapsed)} elapsed, ETA {eta}"


@contextmanager
def progress(title: str, total: float, shown: bool) -> Iterator[Callable[[float], float | None]]:
    """Show progress as a bar on a terminal, and otherwise as log lines.

    Yields a function to call with how much of `total` is done, which returns the seconds left. The amount in its first
    call counts as done by an earlier run.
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

    first_fraction: float | None = None

    def update(done: float) -> float | None:
        nonlocal last_line, first_fraction
        now = time.monotonic()
        first_fraction = done / total if first_fraction is None else first_fraction
        text = describe_progress(done / total, now - started, first_fraction)
        bar.update(task, completed=done, description=text)
        if now - last_line >= _SECONDS_BETWEEN_LINES:
            last_line = now
            log.log(line_level, "%s: %s", title, text)
        return remaining_seconds(done / total, now - started, first_fraction)

    with bar:
        yield update
    log.info("%s: done in %s", title, describe_seconds(time.monotonic() - started))
