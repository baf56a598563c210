"""A job from start to end, as each rank runs it."""

import logging
import time
from contextlib import ExitStack
from typing import Any

import torch

from quantrun.activity import Activity
from quantrun.atomic import write_json
from quantrun.engine.collectives import Mesh, World, joined_world
from quantrun.exporters.contents import Export
from quantrun.job import Job
from quantrun.journal import Journal
from quantrun.planning.host import free_host_memory, peak_host_memory
from quantrun.planning.plan import Plan
from quantrun.run.calibration import Calibration
from quantrun.run.exporting import announce, publish, staging_of
from quantrun.run.logs import logged_to
from quantrun.run.preparation import Prepared, prepare
from quantrun.run.progress import progress
from quantrun.run.report import build_report, rank_entry

log = logging.getLogger(__name__)

# Of a rank's free host memory. Windows take at most 70%, which matters when they are on CPU too.
_BOUNDARY_SHARE = 0.25
_FALLBACKS_SHOWN = 5


def run_rank(job: Job, device: torch.device, activity: Activity) -> None:
    started, import_bytes = time.perf_counter(), peak_host_memory()
    with ExitStack() as held:
        with joined_world(device, job.parallel.timeout_minutes) as world:
            activity.begin("preparing the job")
            with activity.timed("prepare"):
                host_bytes, device_bytes = _free_memory(world)
                prepared = world.from_rank_zero(lambda: prepare(job, world.size, device.type, device_bytes, held))
                held.enter_context(logged_to(prepared.plan.output.logs / f"rank{world.rank}.log", world.rank == 0))
                _announce(prepared, device)
                mesh = Mesh(world, prepared.layout)

            budget = job.engine.boundary_memory
            with progress("Quantizing", prepared.plan.source.architecture.layers, world.rank == 0) as advance:
                calibration = Calibration(prepared, mesh, activity, advance)
                work = calibration.run(int(host_bytes * _BOUNDARY_SHARE) if budget is None else budget)
                activity.begin("waiting for the other ranks")
                solved = world.share(work.records)
            activity.seconds["total"] = time.perf_counter() - started
            ranks = world.share(rank_entry(mesh, work, activity, import_bytes))
            mesh.close()
        # The groups are gone, so no rank waits on the export and none can time out during it.
        if world.rank != 0:
            return
        records = {name: record for of_rank in solved for name, record in of_rank.items()}
        report, output = build_report(prepared, ranks, records), prepared.plan.output
        _warn_of_fallbacks(report)
        _export(prepared.plan, report, activity)
        activity.seconds["total"] = time.perf_counter() - started
        report["ranks"][0] = rank_entry(mesh, work, activity, import_bytes)
        output.finish(report)
        log.info("Report: %s", output.report)


def _free_memory(world: World) -> tuple[int, int]:
    """This rank's share of its host's free memory, and the least that any rank's device has."""
    host_bytes = free_host_memory() // world.ranks_on_this_host()
    device_bytes = torch.cuda.mem_get_info(world.device)[0] if world.device.type == "cuda" else host_bytes
    return host_bytes, min(world.share(device_bytes))


def _announce(prepared: Prepared, device: torch.device) -> None:
    plan, samples = prepared.plan, prepared.samples
    algorithms = ", ".join(candidate.name for candidate in plan.candidates)
    log.info(
        "Quantizing %s with %s on %s (%s).", plan.job.model.source, algorithms, device.type.upper(), prepared.layout
    )
    for note in plan.notes:
        log.info("%s", note)
    if plan.needs_data:
        log.info(
            "Samples: %d (%d tokens). Layers: %d, loaded %d at a time and computed in %s.",
            len(samples.sequences),
            samples.tokens,
            plan.source.architecture.layers,
            len(prepared.windows[0].layers),
            prepared.compute_dtype,
        )
    for warning in prepared.warnings:
        log.warning("%s", warning)


def _export(plan: Plan, report: dict[str, Any], activity: Activity) -> None:
    """The draft lets `quantrun export` finish the job, should this be stopped."""
    output = plan.output
    for target in plan.targets:
        write_json(output.report_draft, report)
        export = Export(plan.source, Journal(output.journal), target, plan.job.output)
        staging = staging_of(export, output)
        entry = staging.published() or publish(export, staging, report, activity)
        report["checkpoints"].append(entry)
        announce(entry)


def _warn_of_fallbacks(report: dict[str, Any]) -> None:
    entries = [*report["layers"], *report["kv_cache"]]
    fallbacks = [f"{entry['name']} ({entry['algorithm']}): {text}" for entry in entries for text in entry["fallbacks"]]
    for fallback in fallbacks[:_FALLBACKS_SHOWN]:
        log.warning("%s.", fallback)
    if len(fallbacks) > _FALLBACKS_SHOWN:
        log.warning("%d more fallbacks are listed in the report.", len(fallbacks) - _FALLBACKS_SHOWN)
