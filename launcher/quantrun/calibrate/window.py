"""One step of the calibration loop: load a window of layers, run the batches, and merge the statistics."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Literal, NamedTuple, Protocol

import torch

from quantrun.calibrate.collect import (
    Measured,
    Meter,
    Needs,
    merge_caches,
    merge_pooled,
    merge_to_solvers,
    statistics_layouts,
)
from quantrun.data.samples import Batch, Pictures
from quantrun.distributed.collectives import Mesh, stop_together
from quantrun.distributed.layout import Window, describe_layers
from quantrun.errors import RunFailure
from quantrun.forward.model import StagedModel
from quantrun.forward.stage import Stage
from quantrun.forward.statistics import Accumulator, MergedStatistics, StatisticsLayout
from quantrun.forward.stream import Stream
from quantrun.forward.transfers import BoundaryStore
from quantrun.models.weights import WeightReader, all_finite, torch_dtype
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import KV_CACHE, GroupId

_IF_OUT_OF_MEMORY = "Lower --batch-size or engine.window, or raise --tp"

# What to keep after a pass: the layers, to run them again; their output, for the next window; both; or nothing.
Keep = Literal["layers", "output", "both"] | None


class Hooks(NamedTuple):
    """Further hooks for a pass, and the stream that it runs."""

    stream: Stream
    # Is given the pass's meter, and holds the hooks in place.
    attached: Callable[[Meter], AbstractContextManager[None]]
    # Is called with each batch's index and its rows that are tokens.
    begin_batch: Callable[[int, torch.Tensor | None], None]


class SourcePass(Protocol):
    """Passes other samples through the source's layers while calibration has them loaded anyway."""

    def start_on(self, stage: Stage) -> None: ...

    def run_window(self, stage: Stage, window: Window) -> None: ...


class WindowEngine:
    """Runs one rank's forward passes for calibration. All ranks take the same windows, in the model's order."""

    def __init__(
        self,
        reader: WeightReader,
        mesh: Mesh,
        batches: list[Batch],
        pictures: dict[int, Pictures],
        store: BoundaryStore,
        compute_dtype: str,
        activity: Activity,
        trust_remote_code: bool,
        source_pass: SourcePass | None = None,
    ) -> None:
        self._reader, self._mesh, self._activity = reader, mesh, activity
        self._architecture = reader.source.architecture
        heap.return_freed_tensors()
        self.stage = Stage(reader, mesh, torch_dtype(compute_dtype))
        self.stream = Stream(batches, pictures, self.stage, mesh, store, trust_remote_code)
        self._source_pass = source_pass
        if source_pass:
            source_pass.start_on(self.stage)

    def load(self, window: Window) -> None:
        """Load this rank's layers of a window. If any rank is told to stop, all raise Stopped."""
        with self._activity.timed("load"):
            self.stage.load(window.stages[self._mesh.position.pp_rank], self._activity)
            stop_together(self._mesh.world, self._activity)

    def measure(
        self,
        window: Window,
        needs: Needs,
        solving_ranks: dict[GroupId, int],
        on_progress: Callable[[float], None],
        keep: Keep,
        hooks: Hooks | None = None,
    ) -> Measured:
        """Run all batches through the window that is loaded, and return the merged statistics that `needs` asks for.

        A group's statistics go to its rank in `solving_ranks`. If any rank is told to stop, all raise Stopped.
        """
        mesh, activity, architecture = self._mesh, self._activity, self._architecture
        layers = window.stages[mesh.position.pp_rank]
        layouts = statistics_layouts(needs, architecture, window, mesh)
        cache_widths = {layer: architecture.attention(layer).kv_width for layer, name in needs if name == KV_CACHE}
        meter, stream = Meter(self.stage, layouts, needs, mesh), hooks.stream if hooks else self.stream

        def before_batch(index: int) -> None:
            meter.begin_batch(real_rows := stream.real_rows(index))
            if hooks:
                hooks.begin_batch(index, real_rows)
            on_progress(index / len(stream.batches))

        activity.begin(f"running {describe_layers(layers or window.layers)}", _IF_OUT_OF_MEMORY)
        with activity.timed("forward"), heap.reusing_freed_tensors():
            with hooks.attached(meter) if hooks else nullcontext():
                stream.run(before_batch, keep in ("output", "both"), activity.stop.is_set)
            meter.detach()
            stop_together(mesh.world, activity)
            self._stop_at_non_finite(meter)
        if self._source_pass:
            with activity.timed("evaluate"):
                self._source_pass.run_window(self.stage, window)
        if keep not in ("layers", "both"):
            self.stage.unload()
            heap.return_freed_tensors()

        if mesh.world.size > 1:
            # NCCL makes its connections on first use, and cannot take memory back from torch's cache.
            torch.cuda.empty_cache()
        activity.begin(f"merging the statistics of {describe_layers(window.layers)}")
        with activity.timed("merge"):
            pooled = merge_pooled(meter.pooled, mesh)
            inputs = merge_to_solvers(meter.accumulators, pooled, layouts, solving_ranks, architecture, window, mesh)
            return Measured(inputs, merge_caches(meter.caches, cache_widths, mesh))

    def measure_head(self, needs: Needs) -> Measured:
        """Return the statistics of the head's input, merged on all ranks. The stream must have passed all layers."""
        mesh, activity, ((entry, wanted),) = self._mesh, self._activity, needs.items()
        width, with_histogram = self._architecture.hidden, "histogram" in wanted
        layout = StatisticsLayout(width, 1, "hessian" in wanted, mesh.device.type, with_histogram=with_histogram)
        activity.begin("measuring the head's input", _IF_OUT_OF_MEMORY)
        # A stop may have left some of the samples' images out.
        stop_together(mesh.world, activity)
        with activity.timed("forward"):
            accumulator = Accumulator(layout, 0, mesh.device)
            # Each batch is on one rank, so this model is not the stage's, whose ranks run together.
            model = StagedModel(self._reader, mesh.device, self.stage.dtype)
            for batch, inputs, packed in self.stream.stored():
                hidden = model.head_input(inputs, model.unpacked(packed, inputs.tokens))
                tokens = torch.cat([row[: len(ids)] for row, ids in zip(hidden, batch.values(), strict=True)])
                accumulator.add_channels(tokens)
                accumulator.add_hessian(tokens)
                accumulator.add_histograms(tokens)
            if not all(map(all_finite, accumulator.tensors[1:])):
                raise RunFailure("the head's input holds NaN or infinite values, or values too large to square.")
            stop_together(mesh.world, activity)
        with activity.timed("merge"):
            for tensor, part in zip(accumulator.tensors, accumulator.parts, strict=True):
                mesh.all_reduce(tensor, part.merge)
        return Measured({entry: (MergedStatistics(layout, [accumulator.tensors]), 0)})

    def _stop_at_non_finite(self, meter: Meter) -> None:
        """Fail the run if any rank measured NaN or infinity.

        NaN spreads to all later stages, so the ranks agree on where it began, and only that rank raises.
        """
        world = self._mesh.world
        found = [(place, rank) for rank, place in enumerate(world.all_gather(meter.first_non_finite())) if place]
        if not found:
            return
        origin, rank = min(found)
        if rank != world.rank:
            world.all_gather(None)  # Blocks until the failing rank exits and its connection closes.
        self._activity.refine(f"running layer {origin.layer}")
        hint = " float16 overflows easily: try --dtype bfloat16." if self.stage.dtype == torch.float16 else ""
        raise RunFailure(f"{origin.place} holds NaN or infinite values, or values too large to square.{hint}")
