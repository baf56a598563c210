"""What a rank is doing: for its log, for its timings, and for the message should it fail."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger(__name__)


class Activity:
    def __init__(self, on_begin: Callable[[str], None] | None = None) -> None:
        self.current = "starting"
        self.seconds: dict[str, float] = defaultdict(float)
        self._on_begin = on_begin

    def begin(self, doing: str) -> None:
        """`doing` completes the sentence 'rank 3 failed while ...'."""
        self.current = doing
        log.debug("%s", doing)
        if self._on_begin:
            self._on_begin(doing)

    def refine(self, doing: str) -> None:
        """Like `begin`, for steps too frequent to write down."""
        self.current = doing

    @contextmanager
    def timed(self, phase: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - started
