"""One rank's calibration loop.

The loop takes a window of layers at a time, until the journal holds every layer of every candidate.
"""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial

from quantrun.calibrate.assign import by_expert_range, deal
from quantrun.calibrate.collect import Measured
from quantrun.calibrate.pacing import Pacer
from quantrun.calibrate.prepare import Prepared
from quantrun.calibrate.propagate import Propagation
from quantrun.calibrate.resume import Saver, survey_journal
from quantrun.calibrate.solve import CandidateSolver
from quantrun.calibrate.window import Keep, SourcePass, WindowEngine
from quantrun.calibrate.window_solver import Tasks, WindowSolver, needs_of
from quantrun.data.samples import dp_batches
from quantrun.distributed.collectives import Mesh
from quantrun.distributed.layout import Window, consecutive_ranges, even_split
from quantrun.errors import Stopped
from quantrun.forward.stream import Stream
from quantrun.forward.transfers import BoundaryStore
from quantrun.models.weights import WeightReader
from quantrun.plan.cost import HostBudget, read_ahead_bytes
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import KV_CACHE, GroupId, StreamName
from quantrun.quant.tensors import LinearRecord
from quantrun.store.journal import Journal, JournalWriter

# The part of a window's time that its forward passes take, roughly. It only shapes the ETA.
_FORWARD_FRACTION = 0.8
# With two streams, the part of the memory for activations that each takes. The rest is for those within a layer.
_STREAM_FRACTION = 0.22
# A tensor with at least this many elements, such as the embedding, is divided among the ranks for the check for NaN.
_SHARED_ELEMENTS = 2**22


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
        self._writer, self._work = JournalWriter(self._journal), RankWork()
        self._streams: dict[StreamName, Stream] = {}
        self._stores: list[BoundaryStore] = []
        self._propagation: Propagation | None = None
        # How many layers all ranks have solved, and how many of them are known to be on disk.
        self._layers_solved = self._layers_done = 0

    def run(self, budget: HostBudget) -> RankWork:
        """Fill the journal and return what this rank did. If any rank is told to stop, all save and raise Stopped."""
        self._check_tensors_outside_layers()
        tasks, layers = self._missing_entries(), self._architecture.layers
        self._layers_solved = self._layers_done = min((group.layer for group in tasks), default=layers)
        measured_layers = [group.layer for group in needs_of(tasks)]
        with ExitStack() as held:
            held.enter_context(closing(self._writer))
            depth = self._prepared.proposal.depth if measured_layers else 1
            ahead = min(budget.read_ahead, read_ahead_bytes(self._architecture, depth, self._plan.source.dtype))
            held.enter_context(self._reader.reading_ahead(ahead, self._mesh.device))
            forward, first = None, self._layers_done
            if measured_layers:
                engine = self._engine(budget.boundary, held)
                forward = engine, Saver(self._journal.activations, self._streams, self._mesh.world, self._activity)
                with self._activity.timed("load"):
                    forward[1].start(self._layers_done)
                first = engine.stream.layer
            try:
                self._take_windows(
                    tasks, range(first, layers), forward, range(first, max(measured_layers, default=-1) + 1)
                )
                if solvers := tasks.get(head := self._architecture.head_entry):
                    self._quantize_head(forward[0] if forward else None, {head: solvers})
            except Stopped:
                self._await_journal()
                self._on_progress(self._layers_done, self._layers_done)
                if forward:
                    forward[1].save()
                raise Stopped(
                    f"the job was stopped with {self._layers_done} of {layers} layers saved. Run it again to continue."
                ) from None
            self._await_journal()
            if forward:
                forward[1].discard()
                self._work.spilled_bytes = sum(store.spilled_bytes for store in self._stores)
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
        corrects = any(candidate.corrects_errors for candidate in self._plan.candidates)

        def store(fraction: float) -> BoundaryStore:
            self._stores.append(BoundaryStore(int(boundary_budget * fraction), self._plan.spill_dir))
            return held.enter_context(closing(self._stores[-1]))

        with self._activity.timed("load"):
            pictures, dtype, trust = prepared.samples.pictures, prepared.compute_dtype, job.model.trust_remote_code
            source_store = store(_STREAM_FRACTION if corrects else 1)
            engine = WindowEngine(
                self._reader, mesh, batches, pictures, source_store, dtype, self._activity, trust, self._source_pass
            )
        self._streams["source"] = engine.stream
        if corrects:
            stream = Stream(batches, pictures, engine.stage, mesh, store(_STREAM_FRACTION), trust)
            self._streams["quantized"], (solver,) = stream, self._solvers
            within_layer = store(1 - 2 * _STREAM_FRACTION)
            self._propagation = Propagation(
                engine, stream, within_layer, solver, self._journal, self._await_journal, mesh, self._activity
            )
        return engine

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
            has_next = goes_on and bool(remaining)
            following = pacer.window(remaining).stages[self._mesh.position.pp_rank] if has_next else range(0)
            self._quantize_window(engine, window, window_tasks, goes_on, following)
            self._work.windows.append(window)
            self._layers_solved = max(self._layers_solved, window.layers.stop)
            is_typical = len({group.layer for group in window_tasks}) == len(window.layers)
            pacer.passed(window, max(world.all_gather(time.monotonic() - started)), is_typical)
            if forward and has_next and pacer.must_save_before(pacer.window(remaining)):
                # A snapshot replaces the one before it, which a journal that lags behind would still need.
                self._await_journal()
                forward[1].save()
                pacer.saved()

    def _await_journal(self) -> None:
        """Wait until every rank's entries so far are on disk. Only then do their layers count as saved."""
        self._activity.begin("writing the journal")
        with self._activity.timed("journal"):
            self._writer.wait()
            self._layers_done = min(self._mesh.world.all_gather(self._layers_solved))

    def _quantize_window(
        self, engine: WindowEngine | None, window: Window, tasks: Tasks, goes_on: bool, following: range
    ) -> None:
        """Measure a window's inputs, solve this rank's groups, and advance the activations if the samples go on.

        `engine` is None if nothing in this window needs data. `following` are the layers that this rank will load next.
        """
        mesh, architecture = self._mesh, self._architecture
        costs = {group: self._cost(group, solvers) for group, solvers in tasks.items()}
        ranks = deal(costs, architecture, window, mesh.layout, mesh.positions)
        ranges = by_expert_range(tasks, self._prepared.proposal.need.expert_ranges, architecture, mesh.layout)
        passes = [{group: tasks[group] for group in entries} for entries in ranges]
        local = [{group: tasks[group] for group in entries if ranks[group] == mesh.world.rank} for entries in ranges]
        solver = WindowSolver(architecture, window.layers, mesh.world, self._activity, self._writer)

        def report(done: float) -> None:
            self._on_progress(self._layers_done, window.layers.start + done * len(window.layers))

        report(0)
        layers = window.stages[mesh.position.pp_rank]
        now, later = (engine.stage.weights_to_read(each) if engine else () for each in (layers, following))
        self._reader.expect([*now, *solver.weights_to_read(local), *later], mesh.device)
        if engine:
            engine.load(window)
            self._work.layers += layers
        if engine and self._propagation:
            with heap.reusing_freed_tensors():
                self._propagation.quantize(window, passes, ranks, solver, goes_on, report)
        else:
            self._measure_and_solve(engine, window, passes, ranks, solver, goes_on, report)
        self._count(solver)
        with self._activity.timed("forward"):
            for stream in self._streams.values() if engine and goes_on else ():
                stream.move_on(window.layers.stop)

    def _quantize_head(self, engine: WindowEngine | None, tasks: Tasks) -> None:
        """Measure the head's input once the samples have passed all layers, and solve it on rank 0."""
        world, needs = self._mesh.world, needs_of(tasks)
        measured = engine.measure_head(needs) if engine and needs else Measured()
        solver = WindowSolver(self._architecture, range(0), world, self._activity, self._writer)
        local_tasks = tasks if world.rank == 0 else {}
        if solver.needs_survey(tasks):
            solver.survey(local_tasks, measured)
            solver.share()
        solver.solve_together(local_tasks, measured)
        self._count(solver)

    def _count(self, solver: WindowSolver) -> None:
        for (name, entry), records in solver.records.items():
            self._keep_records(name, entry.layer, records)
        self._work.groups_solved += len(solver.records)

    def _measure_and_solve(
        self,
        engine: WindowEngine | None,
        window: Window,
        passes: list[Tasks],
        ranks: dict[GroupId, int],
        solver: WindowSolver,
        goes_on: bool,
        on_progress: Callable[[float], None],
    ) -> None:
        """Solve a window from the source's stream alone. `passes` are its tasks by range of experts."""
        forward_share = _FORWARD_FRACTION if engine else 0
        last_keep: Keep = "output" if goes_on else None
        local = [{group: tasks[group] for group in tasks if ranks[group] == self._mesh.world.rank} for tasks in passes]

        def report(number: int, start: float, share: float, done: float) -> None:
            """Show that in pass `number`, a step that takes this `share` of it from `start` is partly `done`."""
            on_progress((number + start + share * done) / len(passes))

        def measure(number: int, keep: Keep) -> Measured:
            if not engine:
                return Measured()
            needs = needs_of(passes[number])
            measured = engine.measure(window, needs, ranks, partial(report, number, 0, forward_share), keep)
            # By now the last window's entries have had the time to reach the disk.
            self._await_journal()
            return measured

        # With the experts in several ranges, each of the solver's two rounds needs its own passes.
        only = measure(0, last_keep) if len(passes) == 1 else None
        if any(map(solver.needs_survey, passes)):
            for number, local_tasks in enumerate(local):
                measured = only or measure(number, "layers")
                with self._activity.timed("solve"):
                    solver.survey(local_tasks, measured)
                del measured
            with self._activity.timed("solve"):
                solver.share()
        for number, local_tasks in enumerate(local):
            measured = only or measure(number, last_keep if number == len(passes) - 1 else "layers")
            solver.solve_together(local_tasks, measured, partial(report, number, forward_share, 1 - forward_share))

    def _cost(self, group: GroupId, solvers: list[CandidateSolver]) -> int:
        """Estimate the relative work of solving a group, by which groups are balanced over the ranks."""
        if group.group == KV_CACHE:
            return 1
        outputs, inputs = self._architecture.group(group).shape
        return sum(outputs * inputs * (inputs if s.candidate.recipes[group].needs_hessian else 1) for s in solvers)

    def _keep_records(self, candidate: str, layer: int, records: dict[str, LinearRecord]) -> None:
        self._work.records |= {(candidate, layer, path): record for path, record in records.items()}

    def _check_tensors_outside_layers(self) -> None:
        """Read every tensor outside the layers once, which fails on NaN or infinity.

        Calibration never runs the head, so a NaN in it would otherwise show only after all layers are solved.
        """
        world = self._mesh.world
        names = sorted(name for name in self._plan.source.tensors if not self._architecture.place_of(name))
        for number, name in enumerate(names):
            shape, rows = self._plan.source.tensors[name].shape, None
            if len(shape) > 1 and math.prod(shape) >= _SHARED_ELEMENTS:
                rows = consecutive_ranges(even_split(shape[0], world.size))[world.rank]
            elif number % world.size != world.rank:
                continue
            self._activity.begin(f"checking {name}")
            for _ in self._reader.row_chunks(name, rows):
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
