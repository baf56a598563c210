"""Comparing quantized models with their source on held-out samples.

Models run a window at a time on any layout, or whole on rank 0 where their code allows nothing else.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from quantrun.config.job import Job, ParallelSection
from quantrun.data.samples import Samples, dp_batches
from quantrun.distributed.collectives import Mesh, stop_together
from quantrun.distributed.layout import Window, describe_layers, plan_windows
from quantrun.evaluate.metrics import (
    NO_TARGET,
    Score,
    accuracy_of,
    accuracy_without_classes,
    score_logits,
    score_values,
)
from quantrun.forward.build import generic_model
from quantrun.forward.experts import route_only
from quantrun.forward.fake_quant import round_as_served
from quantrun.forward.generic import make_embedder, make_head, make_stage
from quantrun.forward.generic_model import stored_names_of
from quantrun.forward.stage import Head, Stage
from quantrun.forward.stream import Stream
from quantrun.forward.transfers import BoundaryStore, to_device
from quantrun.models.generic import has_classes
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.plan.cost import SCORED_POSITIONS
from quantrun.process import heap
from quantrun.process.activity import Activity
from quantrun.process.compute import like_tensor_cores
from quantrun.report.accuracy import Accuracy

_IF_OUT_OF_MEMORY = "Lower --batch-size or engine.window, or pass --no-eval"

# Called before each batch with the rows that are tokens, or with None if it has no padding.
Listener = Callable[[torch.Tensor | None], None]
# Called once a stage has loaded its layers of a window. The ExitStack closes when that window is done.
Watcher = Callable[[Stage, range, ExitStack], Listener]


@dataclass(frozen=True)
class Passes:
    """Runs this rank's part of the forward passes of an evaluation. All ranks call each method together."""

    mesh: Mesh
    activity: Activity
    batch_size: int
    dtype: torch.dtype
    trust_remote_code: bool
    boundary_budget: int
    spill_dir: Path

    @classmethod
    def of(cls, job: Job, mesh: Mesh, activity: Activity, dtype: str, budget: int, spill_dir: Path) -> "Passes":
        # Each stream gets half the budget, since the source's output is kept while a quantized model's is made.
        return cls(
            mesh, activity, job.data.batch_size, torch_dtype(dtype), job.model.trust_remote_code, budget // 2, spill_dir
        )

    def stage(self, reader: WeightReader) -> Stage:
        return make_stage(reader, self.mesh, self.dtype)

    def load(self, stage: Stage, reader: WeightReader, layers: range, held: ExitStack) -> None:
        """Load layers into a stage until `held` closes, with hooks that round activations as a server does."""
        stage.load(layers, self.activity)
        held.callback(stage.unload)
        for index, layer in stage.layers.items():
            for hook in round_as_served(layer, index, reader, self.mesh):
                held.enter_context(hook)

    def stream(self, reader: WeightReader, samples: Samples, stage: Stage, held: ExitStack) -> Stream:
        """Embed this DP rank's batches, and return their stream at layer 0. Its store is open until `held` closes."""
        mesh, architecture = self.mesh, reader.source.architecture
        may_pad = architecture.family.hides_padding
        batches = dp_batches(samples, self.batch_size, mesh.position.dp_rank, mesh.layout.dp, may_pad)
        embedder = make_embedder(reader, mesh.device, self.dtype, self.trust_remote_code)
        store = held.enter_context(closing(BoundaryStore(self.boundary_budget, self.spill_dir)))
        stream = Stream(batches, samples.pictures, embedder, stage, mesh, store, architecture.hidden)
        stream.embed(self.activity)
        return stream

    def advance(self, stream: Stream, stage: Stage, window: Window, listener: Listener | None = None) -> None:
        """Run the stream through a window that is loaded. If any rank is told to stop, all raise Stopped."""
        mesh, activity = self.mesh, self.activity
        stop_together(mesh.world, activity)
        activity.begin(
            f"evaluating {describe_layers(window.stages[mesh.position.pp_rank] or window.layers)}", _IF_OUT_OF_MEMORY
        )
        with heap.reusing_freed_tensors(), like_tensor_cores(mesh.device, self.dtype):
            stream.run(partial(_begin_batch, stream, stage, listener), True, activity.stop.is_set)
        route_only(stage.layers.values(), None)
        stop_together(mesh.world, activity)
        stream.move_on(window.layers.stop)

    def through(
        self, reader: WeightReader, samples: Samples, held: ExitStack, watcher: Watcher | None = None
    ) -> Stream:
        """Run the samples through all layers, and return a stream that keeps their output until `held` closes."""
        stream, pp = self.stream(reader, samples, stage := self.stage(reader), held), self.mesh.layout.pp
        # A window has one layer per stage: with so few samples, more would save nothing.
        for window in plan_windows(reader.source.architecture.layers, pp, ParallelSection(pp=pp)):
            with ExitStack() as loaded:
                self.load(stage, reader, layers := window.stages[self.mesh.position.pp_rank], loaded)
                self.advance(stream, stage, window, watcher(stage, layers, loaded) if watcher else None)
        return stream


