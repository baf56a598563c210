"""Cutting windows short, so that a kill loses no more than `engine.save_every`."""

from quantrun.job import ParallelSection
from quantrun.planning.layout import Window, split_window

# Until a window has been timed, the planner's estimate may be this far out.
_DOUBT_OF_ESTIMATE = 10
_DOUBT_OF_MEASUREMENT = 1.25


class Pacer:
    """Every rank has one and tells it the same times, so all take the same windows."""

    def __init__(self, window: int, parallel: ParallelSection, save_seconds: float, estimate: float) -> None:
        """`estimate` is of the seconds that each layer on a stage adds to a window."""
        self._window, self._parallel, self._save_seconds = window, parallel, save_seconds
        self._seconds_per_depth, self._is_measured = _DOUBT_OF_ESTIMATE * estimate, False
        self._unsaved_seconds = 0.0

    def window(self, remaining: range) -> Window:
        full = split_window(range(self._window), self._window, self._parallel)
        size = self._window
        if self._expected(full) > self._save_seconds:
            size = min(size, (self._parallel.pp or 1) * max(1, int(self._save_seconds / self._seconds_per_depth)))
        return split_window(remaining[:size], self._window, self._parallel)

    def passed(self, window: Window, seconds: float, is_typical: bool) -> None:
        """A window that is only replayed, or partly ignored, is faster than those to come."""
        self._unsaved_seconds += seconds
        pace = _DOUBT_OF_MEASUREMENT * seconds / max(map(len, window.stages))
        self._seconds_per_depth = pace if is_typical and not self._is_measured else max(pace, self._seconds_per_depth)
        self._is_measured |= is_typical

    def must_save_before(self, window: Window) -> bool:
        return self._unsaved_seconds + self._expected(window) > self._save_seconds

    def saved(self) -> None:
        self._unsaved_seconds = 0

    def _expected(self, window: Window) -> float:
        return self._seconds_per_depth * max(map(len, window.stages))
