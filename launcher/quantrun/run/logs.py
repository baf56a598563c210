"""A log file for each process, and one process's messages on the console."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from quantrun.errors import Stopped
from quantrun.redaction import redacted

_package_log = logging.getLogger("quantrun")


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
