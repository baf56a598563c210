"""The whole job, from start to end, as each rank runs it."""

import logging
import time
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from quantrun.calibrate.loop import Calibration, RankWork
from quantrun.calibrate.preflight import check_same_files, check_same_job, free_memory, try_kernels
from quantrun.calibrate.prepare import Prepared, prepare
from quantrun.calibrate.summary import build_report, rank_entry
from quantrun.calibrate.window import SourcePass
from quantrun.config.job import Job
from quantrun.data.stored import changed_data
from quantrun.distributed.collectives import Mesh, joined_mesh, joined_world
from quantrun.errors import Refusal, RunFailure
from quantrun.evaluate.generate import generate_samples
from quantrun.evaluate.results import Evaluated, evaluate_candidates, evaluator_of, with_mix
from quantrun.evaluate.tune import Metric
from quantrun.export.publish import publish_all
from quantrun.formats.contents import Export
from quantrun.plan.plan import Plan
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.process.compute import rank_settings
from quantrun.process.host import peak_host_memory
from quantrun.process.logs import logged_to, progress
from quantrun.report.gate import apply_limits, check_gate
from quantrun.report.html import save_report
from quantrun.store.files import write_json
from quantrun.store.journal import Journal
from quantrun.store.run_folder import SECONDS_BETWEEN_BEATS, Ending, Progress

log = logging.getLogger(__name__)

_FALLBACKS_SHOWN = 5


def run_rank(job: Job, device: torch.device, activity: Activity, metric: Metric | None = None) -> None:
    if (metric is None) != (job.tune.tolerable_loss is None):
        raise Refusal("tune.tolerable_loss and an eval_fn go together, in a call of quantrun.quantize.")
    started, import_bytes = time.perf_counter(), peak_host_memory()
    with ExitStack() as held:
        held.enter_context(rank_settings(device))
        with joined_world(device, job.parallel, activity) as world:
            activity.begin("preparing the job")
            activity.has_peers = world.size > 1
            with activity.timed("prepare"):
                check_same_job(job, world)
                room = free_memory(job, world)
                prepared = world.from_rank_zero(lambda: prepare(job, room.machine, world.size, room.device_bytes, held))
                check_same_files(prepared, world)
                if activity.folder:
                    activity.folder.move_to(prepared.folder)
                activity.folder = prepared.folder
                held.enter_context(logged_to(prepared.plan.output.logs / f"rank{world.rank}.log", world.rank == 0))
                _announce(prepared, device)
            with joined_mesh(world, prepared.proposal.layout) as mesh, ExitStack() as evaluating:
                activity.calibrating = True
                runs_experts = _runs_experts(prepared.plan)
                kernels = try_kernels(prepared.plan.candidates, runs_experts, prepared.compute_dtype, world, activity)
                evaluator = evaluator_of(prepared, mesh, activity, room.boundary_budget, evaluating)
                work = _calibrate(prepared, mesh, activity, room.boundary_budget, evaluator)
                assessment = evaluate_candidates(prepared.plan, evaluator, metric) if evaluator else Evaluated()
                activity.calibrating = False
                solved = world.share(work.records)
                activity.seconds["total"] = time.perf_counter() - started
                ranks = world.share(rank_entry(mesh, work, kernels, activity, import_bytes))
            activity.has_peers = False
        # The groups are gone, so no rank waits on the export and none can time out during it.
        if world.rank != 0:
            return
        activity.begin("writing the report")
        if assessment.mix is not None:
            prepared = replace(prepared, plan=with_mix(prepared.plan, assessment.mix))
        prepared.plan.source.check_unchanged()
        if changed := changed_data(prepared.data_digests, prepared.plan.job):
            raise RunFailure(
                f"the data changed while the job ran: {changed} is not what it began with. Put that back to continue, "
                "or pass --overwrite to start again."
            )
        records = {name: record for of_rank in solved for name, record in of_rank.items()}
        report, output = build_report(prepared, assessment, ranks, work.windows, records), prepared.plan.output
        _warn_of_fallbacks(report)
        apply_limits(report, report["algorithms"], job.evaluation.accept)
        save_report(report, output, is_finished=False)
        check_gate(report, report["algorithms"], output)
        if job.output.export:
            _export(prepared.plan, report, activity)
        if job.output.generate_sample:
            report["sample"] = generate_samples(prepared.plan, prepared.samples, device, activity)
        activity.seconds["total"] = time.perf_counter() - started
        report["ranks"][0] = rank_entry(mesh, work, kernels, activity, import_bytes)
        with activity.last_word:
            save_report(report, output, is_finished=job.output.export)
            if not job.output.export:
                log.info("Calibrated. 'quantrun export' on %s writes the checkpoints.", output.root)
            log.info("Report: %s", output.page)
            prepared.folder.note_ending(Ending(0, ""))


