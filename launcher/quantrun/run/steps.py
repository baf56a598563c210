"""A job from start to end, as each rank runs it."""

import logging
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from quantrun.activity import Activity
from quantrun.algorithms import Candidate
from quantrun.atomic import write_json
from quantrun.engine.collectives import Mesh, World, joined_world
from quantrun.exporters.hf import export_hf
from quantrun.job import Job
from quantrun.journal import Journal
from quantrun.planning.host import free_host_memory, peak_host_memory
from quantrun.planning.memory import describe_bytes
from quantrun.planning.plan import Plan, checkpoint_names
from quantrun.run.calibration import Calibration
from quantrun.run.logs import rank_log
from quantrun.run.preparation import Prepared, prepare
from quantrun.run.progress import progress
from quantrun.run.report import build_report, checkpoint_entry, rank_entry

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
                held.enter_context(rank_log(prepared.plan.output.logs, world.rank))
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
        with activity.timed("export"):
            checkpoints = [_export(prepared.plan, candidate, activity) for candidate in prepared.plan.candidates]
        activity.seconds["total"] = time.perf_counter() - started
        ranks[0] = rank_entry(mesh, work, activity, import_bytes)
        records = {name: record for of_rank in solved for name, record in of_rank.items()}
        output = prepared.plan.output
        report = build_report(prepared, ranks, records, checkpoints)
        write_json(output.report, report)
        output.discard_replaced()
        _summarize(report, output.report)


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


def _export(plan: Plan, candidate: Candidate, activity: Activity) -> dict[str, Any]:
    output, name = plan.output, checkpoint_names(plan.candidates)[candidate.name]
    activity.begin(f"exporting {name}")
    with output.publishing(name) as folder, progress(f"Exporting {name}", 1, shown=True) as advance:
        journal = Journal(output.journal)
        accounting = export_hf(folder, plan.source, journal, candidate, plan.job.output.shard_size, advance)
    return checkpoint_entry(output.root / name, candidate.name, plan.source, accounting)


def _summarize(report: dict[str, Any], path: Path) -> None:
    entries = [*report["layers"], *report["kv_cache"]]
    fallbacks = [f"{entry['name']} ({entry['algorithm']}): {text}" for entry in entries for text in entry["fallbacks"]]
    for fallback in fallbacks[:_FALLBACKS_SHOWN]:
        log.warning("%s.", fallback)
    if len(fallbacks) > _FALLBACKS_SHOWN:
        log.warning("%d more fallbacks are listed in the report.", len(fallbacks) - _FALLBACKS_SHOWN)
    for checkpoint in report["checkpoints"]:
        sizes = describe_bytes(checkpoint["weight_bytes"]), describe_bytes(checkpoint["source_weight_bytes"])
        log.info("Wrote %s (%s, from %s).", checkpoint["path"], *sizes)
    log.info("Report: %s", path)
