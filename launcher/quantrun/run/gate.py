"""Keeping a result that misses the job's limits from being published."""

from collections.abc import Iterable
from typing import Any

from quantrun.accuracy import Accuracy, result_of
from quantrun.errors import AccuracyMissed
from quantrun.output import OutputFolder
from quantrun.units import counted


def check_gate(report: dict[str, Any], names: Iterable[str], output: OutputFolder) -> None:
    missed = [
        f"{name} misses {' and '.join(result['misses'])}: {Accuracy.from_result(result).describe()}."
        for name in names
        if (result := result_of(report, name)) and result["misses"] and not result["accepted"]
    ]
    if not missed:
        return
    advice = "A run with --tune --overwrite widens the layers that matter most."
    if tuning := report["tuning"]:
        best = tuning["trials"][tuning["chosen"]]
        metric = "" if best["metric"] is None else f" with the metric at {best['metric']:.6g}"
        trials = counted(len(tuning["trials"]), "trial")
        advice = f"That is the best of {trials}, at {best['bits']:.2f} bits per weight{metric}."
    earlier = f", but {', '.join(own)} of an earlier run is still there" if (own := output.published()) else ""
    raise AccuracyMissed(
        f"{' '.join(missed)} {advice} No checkpoint was published{earlier}. The journal is kept: "
        f"'quantrun export --accept' on {output.root} writes this result all the same."
    )


def accept(report: dict[str, Any], names: Iterable[str]) -> None:
    for result in filter(None, (result_of(report, name) for name in names)):
        result["accepted"] = bool(result["misses"])
