"""What a rank is doing and whether it is waiting for other ranks, for its log, its timings and its watchdog."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quantrun.store.run_folder import DEFAULT_MEMORY_ADVICE, RunFolder

log = logging.getLogger(__name__)

_is_waiting = False


class Activity:
    """A rank's current step and timings, and the flags that its main thread shares with its watchdog."""

    def __init__(self, folder: RunFolder | None = None) -> None:
        self.current = "starting"
        # What to try if memory runs out during `current`.
        self.memory_advice = DEFAULT_MEMORY_ADVICE
        self.seconds: dict[str, float] = defaultdict(float)
        # Counts the steps and parts of steps begun, which shows the watchdog that the rank makes progress.
        self.steps = 0
        self.folder = folder
        self.on_begin: Callable[[], object] = lambda: None
        self.stop = threading.Event()
        # True while this rank shares a process group with others, all of which must then write heartbeats.
        self.has_peers = False
        # While ranks calibrate they wait for each other, and have something to save before they stop.
        self.calibrating = False
        # MatrixSlice by whoever ends the process, and by steps that must not be cut short.
        self.exit_lock = threading.RLock()

    def begin(self, doing: str, memory_advice: str = DEFAULT_MEMORY_ADVICE) -> None:
        """Start a step, and log it. `doing` completes the sentence 'rank 3 failed while ...'."""
        self.refine(doing)
        self.memory_advice = memory_advice
        log.debug("%s", doing)
        self.on_begin()

    def refine(self, doing: str) -> None:
        """Start a part of the current step, which is too frequent to log."""
        self.current = doing
        self.steps += 1

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        """Add the time that the block takes to `seconds[phase]`."""
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started


@contextmanager
def waiting_for_ranks(is_waiting: bool = True) -> Iterator[None]:
    """Mark a call that blocks until other ranks take part, or with False this rank's own work within such a call.

    When a job stalls, the watchdog blames the rank that is not waiting.
    """
    global _is_waiting
    before, _is_waiting = _is_waiting, is_waiting
    try:
        yield
    finally:
        _is_waiting = before


def is_waiting_for_ranks() -> bool:
    return _is_waiting
