"""Ending a process that failed, so that the user reads the cause once."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from quantrun.errors import (
    AccuracyMissed,
    QuantrunError,
    Refusal,
    RunFailure,
    Stopped,
    describe_os_error,
    printable,
    redacted,
)
from quantrun.process.environment import is_first_process, started_ranks
from quantrun.store.run_folder import Ending, RunFolder

# torchrun and srun stop all processes once one exits, so the others give the first this long to print a refusal.
_SECONDS_TO_REPORT = 3
# Clears the line and shows the cursor, which another process's progress bar may have hidden.
_CLEAN_LINE = "\r\x1b[K\x1b[?25h"


@contextmanager
def ending_on_errors(if_stopped: str = str(Stopped())) -> Iterator[None]:
    """Turn quantrun's errors and the system's into one message and an exit code.

    `if_stopped` is the message after Ctrl-C or SIGTERM.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    except QuantrunError as error:
        end_with(error)
    except BrokenPipeError:  # Whoever read the output, such as head, has had enough.
        os._exit(128 + signal.SIGPIPE)
    except OSError as error:
        end_with(RunFailure(describe_os_error(error)))
    except KeyboardInterrupt:
        end_with(Stopped(if_stopped))
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def interrupt_on_stop_request() -> None:
    """Send this process SIGTERM once its launcher asks for a stop.

    The batch script asks by file, and a command without ranks has no watchdog to look for that file.
    """

    def wait(folder: RunFolder) -> None:
        while not folder.stop_requested:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

    if folder := RunFolder.of_launcher():
        threading.Thread(target=wait, args=(folder,), daemon=True).start()


def end_with(error: QuantrunError, folder: RunFolder | None = None) -> NoReturn:
    """Record `error` in the run's folder and exit. Only the first process to record a cause prints it."""
    place, is_first = None, True
    with suppress(Refusal):
        place, is_first = started_ranks(), is_first_process()
    if isinstance(error, Refusal) and not is_first:
        time.sleep(_SECONDS_TO_REPORT)
    folder, message = folder or RunFolder.of_launcher(), printable(redacted(str(error)))
    if folder and isinstance(error, AccuracyMissed):
        folder.current().note_missed_accuracy()
    # Without a folder, a stop is rank 0's to report: it is also how torchrun ends the rest once rank 0 has refused.
    reports_without_folder = is_first or not isinstance(error, Stopped)
    is_cause = folder.current().note_ending(Ending(error.exit_code, message)) if folder else reports_without_folder
    if is_cause and not error.reported_elsewhere:
        print(f"{_CLEAN_LINE if sys.stderr.isatty() else ''}error: {message}", file=sys.stderr, flush=True)
    ending = folder.current().ending() if folder else None
    exit_code = (ending.exit_code if ending else 0) or error.exit_code
    if place:
        # A normal exit would tear down process groups, which can wait on peers that are gone.
        os._exit(exit_code)
    sys.exit(exit_code)
