"""Solving one rank's part of a window for all candidates, and handing the results to the journal."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import NamedTuple

import torch

from quantrun.calibrate.assign import Stack, expert_of, stacks_of
from quantrun.calibrate.collect import Measured, Needs
from quantrun.calibrate.solve import CandidateSolver, Smoothings
from quantrun.distributed.collectives import World
from quantrun.distributed.layout import describe_layers
from quantrun.errors import Stopped
from quantrun.models.architecture import Architecture
from quantrun.models.weights import Wanted
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import HEAD, KV_CACHE, GroupId, Statistic, StreamName
from quantrun.quant.statistics import range_with_headroom
from quantrun.quant.tensors import LinearRecord
from quantrun.store.journal import JournalWriter
from quantrun.units import counted

# For each journal entry that is still to be made, the solvers of the candidates that lack it.
Tasks = dict[GroupId, list[CandidateSolver]]


def needs_of(tasks: Tasks, stream: StreamName | None = None) -> Needs:
    """Return the statistics that these tasks need of one stream, or of any."""
    needs: Needs = {}
    for group, solvers in tasks.items():
        if group.group == KV_CACHE:
            wanted = [frozenset[Statistic]()] * (stream != "quantized")
        else:
            of_recipes = (solver.candidate.recipes[group].needs for solver in solvers)
            wanted = [each for by_stream in of_recipes for name, each in by_stream.items() if stream in (None, name)]
        if wanted:
            needs[group] = frozenset[Statistic]().union(*wanted)
    return needs


class _InputRange(NamedTuple):
    """The range of a group's input, for one candidate."""

    candidate: str
    group: GroupId
    # Its largest magnitude before smoothing, and what its scale must cover after that.
    raw: float
    smoothed: float


