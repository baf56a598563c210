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

# torchrun and srun stop all processes once one exits, so those with nothing new to say give the speaker this long.
_SECONDS_FOR_THE_SPEAKER = 3
# Another process's progress bar may have the line, and have hidden the cursor.
_CLEAN_LINE = "\r\x1b[K\x1b[?25h"


@contextmanager
def ending_on_errors(if_stopped: str = str(Stopped())) -> Iterator[None]:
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
    """For a command without ranks under the batch script, which asks for a stop by file."""

    def wait(folder: RunFolder) -> None:
        while not folder.stop_requested:
            time.sleep(1)
        os.kill(os.getpid(), signal.SIGTERM)

    if folder := RunFolder.of_launcher():
        threading.Thread(target=wait, args=(folder,), daemon=True).start()


def end_with(error: QuantrunError, folder: RunFolder | None = None) -> NoReturn:
    """Whoever is first to record a cause in the run's folder says it."""
    place, is_first = None, True
    with suppress(Refusal):
        place, is_first = started_ranks(), is_first_process()
    if isinstance(error, Refusal) and not is_first:
        time.sleep(_SECONDS_FOR_THE_SPEAKER)
    folder, message = folder or RunFolder.of_launcher(), printable(redacted(str(error)))
    if folder and isinstance(error, AccuracyMissed):
        folder.current().note_missed_accuracy()
    # Without a folder, a stop is rank 0's to report: it is also how torchrun ends the rest once rank 0 has refused.
    speaks_alone = is_first or not isinstance(error, Stopped)
    is_cause = folder.current().note_ending(Ending(error.exit_code, message)) if folder else speaks_alone
    if is_cause and not error.said_elsewhere:
        print(f"{_CLEAN_LINE if sys.stderr.isatty() else ''}error: {message}", file=sys.stderr, flush=True)
    ending = folder.current().ending() if folder else None
    exit_code = (ending.exit_code if ending else 0) or error.exit_code
    if place:
        # A normal exit would tear down process groups, which can wait on peers that are gone.
        os._exit(exit_code)
    sys.exit(exit_code)
