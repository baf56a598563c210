"""From report.json's content to one page that needs no script and no other file."""

import re
import statistics
from collections import defaultdict
from importlib.resources import files
from typing import Any, NamedTuple

from jinja2 import Environment, StrictUndefined
from markupsafe import Markup

from quantrun.accuracy import Accuracy, describe_samples, result_of
from quantrun.errors import printable
from quantrun.page.plots import plot_by_layer
from quantrun.units import describe_bytes

_WORST_SHOWN = 8


class Verdict(NamedTuple):
    # "good", "bad" or "open".
    kind: str
    headline: str
    detail: str


def render_page(report: dict[str, Any]) -> str:
    environment = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True, finalize=_shown
    )
    environment.filters |= {"bytes": describe_bytes, "figure": _figure, "median": statistics.median}
    template = environment.from_string(files("quantrun.page").joinpath("report.html.j2").read_text(encoding="utf-8"))
    return template.render(
        report=report,
        algorithms=[_algorithm(report, name) for name in report["algorithms"]],
        fallbacks=[own for own in (*report["layers"], *report["kv_cache"]) if own["fallbacks"]],
        phases=list(dict.fromkeys(phase for rank in report["ranks"] for phase in rank["seconds"] if phase != "total")),
    )


def _shown(value: Any) -> Any:
    """Text from files must not reorder what is around it, as a right-to-left mark would."""
    return printable(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _figure(value: float | None, form: str = ".4g") -> str:
    return "-" if value is None else format(value, form)


def _verdict(report: dict[str, Any], name: str) -> Verdict:
    if (result := result_of(report, name)) is None:
        return Verdict("open", "was not measured", "Nothing here says how good it is. quantrun eval measures that.")
    figures = Accuracy.from_result(result).describe()
    detail = f"On {describe_samples(report['evaluation'])}: {figures}."
    if not result["is_finite"]:
        return Verdict("bad", "is broken", detail)
    if result["misses"]:
        fate = "It was published all the same, with --accept." if result["accepted"] else "No checkpoint was published."
        return Verdict("bad", f"misses {' and '.join(result['misses'])}", f"{detail} {fate}")
    job = report["job"]
    limits = [job["evaluation"]["max_kl"], job["evaluation"]["max_perplexity_increase"], job["tune"]["tolerable_loss"]]
    if any(limit is not None for limit in limits):
        return Verdict("good", "is within the job's limits", detail)
    if result["kl"] is None:
        return Verdict("open", f"changes the output by {result['output_error']:.2%}", detail)
    headline = f"makes its source's first choice {result['top1_agreement']:.1%} of the time"
    return Verdict("open", headline, f"{detail} The job set no limit of its own, such as --max-kl.")


def _projection(entry: dict[str, Any]) -> str:
    """A layer's experts share a line."""
    return re.sub(r"\.\d+\.", ".*.", entry["linear"]) if "experts" in entry["linear"] else str(entry["linear"])


def _algorithm(report: dict[str, Any], name: str) -> dict[str, Any]:
    layers = [entry for entry in report["layers"] if entry["algorithm"] == name]
    with_gram = [entry for entry in layers if entry["relative_error"] is not None]
    measure = "relative_error" if 2 * len(with_gram) >= len(layers) else "weight_error"
    # The linears of a fused group have one input.
    inputs = defaultdict[tuple[Any, ...], list[dict[str, Any]]](list)
    for entry in layers:
        if entry["input_median"]:
            inputs[entry["layer"], entry["input_max"], entry["input_median"]].append(entry)
    outliers = [{**first, "ratio": first["input_max"] / first["input_median"]} for first, *_ in inputs.values()]
    return {
        "name": name,
        "verdict": _verdict(report, name),
        "result": result_of(report, name),
        "checkpoints": [entry for entry in report["checkpoints"] if entry["algorithm"] == name],
        "measure": measure,
        "errors": plot_by_layer((_projection(entry), entry["layer"], entry[measure]) for entry in layers),
        "outliers": plot_by_layer((_projection(entry), entry["layer"], entry["ratio"]) for entry in outliers),
        "worst_outliers": sorted(outliers, key=lambda entry: -entry["ratio"])[:_WORST_SHOWN],
    }
