"""The engine's loop body: load a window, run the batches, merge the statistics."""

from collections.abc import Callable, Collection, Iterator

import torch

from quantrun.activity import Activity
from quantrun.data.samples import Tokens
from quantrun.engine import heap
from quantrun.engine.boundary import BoundaryStore
from quantrun.engine.collectives import Mesh
from quantrun.engine.measuring import Meter
from quantrun.engine.merging import deal, merge_to_solvers
from quantrun.engine.shares import Sharing
from quantrun.engine.stage import Stage
from quantrun.engine.stream import Stream
from quantrun.errors import RunFailure
from quantrun.journal import GroupId
from quantrun.planning.layout import Window, describe_layers
from quantrun.solvers.statistics import InputStatistics
from quantrun.sources.weights import WeightReader, torch_dtype


class WindowEngine:
    """One rank's part in calibrating. All ranks take the same windows, in the model's order."""

    def __init__(
        self,
        reader: WeightReader,
        mesh: Mesh,
        batches: list[list[Tokens]],
        store: BoundaryStore,
        compute_dtype: str,
        with_gram: bool,
        activity: Activity,
    ) -> None:
        self._mesh, self._activity = mesh, activity
        self._architecture = architecture = reader.source.architecture
        self._shapes = {group.name: architecture.group_shape(group) for group in architecture.family.groups}
        self._sharings = {
            name: Sharing(inputs, mesh.layout.tp, with_gram, mesh.device.type)
            for name, (_, inputs) in self._shapes.items()
        }
        heap.return_freed_tensors()
        self._stage = Stage(reader, mesh, torch_dtype(compute_dtype))
        self.stream = Stream(batches, self._stage, mesh, store, architecture.hidden)
        activity.begin("embedding the samples")
        self.stream.embed(reader)

    def measure(
        self,
        window: Window,
        wanted: Collection[GroupId],
        on_progress: Callable[[float], None],
        keep_output: bool,
    ) -> tuple[int, Iterator[tuple[GroupId, InputStatistics]]]:
        """How many of the `wanted` groups were dealt to this rank, and their statistics one at a time."""
        mesh, activity = self._mesh, self._activity
        layers = window.stages[mesh.position.stage]
        with activity.timed("load"):
            self._stage.load(layers, activity)
        meter = Meter(self._stage.layers, self._architecture.family, self._sharings, wanted, mesh)

        def before_batch(index: int) -> None:
            meter.real_rows = self.stream.real_rows(index)
            on_progress(index / len(self.stream.batches))

        activity.begin(f"running {describe_layers(layers or window.layers)}")
        with activity.timed("forward"), heap.reusing_freed_tensors():
            self.stream.advance(before_batch, keep_output)
            self._stage.unload()
            self._stop_at_non_finite(meter)

        activity.begin(f"merging the statistics of {describe_layers(window.layers)}")
        with activity.timed("merge"):
            costs = {group: self._solving_cost(group) for group in wanted}
            solvers = deal(dict(sorted(costs.items())), [at.stage for at in mesh.positions], window.stage_of)
            merged = merge_to_solvers(meter.shares, solvers, self._sharings, window, mesh)
        dealt = list(merged)
        return len(dealt), ((group, self._sharings[group.group].assemble(merged.pop(group))) for group in dealt)

    def _solving_cost(self, group: GroupId) -> int:
        outputs, inputs = self._shapes[group.group]
        return outputs * inputs * (inputs if self._sharings[group.group].with_gram else 1)

    def _stop_at_non_finite(self, meter: Meter) -> None:
        """NaN spreads to all later stages, so the ranks agree on where it began and that one fails."""
        world = self._mesh.world
        found = [(place, rank) for rank, place in enumerate(world.share(meter.first_non_finite())) if place]
        if not found:
            return
        origin, rank = min(found)
        if rank != world.rank:
            world.share(None)  # Ends with the connection to the failing rank.
        self._activity.refine(f"running layer {origin.layer}")
        hint = " float16 overflows easily: try --dtype bfloat16." if self._stage.dtype == torch.float16 else ""
        raise RunFailure(f"{origin.place} holds NaN or infinite values, or values too large to square.{hint}")
