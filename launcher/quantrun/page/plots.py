"""The geometry of the page's plots. The template draws it."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

WIDTH, HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 12, 10, 36
_LAYER_TICKS = 16


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    layer: int
    value: float


@dataclass(frozen=True)
class Plot:
    lines: dict[str, list[Point]]
    # Each tick's place and label.
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    left: float = _LEFT
    right: float = WIDTH - _RIGHT
    width: int = WIDTH
    height: int = HEIGHT


def plot_by_layer(values: Iterable[tuple[str, int, float | None]]) -> Plot | None:
    """From (line, layer, value), on a logarithmic axis. Of several values for one point, the largest is shown."""
    largest = defaultdict[str, dict[int, float]](dict)
    for line, layer, value in values:
        if value:
            largest[line][layer] = max(value, largest[line].get(layer, 0))
    if not largest:
        return None
    shown = [value for line in largest.values() for value in line.values()]
    low, high, last = min(shown) / 1.2, max(shown) * 1.2, max(max(line) for line in largest.values())

    def x(layer: int) -> float:
        return round(_LEFT + (WIDTH - _LEFT - _RIGHT) * (layer + 0.5) / (last + 1), 1)

    def y(value: float) -> float:
        return round(_TOP + (HEIGHT - _TOP - _BOTTOM) * math.log(high / value) / math.log(high / low), 1)

    steps = (1,) if high / low > 1000 else (1, 2, 5) if high / low > 6 else (1, 1.2, 1.5, 2, 2.5, 3, 4, 5, 6, 7, 8)
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)))
    ticks = [tick for power in powers for step in steps if low <= (tick := step * 10.0**power) <= high]
    return Plot(
        {name: [Point(x(n), y(own), n, own) for n, own in sorted(line.items())] for name, line in largest.items()},
        [(x(layer), layer) for layer in range(0, last + 1, last // _LAYER_TICKS + 1)],
        [(y(tick), f"{tick:g}") for tick in ticks],
    )