def _runs_experts(plan: Plan) -> bool:
    runs_the_model = plan.needs_data or plan.evaluated_samples > 0 or plan.job.output.generate_sample
    return runs_the_model and plan.source.architecture.experts > 0


def _calibrate(
    prepared: Prepared, mesh: Mesh, activity: Activity, boundary_budget: int, rider: SourcePass | None
) -> RankWork:
    layers, is_first = prepared.plan.source.architecture.layers, mesh.world.rank == 0
    noted_at, noted_layers = 0.0, -1
    with progress("Quantizing", layers, is_first) as advance, heap.kept_level(mesh.device):

        def on_progress(layers_done: int, position: float) -> None:
            nonlocal noted_at, noted_layers
            remaining, now = advance(position), time.time()
            if is_first and (layers_done != noted_layers or now - noted_at >= SECONDS_BETWEEN_BEATS):
                noted_at, noted_layers = now, layers_done
                prepared.folder.note_progress(Progress(layers_done, layers, remaining and now + remaining))

        work = Calibration(prepared, mesh, activity, on_progress, rider).run(boundary_budget)
        on_progress(layers, layers)
    return work


def _announce(prepared: Prepared, device: torch.device) -> None:
    plan, samples = prepared.plan, prepared.samples
    algorithms = ", ".join(candidate.name for candidate in plan.candidates[: 1 if plan.ladder else None])
    log.info(
        "Quantizing %s with %s on %s (%s).",
        plan.job.model.source,
        algorithms,
        device.type.upper(),
        prepared.proposal.layout,
    )
    for note in plan.notes:
        log.info("%s", note)
    if plan.needs_data:
        log.info(
            "Samples: %d (%d tokens). Layers: %d, loaded up to %d at a time and computed in %s.",
            len(samples.sequences),
            samples.tokens,
            plan.source.architecture.layers,
            prepared.proposal.window,
            prepared.compute_dtype,
        )
    for warning in prepared.warnings:
        log.warning("%s", warning)


def _export(plan: Plan, report: dict[str, Any], activity: Activity) -> None:
    """The draft lets `quantrun export` finish the job, should this be stopped."""
    output = plan.output
    exports = [Export(plan.source, Journal(output.journal), target, plan.job.output) for target in plan.targets]
    write_json(output.report_draft, report)
    for entry in publish_all(exports, output, report, activity):
        report["checkpoints"].append(entry)
        write_json(output.report_draft, report)


def _warn_of_fallbacks(report: dict[str, Any]) -> None:
    entries = [*report["layers"], *report["kv_cache"]]
    fallbacks = [f"{entry['name']} ({entry['algorithm']}): {text}" for entry in entries for text in entry["fallbacks"]]
    for fallback in fallbacks[:_FALLBACKS_SHOWN]:
        log.warning("%s.", fallback)
    if len(fallbacks) > _FALLBACKS_SHOWN:
        log.warning("%d more fallbacks are listed in the report.", len(fallbacks) - _FALLBACKS_SHOWN)
