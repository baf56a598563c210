"""What a rank is doing: for its log, for its timings, and for whoever watches it."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from quantrun.store.run_folder import RunFolder

log = logging.getLogger(__name__)


class Activity:
    def __init__(self, folder: RunFolder | None = None) -> None:
        self.current = "starting"
        self.seconds: dict[str, float] = defaultdict(float)
        # Grows as long as the rank gets on.
        self.steps = 0
        self.folder = folder
        self.on_begin: Callable[[], object] = lambda: None
        self.stop = threading.Event()
        # From when the ranks have met until they part, each must show that it lives.
        self.has_peers = False
        # While ranks calibrate they wait for each other, and have something to save before they stop.
        self.calibrating = False
        # Held by whoever ends the process, and by steps that must not be cut short.
        self.last_word = threading.RLock()

    def begin(self, doing: str) -> None:
        """`doing` completes the sentence 'rank 3 failed while ...'."""
        self.refine(doing)
        log.debug("%s", doing)
        self.on_begin()

    def refine(self, doing: str) -> None:
        """Like `begin`, for steps too frequent to write down."""
        self.current = doing
        self.steps += 1

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started
