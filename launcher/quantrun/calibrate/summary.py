"""The report's entries on the calibration: what each rank did, and how each linear came out."""

import platform
import socket
from dataclasses import asdict
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch

from quantrun import __version__
from quantrun.calibrate.loop import RankWork
from quantrun.calibrate.preflight import Kernel
from quantrun.calibrate.prepare import Prepared
from quantrun.config.values import VERSIONS
from quantrun.distributed.collectives import Mesh
from quantrun.distributed.layout import Window
from quantrun.evaluate.results import Evaluated
from quantrun.process.activity import Activity
from quantrun.process.host import peak_host_memory
from quantrun.quant.algorithms import KV_CACHE, GroupId
from quantrun.quant.tensors import LinearRecord

_LIBRARIES = ("torch", "megatron-core", "transformers", "compressed-tensors", "safetensors", "triton")


def _installed_version(library: str) -> str | None:
    """None for one that is absent, or that runs from a source tree. A job needs only some of them."""
    try:
        return version(library)
    except PackageNotFoundError:
        return None


def rank_entry(
    mesh: Mesh, work: RankWork, kernels: dict[str, Kernel], activity: Activity, import_bytes: int
) -> dict[str, Any]:
    on_gpu = mesh.device.type == "cuda"
    return {
        "rank": mesh.world.rank,
        "host": socket.gethostname(),
        "device": torch.cuda.get_device_name(mesh.device) if on_gpu else "cpu",
        "threads": torch.get_num_threads(),
        "tp_rank": mesh.position.shard,
        "pp_rank": mesh.position.stage,
        "dp_rank": mesh.position.replica,
        "kernels": {task: kernel._asdict() for task, kernel in kernels.items()},
        "layers": work.layers,
        "tokens": work.tokens,
        "groups_solved": work.groups_solved,
        "groups_reused": work.groups_reused,
        "seconds": {phase: round(seconds, 3) for phase, seconds in activity.seconds.items()},
        "peak_memory_bytes": peak_host_memory(),
        "import_memory_bytes": import_bytes,
        "peak_gpu_memory_bytes": torch.cuda.max_memory_allocated(mesh.device) if on_gpu else None,
        "spilled_bytes": work.spilled_bytes,
    }


def build_report(
    prepared: Prepared,
    assessment: Evaluated,
    ranks: list[dict[str, Any]],
    windows: list[Window],
    records: dict[tuple[str, int, str], LinearRecord],
) -> dict[str, Any]:
    plan, samples = prepared.plan, prepared.samples
    family = plan.source.architecture.family
    layers, caches, routed = [], [], dict[int, dict[int, int]]()
    sources = plan.ladder.sources(assessment.mix or {}) if plan.ladder else {}
    for candidate in plan.candidates:
        for (name, layer, path), record in sorted(records.items(), key=lambda item: item[0][1:]):
            group = family.group_of(path)
            if name != sources.get(GroupId(layer, group.name if group else KV_CACHE), candidate.name):
                continue
            entry = {"name": family.module_name(layer, path), "algorithm": candidate.name}
            if group:
                recipe = candidate.recipes[GroupId(layer, group.name)]
                layers.append(
                    {
                        **entry,
                        "layer": layer,
                        "linear": path,
                        "format": str(recipe.scheme),
                        "method": recipe.method,
                        **asdict(record),
                    }
                )
                if group.expert is not None and recipe.needs_data:
                    routed.setdefault(layer, {})[group.expert] = record.tokens
            else:
                caches.append({**entry, "tokens": record.tokens, "fallbacks": record.fallbacks})
    return {
        "version": VERSIONS["report"],
        "job": plan.job.model_dump(mode="json"),
        "versions": {
            "quantrun": __version__,
            "python": platform.python_version(),
            **{library: _installed_version(library) for library in _LIBRARIES},
        },
        "layout": asdict(prepared.proposal.layout),
        "windows": [[list(stage) for stage in window.stages] for window in windows],
        "compute_dtype": prepared.compute_dtype,
        "data": samples.summary(),
        "notes": plan.notes,
        "warnings": prepared.warnings,
        "source_weight_bytes": sum(file.stat().st_size for file in plan.source.weight_files),
        "algorithms": [candidate.name for candidate in plan.candidates],
        "evaluation": assessment.evaluation,
        "tuning": assessment.tuning,
        "checkpoints": [],
        "sample": None,
        "ranks": ranks,
        "layers": layers,
        "kv_cache": caches,
        "experts": [{"layer": layer, "tokens": [own[n] for n in sorted(own)]} for layer, own in sorted(routed.items())],
    }
