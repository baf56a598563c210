"""One step of the calibration loop: load a window of layers, run the batches, and merge the statistics."""

from collections.abc import Callable
from typing import Literal, Protocol

import torch

from quantrun.calibrate.collect import Measured, Meter, merge_caches, merge_to_solvers, statistics_layouts
from quantrun.data.samples import Batch, Pictures
from quantrun.distributed.collectives import Mesh, stop_together
from quantrun.distributed.layout import Window, describe_layers
from quantrun.errors import RunFailure
from quantrun.forward.stage import Stage
from quantrun.forward.stream import Stream
from quantrun.forward.transfers import BoundaryStore
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.quant.algorithms import KV_CACHE, GroupId

_IF_OUT_OF_MEMORY = "Lower --batch-size or engine.window, or raise --tp"

# The groups and KV caches to measure, and for each whether its Hessian is wanted.
Needs = dict[GroupId, bool]
# What to keep after a pass: the layers, to run them again; their output, for the next window; or nothing.
Keep = Literal["layers", "output"] | None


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
        self._mesh, self._activity = mesh, activity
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
    ) -> Measured:
        """Run all batches through the window that is loaded, and return the merged statistics that `needs` asks for.

        A group's statistics go to its rank in `solving_ranks`. If any rank is told to stop, all raise Stopped.
        """
        mesh, activity, architecture = self._mesh, self._activity, self._architecture
        layers = window.stages[mesh.position.pp_rank]
        layouts = statistics_layouts(needs, architecture, window, mesh)
        cache_widths = {layer: architecture.attention(layer).kv_width for layer, name in needs if name == KV_CACHE}
        meter = Meter(self.stage, layouts, cache_widths, mesh)

        def before_batch(index: int) -> None:
            meter.begin_batch(self.stream.real_rows(index))
            on_progress(index / len(self.stream.batches))

        activity.begin(f"running {describe_layers(layers or window.layers)}", _IF_OUT_OF_MEMORY)
        with activity.timed("forward"), heap.reusing_freed_tensors():
            self.stream.run(before_batch, keep == "output", activity.stop.is_set)
            meter.detach()
            stop_together(mesh.world, activity)
            self._stop_at_non_finite(meter)
        if self._source_pass:
            with activity.timed("evaluate"):
                self._source_pass.run_window(self.stage, window)
        if keep != "layers":
            self.stage.unload()
            heap.return_freed_tensors()

        if mesh.world.size > 1:
            # NCCL makes its connections on first use, and cannot take memory back from torch's cache.
            torch.cuda.empty_cache()
        activity.begin(f"merging the statistics of {describe_layers(window.layers)}")
        with activity.timed("merge"):
            inputs = merge_to_solvers(meter.accumulators, layouts, solving_ranks, architecture, window, mesh)
            return Measured(inputs, merge_caches(meter.caches, cache_widths, mesh))

    def propagate(self, window: Window, local_tensors: dict[str, torch.Tensor]) -> None:
        """Run a one-layer window again with its quantized tensors, and keep the output for the next layer.

        Each rank broadcasts its `local_tensors`, and that dict is emptied.
        """
        mesh, layer = self._mesh, window.layers.start
        self._activity.begin(f"running the quantized layer {layer}", _IF_OUT_OF_MEMORY)
        with self._activity.timed("forward"):
            for rank, shapes in enumerate(mesh.world.all_gather({path: t.shape for path, t in local_tensors.items()})):
                for path, shape in shapes.items():
                    tensor = torch.empty(shape, dtype=self.stage.dtype, device=mesh.device)
                    if rank == mesh.world.rank:
                        tensor.copy_(local_tensors.pop(path))
                    mesh.broadcast(tensor, rank)
                    self.stage.replace(layer, path, tensor)
            with heap.reusing_freed_tensors():
                self.stream.run(lambda index: None, True, self._activity.stop.is_set)
                self.stage.unload()
            stop_together(mesh.world, self._activity)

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
