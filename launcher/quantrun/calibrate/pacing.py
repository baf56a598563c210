"""Sizing the windows and timing the saves, so that a job that is killed loses little."""

from quantrun.config.job import ParallelSection
from quantrun.distributed.layout import Window, split_window

# Safety factors on a window's expected time: for the planner's estimate, and for once a window has been timed.
_MARGIN_OF_ESTIMATE = 10
_MARGIN_OF_MEASUREMENT = 1.25


class Pacer:
    """Sizes the windows and times the saves, so that about `save_seconds` of work at most is unsaved.

    Every rank has one and tells it the same times, so all take the same windows.
    """

    def __init__(self, window: int, parallel: ParallelSection, save_seconds: float, estimate: float) -> None:
        """`estimate` is the planner's figure for the seconds that one more layer per stage adds to a window."""
        self._window, self._parallel, self._save_seconds = window, parallel, save_seconds
        self._seconds_per_depth, self._is_measured = _MARGIN_OF_ESTIMATE * estimate, False
        self._unsaved_seconds = 0.0

    def window(self, remaining: range) -> Window:
        """Return the next window, made shorter if a full one is expected to take longer than `save_seconds`."""
        full = split_window(range(self._window), self._window, self._parallel)
        size = self._window
        if self._expected(full) > self._save_seconds:
            size = min(size, (self._parallel.pp or 1) * max(1, int(self._save_seconds / self._seconds_per_depth)))
        return split_window(remaining[:size], self._window, self._parallel)

    def passed(self, window: Window, seconds: float, is_typical: bool) -> None:
        """Record how long a window took.

        One that is only replayed, or partly left unquantized, is not typical: it is faster than those to come.
        """
        self._unsaved_seconds += seconds
        pace = _MARGIN_OF_MEASUREMENT * seconds / max(map(len, window.stages))
        self._seconds_per_depth = pace if is_typical and not self._is_measured else max(pace, self._seconds_per_depth)
        self._is_measured |= is_typical

    def must_save_before(self, window: Window) -> bool:
        return self._unsaved_seconds + self._expected(window) > self._save_seconds

    def saved(self) -> None:
        self._unsaved_seconds = 0

    def _expected(self, window: Window) -> float:
        return self._seconds_per_depth * max(map(len, window.stages))
