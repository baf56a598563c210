"""Waiting for a hub that is busy, and saying what it answered. Models and datasets both come from it."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from quantrun.errors import printable

Result = TypeVar("Result")
_BUSY = (429, 503)
_ATTEMPTS, _LONGEST_WAIT = 5, 330


def patiently(request: Callable[[], Result]) -> Result:
    """Repeats a request that the hub answers with 429 or 503, after as long as it asks for."""
    import tenacity

    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: getattr(_response(error), "status_code", 0) in _BUSY),
        wait=_seconds_to_wait,
        stop=tenacity.stop_after_attempt(_ATTEMPTS),
        before_sleep=lambda state: print(f"The hub is busy. Waiting {state.upcoming_sleep:g} s.", file=sys.stderr),
        reraise=True,
    )
    return retrying(request)


def describe_answer(error: BaseException) -> str | None:
    """The hub's status and its own words, which its client keeps in an error's cause. None if it did not answer."""
    if (response := _response(error)) is None:
        return None
    said = response.headers.get("X-Error-Message") or response.reason_phrase
    return f"the hub answers with HTTP {response.status_code} ({printable(said):.200})"


def _response(error: BaseException | None) -> Any:
    while error is not None and getattr(error, "response", None) is None:
        error = error.__cause__
    return getattr(error, "response", None)


def _seconds_to_wait(state: Any) -> float:
    from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

    headers = _response(state.outcome.exception()).headers
    asked, limit = headers.get("Retry-After", ""), parse_ratelimit_headers(headers)
    if limit and not limit.remaining:
        return float(min(limit.reset_in_seconds, _LONGEST_WAIT))
    return float(min(int(asked) if asked.isdecimal() else 2 ** (state.attempt_number - 1), _LONGEST_WAIT))
