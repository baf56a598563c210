"""One rank's calibration loop, and the pacing of its windows and saves.

The loop takes a window of layers at a time, until the journal holds every layer of every candidate.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field

import torch

from quantrun.calibrate.collect import deal
from quantrun.calibrate.prepare import Prepared
from quantrun.calibrate.resume import Saver, survey_journal
from quantrun.calibrate.solve import CandidateSolver, ExpertInput, ExpertRanges, Smoothings, common_ranges
from quantrun.calibrate.window import Keep, Measured, Needs, SourcePass, WindowEngine
from quantrun.config.job import ParallelSection
from quantrun.data.samples import dp_batches
from quantrun.distributed.collectives import Mesh
from quantrun.distributed.layout import Window, describe_layers, split_window
from quantrun.errors import Stopped
from quantrun.forward.transfers import BoundaryStore
from quantrun.models.weights import WeightReader
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import KV_CACHE, GroupId
from quantrun.quant.statistics import InputStatistics
from quantrun.quant.tensors import LinearRecord
from quantrun.store.journal import Journal

# The part of a window's time that its forward passes take, roughly. It only shapes the ETA.
_FORWARD_FRACTION = 0.8
# Safety factors on a window's expected time: for the planner's estimate, and for once a window has been timed.
_MARGIN_OF_ESTIMATE = 10
_MARGIN_OF_MEASUREMENT = 1.25

# For each journal entry that is still to be made, the solvers of the candidates that lack it.
Tasks = dict[GroupId, list[CandidateSolver]]


@dataclass
class RankWork:
    """What one rank did."""

    windows: list[Window] = field(default_factory=list)
    layers: list[int] = field(default_factory=list)
    tokens: int = 0
    groups_solved: int = 0
    groups_reused: int = 0
    spilled_bytes: int = 0
    # The records of what this rank solved or found in the journal, by (candidate, layer, path).
    records: dict[tuple[str, int, str], LinearRecord] = field(default_factory=dict)


class Calibration:
    """Measures and solves whatever the journal lacks. Every rank makes one, and all run it together."""

    def __init__(
        self,
        prepared: Prepared,
        mesh: Mesh,
        activity: Activity,
        on_progress: Callable[[int, float], None],
        source_pass: SourcePass | None,
    ) -> None:
        """`on_progress` gets the number of layers in the journal, and a fractional position in the current window."""
        self._prepared, self._mesh, self._activity, self._on_progress = prepared, mesh, activity, on_progress
        self._plan, self._source_pass = prepared.plan, source_pass
        self._reader = WeightReader(self._plan.source)
        self._architecture = self._plan.source.architecture
        self._journal = Journal(self._plan.output.journal)
        self._solvers = [CandidateSolver(candidate, self._reader, mesh.device) for candidate in self._plan.candidates]
        self._work = RankWork()
        self._layers_done = 0

    def run(self, boundary_budget: int) -> RankWork:
        """Fill the journal and return what this rank did. If any rank is told to stop, all save and raise Stopped.

        `boundary_budget` is the bytes of host memory that this rank may fill with activations between windows.
        """
        self._check_tensors_outside_layers()
        tasks, layers = self._missing_entries(), self._architecture.layers
        self._layers_done = min((group.layer for group in tasks), default=layers)
        measured_layers = [group.layer for group in _needs(tasks)]
        if not measured_layers:
            self._take_windows(tasks, range(self._layers_done, layers), None, range(0))
            return self._work
        with ExitStack() as held:
            engine = self._engine(boundary_budget, held)
            saver = Saver(self._journal.activations, engine.stream, self._mesh.world, self._activity)
            with self._activity.timed("load"):
                saver.start(self._layers_done)
            first = engine.stream.layer
            try:
                self._take_windows(tasks, range(first, layers), (engine, saver), range(first, max(measured_layers) + 1))
            except Stopped:
                saver.save()
                raise Stopped(
                    f"the job was stopped with {self._layers_done} of {layers} layers saved. Run it again to continue."
                ) from None
            saver.discard()
            self._work.spilled_bytes = engine.stream.store.spilled_bytes
        return self._work

    def _engine(self, boundary_budget: int, held: ExitStack) -> WindowEngine:
        prepared, mesh, job = self._prepared, self._mesh, self._plan.job
        batches = dp_batches(
            prepared.samples,
            job.data.batch_size,
            mesh.position.dp_rank,
            mesh.layout.dp,
            self._architecture.traits.batching,
        )
        self._work.tokens = sum(len(ids) for batch in batches for ids in batch.values())
        store = held.enter_context(closing(BoundaryStore(boundary_budget, self._plan.spill_dir)))
        with self._activity.timed("load"):
            pictures, dtype, trust = prepared.samples.pictures, prepared.compute_dtype, job.model.trust_remote_code
            return WindowEngine(
                self._reader, mesh, batches, pictures, store, dtype, self._activity, trust, self._source_pass
            )

    def _take_windows(
        self, tasks: Tasks, remaining: range, forward: tuple[WindowEngine, Saver] | None, run_layers: range
    ) -> None:
        """Quantize the `remaining` layers window by window, and save the activations when the pacer says so.

        The samples pass through `run_layers` only. Later layers need no data.
        """
        job, proposal, world = self._plan.job, self._prepared.proposal, self._mesh.world
        parallel = job.parallel.model_copy(update={"pp": proposal.layout.pp})
        pacer = Pacer(proposal.window, parallel, job.engine.save_seconds, proposal.seconds_per_depth)
        while remaining:
            window, started = pacer.window(remaining), time.monotonic()
            remaining, goes_on = remaining[len(window.layers) :], window.layers.stop in run_layers
            window_tasks = {group: solvers for group, solvers in tasks.items() if group.layer in window.layers}
            engine = forward[0] if forward and window.layers.start in run_layers else None
            self._quantize_window(engine, window, window_tasks, goes_on)
            self._work.windows.append(window)
            self._layers_done = max(self._layers_done, window.layers.stop)
            self._on_progress(self._layers_done, window.layers.stop)
            is_typical = len({group.layer for group in window_tasks}) == len(window.layers)
            pacer.passed(window, max(world.all_gather(time.monotonic() - started)), is_typical)
            if forward and goes_on and pacer.must_save_before(pacer.window(remaining)):
                forward[1].save()
                pacer.saved()

    def _quantize_window(self, engine: WindowEngine | None, window: Window, tasks: Tasks, goes_on: bool) -> None:
        """Measure a window's inputs, solve this rank's groups, and advance the activations if the samples go on.

        `engine` is None if nothing in this window needs data.
        """
        forward_fraction, activity = _FORWARD_FRACTION if engine else 0, self._activity

        def report(done: float) -> None:
            self._on_progress(self._layers_done, window.layers.start + done * len(window.layers))

        report(0)
        stages = [position.pp_rank for position in self._mesh.positions]
        ranks = deal({group: self._cost(group, solvers) for group, solvers in tasks.items()}, stages, window.stage_of)
        local_tasks = {group: tasks[group] for group, rank in ranks.items() if rank == self._mesh.world.rank}
        propagates = goes_on and self._plan.job.quantization.propagate
        measured = Measured()
        if engine:
            keep: Keep = "layers" if propagates else "output" if goes_on else None
            measured = engine.measure(window, _needs(tasks), ranks, lambda done: report(done * forward_fraction), keep)
            self._work.layers += window.stages[self._mesh.position.pp_rank]
        with activity.timed("solve"), torch.inference_mode():
            smoothings, unsolved = self._choose_smoothings(tasks, local_tasks, measured), dict(local_tasks)
            ranges = self._expert_ranges(local_tasks, measured, smoothings)
            for number, group in enumerate(local_tasks):
                if activity.stop.is_set():
                    break
                report(forward_fraction + (1 - forward_fraction) * number / len(local_tasks))
                self._solve(group, unsolved.pop(group), measured, smoothings, ranges)
                heap.return_freed_tensors()
        activity.begin(f"waiting for the others to solve {describe_layers(window.layers)}")
        if self._mesh.world.any(bool(unsolved)):
            raise Stopped
        if engine and propagates:
            engine.propagate(window, self._decoded_tensors(window.layers.start, ranks))
        if engine and goes_on:
            with activity.timed("forward"):
                engine.stream.move_on(window.layers.stop)

    def _cost(self, group: GroupId, solvers: list[CandidateSolver]) -> int:
        """Estimate the relative work of solving a group, by which groups are balanced over the ranks."""
        if group.group == KV_CACHE:
            return 1
        outputs, inputs = self._architecture.group(group).shape
        return sum(outputs * inputs * (inputs if s.candidate.recipes[group].needs_hessian else 1) for s in solvers)

    def _choose_smoothings(self, tasks: Tasks, local_tasks: Tasks, measured: Measured) -> dict[str, Smoothings]:
        """Choose the smoothing of this rank's groups, and return those of all ranks by candidate.

        Every rank needs all of them, since each changes a neighbouring group that another rank may solve.
        """
        chosen: dict[tuple[str, GroupId], torch.Tensor] = {}
        for group, solvers in local_tasks.items():
            if smoothing := [solver for solver in solvers if solver.smooths(group)]:
                self._activity.begin(f"smoothing {self._describe(group)}")
                statistics = measured.inputs[group].assemble()
                chosen |= {(s.candidate.name, group): s.smoothing(group, statistics).cpu() for s in smoothing}
                del statistics
        smoothings: dict[str, Smoothings] = {solver.candidate.name: {} for solver in self._solvers}
        if any(solver.smooths(group) for group, solvers in tasks.items() for solver in solvers):
            for of_rank in self._mesh.world.all_gather(chosen):
                for (name, group), vector in of_rank.items():
                    smoothings[name][group] = vector
        return smoothings

    def _expert_ranges(self, local_tasks: Tasks, measured: Measured, smoothings: dict[str, Smoothings]) -> ExpertRanges:
        """Return the common input range of each layer's experts, where the scheme has a static input scale."""
        if not self._architecture.experts:
            return {}
        found = []
        for group, merged in measured.inputs.items():
            linears = self._architecture.group(group)
            for solver in local_tasks[group] if linears.expert is not None else ():
                if solver.candidate.recipes[group].scheme.has_input_scale:
                    name, maxima = solver.candidate.name, merged.channel_max.cpu()
                    smoothed = maxima / smoothings[name].get(group, 1)
                    found.append(ExpertInput(name, group, linears.split, float(maxima.max()), float(smoothed.max())))
        return common_ranges(found, smoothings, self._mesh.world)

    def _solve(
        self,
        group: GroupId,
        solvers: list[CandidateSolver],
        measured: Measured,
        smoothings: dict[str, Smoothings],
        ranges: ExpertRanges,
    ) -> None:
        self._activity.begin(f"solving {self._describe(group)}")
        statistics: InputStatistics | None = measured.inputs.pop(group).assemble() if group in measured.inputs else None
        for solver in solvers:
            name = solver.candidate.name
            if group.group == KV_CACHE:
                solved = solver.cache_scales(group.layer, measured.caches[group.layer], smoothings[name])
            else:
                solved = solver.solve(group, statistics, smoothings[name], ranges.get((name, group)))
            self._journal.write(name, group, solved)
            self._keep_records(name, group.layer, solved.records)
            self._work.groups_solved += 1

    def _decoded_tensors(self, layer: int, ranks: dict[GroupId, int]) -> dict[str, torch.Tensor]:
        """Read back this rank's groups of a layer from the journal, decoded as they will be served.

        A rank reads what it wrote itself, since such a file is sure to be visible to it.
        """
        (candidate,) = self._plan.candidates
        tensors: dict[str, torch.Tensor] = {}
        for group in candidate.recipes:
            if group.layer == layer and ranks.get(group, 0) == self._mesh.world.rank:
                solved = self._journal.read(candidate.name, group)
                tensors |= solved.tensors
                tensors |= {
                    f"{path}.weight": linear.to(self._mesh.device).decode() for path, linear in solved.linears.items()
                }
        return tensors

    def _describe(self, group: GroupId) -> str:
        parts = ["the KV cache"] if group.group == KV_CACHE else self._architecture.group(group).linears
        return f"{', '.join(parts)} of layer {group.layer}"

    def _keep_records(self, candidate: str, layer: int, records: dict[str, LinearRecord]) -> None:
        self._work.records |= {(candidate, layer, path): record for path, record in records.items()}

    def _check_tensors_outside_layers(self) -> None:
        """Read every tensor outside the layers once, which fails on NaN or infinity.

        Calibration never runs the head, so a NaN in it would otherwise show only after all layers are solved.
        """
        world = self._mesh.world
        names = sorted(name for name in self._plan.source.tensors if not self._architecture.place_of(name))
        for name in names[world.rank :: world.size]:
            self._activity.begin(f"checking {name}")
            for _ in self._reader.row_chunks(name):
                pass

    def _missing_entries(self) -> Tasks:
        self._activity.begin("reading the journal")
        survey = survey_journal(
            self._journal, self._plan.candidates, self._architecture.cached_layers, self._mesh.world
        )
        for (name, group), records in survey.found.items():
            self._keep_records(name, group.layer, records)
        self._work.groups_reused = len(survey.found)
        return {
            group: [solver for solver in self._solvers if solver.candidate.name in names]
            for group, names in survey.missing.items()
        }


