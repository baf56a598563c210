"""Calibrating and solving on one rank, until the journal holds every layer."""

import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import torch

from quantrun.activity import Activity
from quantrun.data.samples import replica_batches
from quantrun.engine.boundary import BoundaryStore
from quantrun.engine.collectives import Mesh
from quantrun.engine.windows import WindowEngine
from quantrun.journal import GroupId, Journal
from quantrun.planning.layout import Window
from quantrun.quantized import LinearRecord
from quantrun.run.preparation import Prepared
from quantrun.solvers.solve import solve_group
from quantrun.solvers.statistics import InputStatistics
from quantrun.sources.weights import WeightReader, torch_dtype

log = logging.getLogger(__name__)

# The part of a window's time that its forward passes take, roughly. It only shapes the ETA.
_FORWARD_SHARE = 0.75


@dataclass
class RankWork:
    """What one rank did."""

    layers: list[int] = field(default_factory=list)
    tokens: int = 0
    groups_solved: int = 0
    groups_reused: int = 0
    spilled_bytes: int = 0
    # Of the linears that this rank solved, or found in the journal.
    records: dict[str, LinearRecord] = field(default_factory=dict)


class Calibration:
    def __init__(
        self, prepared: Prepared, mesh: Mesh, activity: Activity, on_progress: Callable[[float], None]
    ) -> None:
        """`on_progress` gets the number of layers done, with fractions."""
        self._prepared, self._mesh, self._activity, self._on_progress = prepared, mesh, activity, on_progress
        self._plan = prepared.plan
        self._reader = WeightReader(self._plan.source)
        self._family = self._plan.source.architecture.family
        self._journal = Journal(self._plan.output.journal)
        self._candidate = self._plan.job.quantization.algorithm
        self._work = RankWork()

    def run(self, boundary_budget: int) -> RankWork:
        prepared, mesh, job = self._prepared, self._mesh, self._plan.job
        self._check_tensors_outside_layers()
        missing = self._missing_groups()
        last_layer = max((group.layer for group in missing), default=-1)
        windows = [window for window in prepared.windows if window.layers.start <= last_layer]
        if not windows:
            return self._work
        batches = replica_batches(prepared.samples, job.data.batch_size, mesh.position.replica, mesh.layout.dp)
        self._work.tokens = sum(len(ids) for batch in batches for ids in batch)
        spill_dir = Path(job.engine.spill_dir or self._plan.output.work)
        with closing(BoundaryStore(boundary_budget, spill_dir)) as store:
            with self._activity.timed("load"):
                engine = WindowEngine(
                    self._reader,
                    mesh,
                    batches,
                    store,
                    prepared.compute_dtype,
                    self._plan.recipe.needs_gram,
                    self._activity,
                )
            for window in windows:
                wanted = {group for group in missing if group.layer in window.layers}
                self._quantize_window(engine, window, wanted, is_last=window is windows[-1])
        self._work.spilled_bytes = store.spilled_bytes
        return self._work

    def _quantize_window(self, engine: WindowEngine, window: Window, wanted: set[GroupId], is_last: bool) -> None:
        def report(done: float) -> None:
            self._on_progress(window.layers.start + done * len(window.layers))

        count, dealt = engine.measure(window, wanted, lambda done: report(done * _FORWARD_SHARE), not is_last)
        with self._activity.timed("solve"):
            for number in range(count):
                report(_FORWARD_SHARE + (1 - _FORWARD_SHARE) * number / count)
                # Not a loop variable, which would keep the last H alive while the next is assembled.
                self._solve(*next(dealt))
        self._work.layers += window.stages[self._mesh.position.stage]
        report(1)

    def _solve(self, group_id: GroupId, statistics: InputStatistics) -> None:
        paths = next(group.linears for group in self._family.groups if group.name == group_id.group)
        self._activity.begin(f"solving {', '.join(paths)} of layer {group_id.layer}")
        weights = {
            path: self._reader.read(self._family.module_name(group_id.layer, f"{path}.weight")).to(self._mesh.device)
            for path in paths
        }
        with torch.inference_mode():
            solved = solve_group(weights, statistics, self._plan.recipe, torch_dtype(self._plan.source.dtype))
            self._journal.write(self._candidate, group_id, solved)
        self._keep_records(group_id, solved.records)
        self._work.groups_solved += 1

    def _keep_records(self, group_id: GroupId, records: dict[str, LinearRecord]) -> None:
        for path, record in records.items():
            self._work.records[self._family.module_name(group_id.layer, path)] = record

    def _check_tensors_outside_layers(self) -> None:
        """The head is never run, so a NaN in it would otherwise show only in the export."""
        world = self._mesh.world
        names = sorted(name for name in self._plan.source.tensors if not name.startswith(f"{self._family.layers}."))
        for name in names[world.rank :: world.size]:
            self._activity.begin(f"checking {name}")
            for _ in self._reader.row_chunks(name):
                pass

    def _missing_groups(self) -> list[GroupId]:
        """Those without an intact journal entry. The ranks share the reading."""
        self._activity.begin("reading the journal")
        world, layers = self._mesh.world, self._plan.source.architecture.layers
        groups = [GroupId(layer, group.name) for layer in range(layers) for group in self._family.groups]
        own_missing = []
        for group in groups[world.rank :: world.size]:
            if solved := self._journal.find(self._candidate, group):
                self._keep_records(group, solved.records)
                self._work.groups_reused += 1
            else:
                own_missing.append(group)
        missing = [group for found in world.share(own_missing) for group in found]
        if len(missing) < len(groups):
            log.info("Continuing: the journal holds %d of %d groups.", len(groups) - len(missing), len(groups))
        return missing
