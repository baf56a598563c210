"""Tuning's search: the order in which units are widened, and how far along that order to go."""

import heapq
import math
from collections.abc import Callable, Mapping

from quantrun.planning.ladder import Ladder, Mix, Unit

# For each rung, what each unit adds to the error there. One that is missing adds nothing.
Sensitivity = Mapping[int, Mapping[Unit, float]]
_UNMEASURABLE = 1e30


def widening_path(ladder: Ladder, sensitivity: Sensitivity, most_bits: float | None) -> list[tuple[Mix, float]]:
    """Ever wider mixes with their expected errors. Each step removes the most error for the bits that it adds."""

    def error(unit: Unit, rung: int) -> float:
        measured = sensitivity.get(rung, {}).get(unit, 0)
        return measured if math.isfinite(measured) else _UNMEASURABLE

    def steps_from(unit: Unit, rung: int) -> list[tuple[float, Unit, int, int]]:
        added = {wider: ladder.unit_bits(unit, wider) - ladder.unit_bits(unit, rung) for wider in ladder.units[unit]}
        gains = {wider: error(unit, rung) - error(unit, wider) for wider in added if wider > rung}
        return [(-gain / max(1, added[wider]), unit, rung, wider) for wider, gain in gains.items() if gain > 0]

    def expected(mix: Mix) -> float:
        return sum(error(unit, mix.get(unit, 0)) for unit in ladder.units)

    path: list[tuple[Mix, float]] = [({}, expected({}))]
    steps = sorted(step for unit in ladder.units for step in steps_from(unit, 0))
    while steps:
        (_, unit, rung, wider), mix = heapq.heappop(steps), path[-1][0]
        widened = {**mix, unit: wider}
        quantizes = len(widened) < len(ladder.units) or any(ladder.rungs[own].settings for own in widened.values())
        if mix.get(unit, 0) == rung and quantizes and (most_bits is None or ladder.bits(widened) <= most_bits):
            path.append((widened, expected(widened)))
            for step in steps_from(unit, wider):
                heapq.heappush(steps, step)
    return path


def search(expected: list[float], trials: int, share_at: Callable[[int], float]) -> int:
    """The first place on a path that is found to keep within the limits, or else the one that came nearest.

    `share_at` tries a place, and gives the share of the limits that it uses. That is taken to be linear in `expected`.
    """
    shares, last = {0: share_at(0)}, len(expected) - 1
    missed, met = (0, None) if shares[0] > 1 else (-1, 0)
    while len(shares) < trials and missed + 1 < (last + 1 if met is None else met):
        error, share = (0, 0) if met is None else (expected[met], shares[met])
        # Each miss aims lower, lest the trials end before any has met the limits.
        aim = 1 if met is not None else 1 - min(0.9, 0.02 * 2.5 ** (len(shares) - 1))
        fraction = (aim - share) / (shares[missed] - share) if math.isfinite(shares[missed]) else 0.5
        wanted, end = error + fraction * (expected[missed] - error), last if met is None else met - 1
        place = next((own for own in range(missed + 1, end) if expected[own] <= wanted), end)
        place = last if met is None and len(shares) == trials - 1 else place
        shares[place] = share_at(place)
        missed, met = (place, met) if shares[place] > 1 else (missed, place)
    return min(shares, key=shares.__getitem__) if met is None else met
