"""Saving the report, and rendering report.html from it alone: one page that needs no script and no other file."""

import math
import re
import statistics
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined, Template
from markupsafe import Markup

from quantrun.errors import printable
from quantrun.report.model import LinearEntry, Report
from quantrun.store.files import write_json
from quantrun.store.folder import OutputFolder
from quantrun.units import describe_bytes

_WORST_SHOWN = 8
# A plot's size and margins, in SVG units.
WIDTH, HEIGHT = 860, 260
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 12, 10, 36
_LAYER_TICKS = 16


def save_report(report: Report, output: OutputFolder, is_finished: bool) -> None:
    """Write the report's draft and its page. With `is_finished`, the draft becomes report.json."""
    write_json(output.report_draft, content := report.as_json())
    output.write(output.page, render_page(report))
    if is_finished:
        output.finish(content, report.checkpoint_names)


def render_page(report: Report) -> str:
    return _template().render(
        report=report,
        algorithms=[_algorithm(report, name) for name in report.algorithms],
        fallbacks=report.with_fallbacks,
        phases=list(dict.fromkeys(phase for rank in report.ranks for phase in rank.seconds if phase != "total")),
    )


@cache
def _template() -> Template:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters |= {"bytes": describe_bytes, "figure": _figure, "median": statistics.median}
    return environment.from_string(files("quantrun.report").joinpath("report.html.j2").read_text(encoding="utf-8"))


def _shown(value: Any) -> Any:
    """Escape unprintable characters in text from files: a right-to-left mark would reorder what is around it."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _figure(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)


class Verdict(NamedTuple):
    """The banner at the top of the page for one algorithm. `headline` follows the algorithm's name."""

    # "good", "bad" or "open".
    kind: str
    headline: str
    detail: str


def _verdict(report: Report, name: str) -> Verdict:
    if not report.evaluation or (result := report.result_of(name)) is None:
        return Verdict("open", "was not measured", "Nothing here says how good it is. quantrun eval measures that.")
    detail = f"On {report.evaluation.describe_samples()}: {result.describe()}."
    if not result.is_finite:
        return Verdict("bad", "is broken", detail)
    if result.misses:
        fate = "It was published all the same, with --accept." if result.accepted else "No checkpoint was published."
        return Verdict("bad", f"misses {' and '.join(result.misses)}", f"{detail} {fate}")
    job = report.job
    limits = [job.evaluation.max_kl, job.evaluation.max_perplexity_increase, job.tune.tolerable_loss]
    if any(limit is not None for limit in limits):
        return Verdict("good", "is within the job's limits", detail)
    if result.kl is None:
        return Verdict("open", f"changes the output by {result.output_error:.2%}", detail)
    headline = f"makes its source's first choice {result.top1_agreement:.1%} of the time"
    return Verdict("open", headline, f"{detail} The job set no limit of its own, such as --max-kl.")


def _projection(entry: LinearEntry) -> str:
    """The name of the linear's line in a plot. A layer's experts share one."""
    return re.sub(r"(?<=experts)\.\d+\.", ".*.", entry.linear)


class _Outlier(NamedTuple):
    entry: LinearEntry
    # The peak of its input's largest channel over that of the median channel.
    ratio: float


def _algorithm(report: Report, name: str) -> dict[str, Any]:
    """What the template shows of one algorithm."""
    linears = [entry for entry in report.layers if entry.algorithm == name]
    with_hessian = [entry for entry in linears if entry.relative_error is not None]
    measure = "relative_error" if 2 * len(with_hessian) >= len(linears) else "weight_error"
    # The linears of a fused group have one input, which is shown once.
    by_input: dict[tuple[int, float, float], _Outlier] = {}
    for entry in linears:
        if entry.input_max and entry.input_median:
            key = entry.layer, entry.input_max, entry.input_median
            by_input.setdefault(key, _Outlier(entry, entry.input_max / entry.input_median))
    outliers = list(by_input.values())
    return {
        "name": name,
        "verdict": _verdict(report, name),
        "result": report.result_of(name),
        "checkpoints": [entry for entry in report.checkpoints if entry.algorithm == name],
        "measure": measure,
        "errors": plot_by_layer((_projection(entry), entry.layer, getattr(entry, measure)) for entry in linears),
        "outliers": plot_by_layer((_projection(entry), entry.layer, ratio) for entry, ratio in outliers),
        "worst_outliers": sorted(outliers, key=lambda outlier: -outlier.ratio)[:_WORST_SHOWN],
    }


@dataclass(frozen=True)
class Point:
    """One layer's value in a plot, with its SVG coordinates."""

    x: float
    y: float
    layer: int
    value: float


@dataclass(frozen=True)
class Plot:
    """A line plot by layer in SVG coordinates, for the template to draw."""

    lines: dict[str, list[Point]]
    # Each tick's place and label.
    x_ticks: list[tuple[float, int]]
    y_ticks: list[tuple[float, str]]
    left: float = _LEFT
    right: float = WIDTH - _RIGHT
    width: int = WIDTH
    height: int = HEIGHT


def plot_by_layer(values: Iterable[tuple[str, int, float | None]]) -> Plot | None:
    """Lay out (line, layer, value) triples on a logarithmic axis. None if all values are 0 or None.

    Of several values for one point, the largest is shown.
    """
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
        {
            name: [Point(x(n), y(value), n, value) for n, value in sorted(line.items())]
            for name, line in largest.items()
        },
        [(x(layer), layer) for layer in range(0, last + 1, last // _LAYER_TICKS + 1)],
        [(y(tick), f"{tick:g}") for tick in ticks],
    )