class WindowSolver:
    """Solves this rank's groups of one window, in two rounds.

    The first, `survey`, chooses smoothing vectors and finds the ranges that experts have in common. All ranks `share`
    those, since they change groups that another rank may solve. The second round is `solve`.
    """

    def __init__(
        self, architecture: Architecture, layers: range, world: World, activity: Activity, writer: JournalWriter
    ) -> None:
        """`layers` is empty for the head."""
        # The records of what has been solved, by candidate and entry.
        self.records: dict[tuple[str, GroupId], dict[str, LinearRecord]] = {}
        self._architecture, self._world, self._activity, self._writer = architecture, world, activity, writer
        self._layers = layers
        self.smoothings = defaultdict[str, Smoothings](dict)
        self._surveyed_ranges: list[_InputRange] = []
        # By candidate and group: the largest input magnitude that a static input scale must cover.
        self.input_ranges: dict[tuple[str, GroupId], float] = {}
        # By candidate, layer and kind of group: the largest weight of the experts that share one scale.
        self._weight_ranges = defaultdict[tuple[str, int, str], float](float)

    def needs_survey(self, tasks: Tasks) -> bool:
        pairs = ((group, solver) for group, solvers in tasks.items() for solver in solvers)
        return any(
            solver.smooths(group) or solver.shares_scale(group) or self._surveys_range(group, solver)
            for group, solver in pairs
        )

    def weights_to_read(self, passes: list[Tasks]) -> Iterator[Wanted]:
        """Yield what the two rounds over these tasks will read, in about their order."""
        stacks = [(stack, tasks[stack[0]]) for tasks in passes for stack in self._stacks(tasks)]
        for is_survey in (True, False):
            for stack, solvers in stacks:
                for solver in solvers if stack[0].group != KV_CACHE else ():
                    is_read = not is_survey or solver.smooths(stack[0]) or solver.shares_scale(stack[0])
                    yield from solver.weights_to_read(stack) if is_read else ()

    @torch.inference_mode()
    def survey(self, tasks: Tasks, measured: Measured) -> None:
        for stack in self._stacks(tasks):
            for solver in (solver for solver in tasks[stack[0]] if solver.shares_scale(stack[0])):
                self._widen(self._kind(solver.candidate.name, stack[0]), solver.largest_weight(stack))
            if smoothing := [solver for solver in tasks[stack[0]] if solver.smooths(stack[0])]:
                self._activity.begin(f"smoothing {self._describe(stack)}")
                statistics = measured.of_stack(stack)
                for solver in smoothing:
                    self.smoothings[solver.candidate.name] |= solver.smoothings(stack, statistics)
                del statistics
        for group, solvers in tasks.items():
            for solver in (solver for solver in solvers if self._surveys_range(group, solver)):
                self._surveyed_ranges.append(self._input_range(group, solver, measured))

    def _input_range(self, group: GroupId, solver: CandidateSolver, measured: Measured) -> _InputRange:
        name, recipe, maxima = solver.candidate.name, solver.candidate.recipes[group], measured.channel_max(group)
        if recipe.input_range:
            return _InputRange(name, group, recipe.input_range, recipe.input_range)
        if recipe.input_headroom:
            covered = range_with_headroom(measured.histogram(group), recipe.input_headroom)
            return _InputRange(name, group, covered, covered)
        divisors = solver.input_divisors(group, self.smoothings[name])
        smoothed = maxima / (1 if divisors is None else divisors)
        return _InputRange(name, group, float(maxima.max()), float(smoothed.max()))

    def share(self) -> None:
        """Exchange the surveys of all ranks, and settle the one range that a layer's experts have for each input.

        An expert without tokens gets a constant smoothing. Without it, its input would be of
        the size that the others have before smoothing, and be clipped.
        """
        alike = defaultdict[tuple[str, int, str], list[_InputRange]](list)
        surveyed = dict(self.smoothings), self._surveyed_ranges, dict(self._weight_ranges)
        for smoothings, inputs, weight_ranges in self._world.all_gather(surveyed):
            for kind, largest in weight_ranges.items():
                self._widen(kind, largest)
            for name, vectors in smoothings.items():
                self.smoothings[name] |= vectors
            for found in inputs:
                alike[self._kind(found.candidate, found.group)].append(found)
        for (candidate, _, _), inputs in alike.items():
            vectors = self.smoothings[candidate]
            plain = {found.group for found in inputs if found.group in vectors and (vectors[found.group] == 1).all()}
            raw = max(found.raw for found in inputs)
            shared = max((found.smoothed for found in inputs if found.group not in plain), default=0) or raw
            vectors |= {group: torch.full_like(vectors[group], raw / shared) for group in plain if shared}
            self.input_ranges |= {(candidate, found.group): shared for found in inputs}

    def solve_together(
        self, tasks: Tasks, measured: Measured, on_progress: Callable[[float], None] = lambda done: None
    ) -> None:
        """Solve this rank's tasks while the others solve theirs. If any rank is told to stop, all raise Stopped."""
        with self._activity.timed("solve"):
            is_solved = self.solve(tasks, measured, on_progress)
        subject = describe_layers(self._layers) if self._layers else "the head"
        self._activity.begin(f"waiting for the others to solve {subject}")
        if self._world.any(not is_solved):
            raise Stopped

    @torch.inference_mode()
    def solve(self, tasks: Tasks, measured: Measured, on_progress: Callable[[float], None]) -> bool:
        """Solve the tasks, and return whether that ended without a stop. A layer's experts share a journal file."""
        stacks = self._stacks(tasks)
        for number, (stack, following) in enumerate(zip(stacks, [*stacks[1:], None], strict=False)):
            if self._activity.stop.is_set():
                return False
            on_progress(number / len(stacks))
            self._activity.begin(f"solving {self._describe(stack)}")
            with heap.reusing_freed_tensors():
                self._solve_stack(stack, tasks[stack[0]], measured)
            if expert_of(self._architecture, stack[0]) is None or not following or following[0].layer != stack[0].layer:
                self._writer.end_files()
        return True

    def _solve_stack(self, stack: Stack, solvers: list[CandidateSolver], measured: Measured) -> None:
        statistics, first = measured.take(stack), stack[0]
        for solver in solvers:
            smoothings = self.smoothings[name := solver.candidate.name]
            if first.group == KV_CACHE:
                solved = {first: solver.cache_scales(first.layer, measured.caches[first.layer], smoothings)}
            else:
                ranges = self.input_ranges.get((name, first)), self._weight_ranges.get(self._kind(name, first))
                solved = solver.solve(stack, statistics, smoothings, *ranges)
            self._writer.add(name, solved)
            self.records |= {(name, entry): each.records for entry, each in solved.items()}

    def _kind(self, candidate: str, group: GroupId) -> tuple[str, int, str]:
        """Return a key that is equal for the same group of all of a layer's experts."""
        return candidate, group.layer, self._architecture.group(group).kind

    def _widen(self, kind: tuple[str, int, str], largest: float) -> None:
        self._weight_ranges[kind] = max(self._weight_ranges[kind], largest)

    def _stacks(self, tasks: Tasks) -> list[Stack]:
        def treatment(group: GroupId) -> Hashable:
            return tuple((s.candidate.name, s.candidate.recipes[group], s.smooths(group)) for s in tasks[group])

        return stacks_of(tasks, self._architecture, self._world.device.type, treatment)

    def _surveys_range(self, group: GroupId, solver: CandidateSolver) -> bool:
        """Whether the group has a static input scale that must be known before it is solved.

        Servers keep one for a layer's experts. The quantized stream is rounded with it while it is measured. And only
        the survey applies `input_range` and `input_headroom`.
        """
        recipe = solver.candidate.recipes.get(group)
        is_early = expert_of(self._architecture, group) is not None or solver.candidate.corrects_errors
        if recipe is None or not recipe.scheme.has_input_scale:
            return False
        return is_early or bool(recipe.input_range or recipe.input_headroom)

    def _describe(self, stack: Stack) -> str:
        if stack[0].group == HEAD:
            return "the head"
        parts = ["the KV cache"] if stack[0].group == KV_CACHE else self._architecture.group(stack[0]).linears
        others = f" and the same of {counted(len(stack) - 1, 'more expert')}" if len(stack) > 1 else ""
        return f"{', '.join(parts)}{others} of layer {stack[0].layer}"