def _needs(tasks: Tasks) -> Needs:
    """Return the entries that need statistics, and for each whether those include the Hessian."""
    needs = {}
    for group, solvers in tasks.items():
        recipes = [solver.candidate.recipes[group] for solver in solvers if group.group != KV_CACHE]
        if group.group == KV_CACHE or any(recipe.needs_data for recipe in recipes):
            needs[group] = any(recipe.needs_hessian for recipe in recipes)
    return needs


class Pacer:
    """Sizes the windows and times the saves, so that about `save_seconds` of work at most is unsaved.

    Every rank has one and tells it the same times, so all take the same windows.
    """

    def __init__(self, window: int, parallel: ParallelSection, save_seconds: float, estimate: float) -> None:
        """`estimate` is the planner's figure for the seconds that one more layer per stage adds to a window."""
        self._window, self._parallel, self._save_seconds = window, parallel, save_seconds
        self._seconds_per_depth, self._is_measured = _MARGIN_OF_ESTIMATE * estimate, False
        self._unsaved_seconds = 0.0

    def window(self, remaining: range) -> Window:
        """Return the next window, made shorter if a full one is expected to take longer than `save_seconds`."""
        full = split_window(range(self._window), self._window, self._parallel)
        size = self._window
        if self._expected(full) > self._save_seconds:
            size = min(size, (self._parallel.pp or 1) * max(1, int(self._save_seconds / self._seconds_per_depth)))
        return split_window(remaining[:size], self._window, self._parallel)

    def passed(self, window: Window, seconds: float, is_typical: bool) -> None:
        """Record how long a window took.

        One that is only replayed, or partly left unquantized, is not typical: it is faster than those to come.
        """
        self._unsaved_seconds += seconds
        pace = _MARGIN_OF_MEASUREMENT * seconds / max(map(len, window.stages))
        self._seconds_per_depth = pace if is_typical and not self._is_measured else max(pace, self._seconds_per_depth)
        self._is_measured |= is_typical

    def must_save_before(self, window: Window) -> bool:
        return self._unsaved_seconds + self._expected(window) > self._save_seconds

    def saved(self) -> None:
        self._unsaved_seconds = 0

    def _expected(self, window: Window) -> float:
        return self._seconds_per_depth * max(map(len, window.stages))