def _begin_batch(stream: Stream, stage: Stage, listener: Listener | None, index: int) -> None:
    route_only(stage.layers.values(), real_rows := stream.real_rows(index))
    if listener:
        listener(real_rows)


class Evaluator:
    """Measures quantized models against the source, which is run once for any number of them.

    It is a `SourcePass`: where it can, it runs the source while calibration has the layers loaded.
    """

    def __init__(self, passes: Passes, source: WeightReader, samples: Samples, held: ExitStack) -> None:
        self.passes, self._source, self.samples, self._held = passes, source, samples, held
        self._expected: Stream | None = None
        config = source.source.config
        self._family = source.source.architecture.family
        self._has_classes = has_classes(config, self._family)
        self._image_token = config.get("image_token_id", config.get("image_token_index", -1))

    def start_on(self, stage: Stage) -> None:
        """Begin the source's pass on calibration's stage, if that computes in the evaluation's dtype."""
        if stage.dtype == self.passes.dtype:
            self._expected = self.passes.stream(self._source, self.samples, stage, self._held)

    def run_window(self, stage: Stage, window: Window) -> None:
        """Advance the source's pass through a window that calibration has loaded, unless it has missed one."""
        if self._expected and self._expected.layer == window.layers.start:
            self.passes.advance(self._expected, stage, window)

    def accuracy(self, quantized: WeightReader, has_separate_head: bool = False) -> Accuracy:
        """Run a quantized model on the samples, and compare its output with the source's.

        Both use the source's head, unless `has_separate_head` is set.
        """
        passes, scores = self.passes, dict[int, torch.Tensor]()
        if self._expected is None or self._expected.layer < self._source.source.architecture.layers:
            self._expected = passes.through(self._source, self.samples, self._held)
        with ExitStack() as held, torch.no_grad():
            stream = passes.through(quantized, self.samples, held)
            passes.activity.begin("evaluating the head", _IF_OUT_OF_MEMORY)
            heads: list[Head] = []
            for expected, got in zip(self._expected.stored_rows(), stream.stored_rows(), strict=True):
                readers = [self._source, *[quantized] * has_separate_head]
                heads = heads or [make_head(reader, passes.mesh.device, passes.dtype) for reader in readers]
                with heap.reusing_freed_tensors(), like_tensor_cores(passes.mesh.device, passes.dtype):
                    for number in expected if not passes.activity.stop.is_set() else ():
                        passes.activity.refine(f"evaluating sample {number}")
                        scores[number] = self._score(number, heads, expected[number], got[number])
            stop_together(passes.mesh.world, passes.activity)
        return self._merged(scores)

    def _merged(self, scores: dict[int, torch.Tensor]) -> Accuracy:
        """Gather all ranks' scores, keyed by sample number, and combine them."""
        # The scores are copied together, so that the host waits for the device only once.
        read = dict(zip(scores, torch.stack([*scores.values()]).tolist(), strict=True)) if scores else {}
        merged = {
            number: Score(*fields)
            for of_rank in self.passes.mesh.world.all_gather(read)
            for number, fields in of_rank.items()
        }
        return (
            accuracy_of(merged[number] for number in sorted(merged))
            if self._has_classes
            else accuracy_without_classes(merged.values())
        )

    def _score(self, number: int, heads: list[Head], expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
        """Score one sample from both models' last hidden states, and return a `Score`'s fields on the device.

        Positions whose target is an image token are left out, since no model is trained to predict those.
        """
        device, tokens = self.passes.mesh.device, torch.tensor(self.samples.sequences[number])

        def outputs(rows: torch.Tensor | slice) -> tuple[torch.Tensor, torch.Tensor]:
            of_source = heads[0](to_device(expected[rows], device), tokens[rows])
            return of_source, heads[-1](to_device(got[rows], device), tokens[rows])

        if self._family.kind == "encoder":
            whole = outputs(slice(None))
            if not self._has_classes:
                return score_values(*whole)
            return score_logits(*whole, torch.full((len(whole[0]),), NO_TARGET, device=device))
        targets = torch.nn.functional.pad(tokens[1:], (0, 1), value=NO_TARGET)
        is_text = targets.ne(self._image_token if number in self.samples.pictures else -1)
        total = torch.zeros((), dtype=torch.float64, device=device)
        for rows in is_text.nonzero()[:, 0].split(SCORED_POSITIONS):
            total = total + score_logits(*outputs(rows), to_device(targets[rows], device))
        return total


class WholeModelEvaluator(Evaluator):
    """Evaluates a model that cannot run in windows by loading all of it on rank 0.

    The other ranks wait. The source's outputs are kept on the host.
    """

    def start_on(self, stage: Stage) -> None:
        """Do nothing, since the source is run whole and not in calibration's windows."""

    def accuracy(self, quantized: WeightReader, has_separate_head: bool = False) -> Accuracy:
        mesh, scores = self.passes.mesh, dict[int, torch.Tensor]()
        if mesh.world.rank == 0:
            for number, (expected, got) in enumerate(zip(self._of_source, self._outputs(quantized), strict=False)):
                scores[number] = self._score_outputs(number, expected.to(mesh.device), got)
        stop_together(mesh.world, self.passes.activity)
        return self._merged(scores)

    @cached_property
    def _of_source(self) -> list[torch.Tensor]:
        return [output.cpu() for output in self._outputs(self._source)]

    def _score_outputs(self, number: int, expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
        if not self._has_classes:
            return score_values(expected, got)
        targets = [*self.samples.sequences[number][1:], NO_TARGET]
        targets = targets if self._family.kind == "decoder" else [NO_TARGET] * len(got)
        return score_logits(expected, got, torch.tensor(targets, device=got.device))

    def _outputs(self, reader: WeightReader) -> Iterator[torch.Tensor]:
        """Yield each sample's output as [positions, classes]. An encoder-decoder gets the sample on both sides."""
        device, activity = self.passes.mesh.device, self.passes.activity
        activity.begin("evaluating the whole model, which --no-eval skips", _IF_OUT_OF_MEMORY)
        model = _loaded(reader, device, self.passes.dtype)
        for ids in self.samples.sequences:
            if activity.stop.is_set():
                return
            inputs = {"input_ids": torch.tensor([ids], device=device)}
            if self._family.kind == "encoder_decoder":
                start = getattr(model.config, "decoder_start_token_id", None) or 0
                inputs["decoder_input_ids"] = torch.tensor([[start, *ids[:-1]]], device=device)
            with torch.no_grad(), like_tensor_cores(device, self.passes.dtype):
                output = model(**inputs, **({} if self._family.kind == "encoder" else {"use_cache": False}))[0]
            yield output.flatten(0, -2)


def _loaded(reader: WeightReader, device: torch.device, dtype: torch.dtype) -> Any:
    """Build the model with all of its weights, and with hooks that round activations as a server does."""
    model, architecture = generic_model(reader.source, dtype), reader.source.architecture
    stored_names, family = stored_names_of(model, reader.source), architecture.family
    # transformers keeps these modules in float32, as they would overflow in float16.
    kept_wide = (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    tensors = {}
    for name, stored in stored_names.items():
        tensor = reader.read(stored, device=device)
        is_wide = any(part in name.split(".") for part in kept_wide)
        tensors[name] = tensor.to(torch.float32 if is_wide else dtype) if tensor.is_floating_point() else tensor
    model.load_state_dict(tensors, strict=False, assign=True)
    # Some parameters are computed and in no file, such as Marian's positions.
    for module in model.modules():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            model._init_weights(module.to_empty(device=device, recurse=False))
    in_model = {stored: name for name, stored in stored_names.items()}
    for layer in range(architecture.layers):
        path = f"{architecture.groups_of(layer)[0].linears[0]}.weight"
        name = in_model[family.module_name(layer, path)].removesuffix(f".{path}")
        round_as_served(model.get_submodule(name), layer, reader)
    return model.to(device)
