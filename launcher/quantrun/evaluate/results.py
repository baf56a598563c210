"""Between calibration and export: how good each result is, and for a job that tunes, which mix is the result."""

import json
import logging
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from quantrun.calibrate.preflight import check_journal_is_seen
from quantrun.calibrate.prepare import Prepared
from quantrun.config.file import job_to_yaml
from quantrun.config.names import TRANSFORMERS
from quantrun.data.samples import Samples
from quantrun.distributed.collectives import Mesh
from quantrun.evaluate.evaluator import Evaluator, Passes, WholeModelEvaluator
from quantrun.evaluate.readers import JournalReader
from quantrun.evaluate.tune import Metric, tune
from quantrun.formats.experts import rounds_inputs_of_stacked_experts
from quantrun.formats.targets import plan_targets
from quantrun.models.weights import WeightReader
from quantrun.plan.plan import Plan
from quantrun.plan.tuning import Mix
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import Candidate, GroupId
from quantrun.report.accuracy import Accuracy, describe_samples
from quantrun.store.files import write_text
from quantrun.store.journal import Journal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluated:
    # The report's sections.
    evaluation: dict[str, Any] | None = None
    tuning: dict[str, Any] | None = None
    mix: Mix | None = None


def evaluator_of(prepared: Prepared, mesh: Mesh, activity: Activity, budget: int, held: ExitStack) -> Evaluator | None:
    plan, samples = prepared.plan, prepared.samples.held_out
    kind, dtype = Evaluator, plan.served_dtype
    if plan.source.architecture.family.is_evaluated_whole:
        # Tuning cannot use the whole model, so it runs in windows, in the calibration's dtype.
        kind, dtype = (Evaluator, prepared.compute_dtype) if plan.ladder else (WholeModelEvaluator, dtype)
    passes = Passes.of(plan.job, mesh, activity, dtype, budget, plan.spill_dir)
    return kind(passes, WeightReader(plan.source), samples, held) if samples else None


def evaluate_candidates(plan: Plan, evaluator: Evaluator, metric: Metric | None) -> Evaluated:
    job, journal, samples, mesh = plan.job, Journal(plan.output.journal), evaluator.samples, evaluator.passes.mesh
    section = {
        "samples": len(samples.sequences),
        "tokens": samples.tokens,
        "digest": samples.digest,
        "sources": samples.sources,
        "dtype": str(evaluator.passes.dtype).removeprefix("torch."),
    }
    log.info("Evaluating on %s.", describe_samples(section))
    with evaluator.passes.activity.timed("evaluate"):
        check_journal_is_seen(plan, mesh.world)
        if mesh.world.rank == 0:
            _keep_tokens(samples, plan.output.held_out)
        if plan.ladder:
            tuned = tune(plan, evaluator, metric)
            name, chosen = plan.ladder.candidate({}).name, tuned.chosen
            results = {name: _result(name, chosen.accuracy, chosen.misses)}
            mix = plan.ladder.candidate(chosen.mix), plan.ladder.sources(chosen.mix)
            results[name] |= _in_transformers(plan, evaluator, *mix)
            return Evaluated(section | {"results": results}, tuned.summary, chosen.mix)
        results = {}
        for candidate in plan.candidates:
            accuracy = evaluator.accuracy(JournalReader(plan.source, journal, candidate, mesh.device))
            results[candidate.name] = _result(candidate.name, accuracy, accuracy.misses(job.evaluation))
            results[candidate.name] |= _in_transformers(plan, evaluator, candidate)
        return Evaluated(section | {"results": results})


def _in_transformers(
    plan: Plan, evaluator: Evaluator, candidate: Candidate, sources: Mapping[GroupId, str] | None = None
) -> dict[str, float | None]:
    """A second KL for a checkpoint that transformers may load, if that computes with more precision than a server."""
    output = plan.job.output
    may_load = "hf" in output.formats and (not output.engine or TRANSFORMERS in output.named_engines)
    if not may_load or not rounds_inputs_of_stacked_experts(candidate, plan.source.architecture):
        return {}
    journal, device = Journal(plan.output.journal), evaluator.passes.mesh.device
    reader = JournalReader(plan.source, journal, candidate, device, sources, rounds_expert_inputs=False)
    accuracy = evaluator.accuracy(reader)
    log.info("%s in transformers, which does not round experts' inputs: %s.", candidate.name, accuracy.describe())
    return {"kl_in_transformers": accuracy.kl}


def with_mix(plan: Plan, mix: Mix) -> Plan:
    """Rank 0 makes the mix the journal's result, and writes the job that gives it."""
    assert plan.ladder
    candidate, output = plan.ladder.candidate(mix), plan.output
    Journal(output.journal).adopt(candidate, plan.ladder.sources(mix))
    plain = plan.ladder.plain_job(mix).changed(
        output={"dir": f"{output.root}-tuned", "checkpoint_dir": None, "overwrite": False, "export": True}
    )
    output.save_tuned_job(job_to_yaml(plain))
    log.info("The job that gives this mix without tuning: %s", output.tuned_job)
    targets = plan_targets(plan.job.output, [candidate], plan.source, in_subfolders=False).checkpoints
    return replace(plan, candidates=(candidate,), targets=targets)


def _result(name: str, accuracy: Accuracy, misses: list[str]) -> dict[str, Any]:
    log.log(logging.INFO if accuracy.is_finite else logging.WARNING, "%s: %s.", name, accuracy.describe())
    return {**asdict(accuracy), "misses": misses, "accepted": False}


def _keep_tokens(samples: Samples, file: Path) -> None:
    """As a data file, for `quantrun eval` or any other tool."""
    if not samples.pictures:
        write_text(file, "".join(json.dumps({"input_ids": ids}) + "\n" for ids in samples.sequences))
