"""Keeping a result that is broken, or that misses the job's limits, from being published."""

from collections.abc import Iterable
from dataclasses import replace

from quantrun.errors import AccuracyMissed
from quantrun.report.model import Report
from quantrun.store.folder import OutputFolder
from quantrun.units import counted


def apply_limits(report: Report, algorithms: Iterable[str], accepts: bool) -> None:
    """Add a miss of the default limit to these algorithms' results, and mark those that are published all the same."""
    results = report.evaluation.results if report.evaluation else {}
    for name in results.keys() & algorithms:
        result = results[name]
        misses = list(dict.fromkeys([*result.misses, *result.default_misses(report.job.evaluation.max_kl)]))
        accepted = bool(misses) and result.is_finite and (accepts or result.accepted)
        results[name] = replace(result, misses=misses, accepted=accepted)


def check_gate(report: Report, algorithms: Iterable[str], output: OutputFolder) -> None:
    """Raise AccuracyMissed, with what to try next, if any of these results misses a limit and is not accepted."""
    results = {name: result for name in algorithms if (result := report.result_of(name))}
    missed = {name: result for name, result in results.items() if result.misses and not result.accepted}
    if not missed:
        return
    earlier = f", but {', '.join(there)} of an earlier run is still there" if (there := output.published()) else ""
    fate = f"No checkpoint was published{earlier}."
    if broken := [name for name, result in missed.items() if not result.is_finite]:
        dtype = report.evaluated_dtype
        advice = "float16 overflows easily: pass --dtype bfloat16" if dtype == "float16" else "Try another algorithm"
        raise AccuracyMissed(
            f"the output of {' and '.join(broken)} holds NaN or infinite values in {dtype}. {advice}, with "
            f"--overwrite. {fate}"
        )
    figures = " ".join(
        f"{name} misses {' and '.join(result.misses)}: {result.describe()}." for name, result in missed.items()
    )
    passed = [name for name in results if name not in missed]
    others = f", and --algorithm {','.join(passed)} only what passed" if passed else ""
    raise AccuracyMissed(
        f"{figures} {_advice(report, list(missed))} {fate} The journal is kept: 'quantrun export --accept' on "
        f"{output.root} writes this result all the same{others}."
    )


def _advice(report: Report, names: list[str]) -> str:
    """A sentence on how far tuning got, or without tuning on what to try next."""
    if tuning := report.tuning:
        best = tuning.trials[tuning.chosen]
        metric = "" if best.metric is None else f" with the metric at {best.metric:.6g}"
        return (
            f"That is the best of {counted(len(tuning.trials), 'trial')}, at {best.bits:.2f} bits per weight{metric}."
        )
    better = "int8_gptq or fp8" if names[0].startswith("int8") else "more bits or an algorithm with GPTQ"
    return f"Try {better}, or --tune with --max-kl, which widens the layers that matter most. Each needs --overwrite."
