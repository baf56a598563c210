"""Held-out samples through the source and through quantized models, a window at a time and on any layout."""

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
# Is told which rows of each batch are tokens.
Listener = Callable[[torch.Tensor | None], None]
# Is called once a stage has loaded its layers of a window.
Watcher = Callable[[Stage, range, ExitStack], Listener]


@dataclass(frozen=True)
class Passes:
    """How samples go through a model on this rank. All ranks call each method together."""

    mesh: Mesh
    activity: Activity
    batch_size: int
    dtype: torch.dtype
    trust_remote_code: bool
    boundary_budget: int
    spill_dir: Path

    @classmethod
    def of(cls, job: Job, mesh: Mesh, activity: Activity, dtype: str, budget: int, spill_dir: Path) -> "Passes":
        # The source's output rests while a quantized model's is made.
        return cls(
            mesh, activity, job.data.batch_size, torch_dtype(dtype), job.model.trust_remote_code, budget // 2, spill_dir
        )

    def stage(self, reader: WeightReader) -> Stage:
        return make_stage(reader, self.mesh, self.dtype)

    def load(self, stage: Stage, reader: WeightReader, layers: range, held: ExitStack) -> None:
        """With the hooks that round as a server does."""
        stage.load(layers, self.activity)
        held.callback(stage.unload)
        for index, layer in stage.layers.items():
            for hook in round_as_served(layer, index, reader, self.mesh):
                held.enter_context(hook)

    def stream(self, reader: WeightReader, samples: Samples, stage: Stage, held: ExitStack) -> Stream:
        mesh, architecture = self.mesh, reader.source.architecture
        may_pad = architecture.family.hides_padding
        batches = dp_batches(samples, self.batch_size, mesh.position.dp_rank, mesh.layout.dp, may_pad)
        embedder = make_embedder(reader, mesh.device, self.dtype, self.trust_remote_code)
        store = held.enter_context(closing(BoundaryStore(self.boundary_budget, self.spill_dir)))
        stream = Stream(batches, samples.pictures, embedder, stage, mesh, store, architecture.hidden)
        stream.embed(self.activity)
        return stream

    def advance(self, stream: Stream, stage: Stage, window: Window, listener: Listener | None = None) -> None:
        """Through a window that is loaded. If any rank is told to stop, all raise Stopped."""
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
        """The stream, with the last layer's output at rest until `held` closes."""
        stream, pp = self.stream(reader, samples, stage := self.stage(reader), held), self.mesh.layout.pp
        # With so few samples, deeper stages would save nothing.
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
    """The source is run once, for any number of quantized models. If it can, it rides along with the calibration."""

    def __init__(self, passes: Passes, source: WeightReader, samples: Samples, held: ExitStack) -> None:
        self.passes, self._source, self.samples, self._held = passes, source, samples, held
        self._expected: Stream | None = None
        config = source.source.config
        self._family = source.source.architecture.family
        self._has_classes = has_classes(config, self._family)
        self._image_token = config.get("image_token_id", config.get("image_token_index", -1))

    def start_on(self, stage: Stage) -> None:
        if stage.dtype == self.passes.dtype:
            self._expected = self.passes.stream(self._source, self.samples, stage, self._held)

    def run_window(self, stage: Stage, window: Window) -> None:
        if self._expected and self._expected.layer == window.layers.start:
            self.passes.advance(self._expected, stage, window)

    def accuracy(self, quantized: WeightReader, has_separate_head: bool = False) -> Accuracy:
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
        """From the scores of the samples that each rank took."""
        # The one wait for the device.
        read = dict(zip(scores, torch.stack([*scores.values()]).tolist(), strict=True)) if scores else {}
        merged = {
            number: Score(*own)
            for of_rank in self.passes.mesh.world.all_gather(read)
            for number, own in of_rank.items()
        }
        return (
            accuracy_of(merged[number] for number in sorted(merged))
            if self._has_classes
            else accuracy_without_classes(merged.values())
        )

    def _score(self, number: int, heads: list[Head], expected: torch.Tensor, got: torch.Tensor) -> torch.Tensor:
        """A `Score`'s fields, on the device. No model is trained to predict an image's tokens."""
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
    """The other ranks wait. The source's outputs are kept on the host."""

    def start_on(self, stage: Stage) -> None:
        """The source has a pass of its own."""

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
        """Each sample's, as [positions, classes]. An encoder-decoder model has the sample on both of its sides."""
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
    """The model with all of its weights, and with the hooks that round as a server does."""
    model, architecture = generic_model(reader.source, dtype), reader.source.architecture
    stored_names, family = stored_names_of(model, reader.source), architecture.family
    # transformers keeps these from overflowing.
    kept_wide = (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    tensors = {}
    for name, stored in stored_names.items():
        tensor = reader.read(stored, device=device)
        is_wide = any(part in name.split(".") for part in kept_wide)
        tensors[name] = tensor.to(torch.float32 if is_wide else dtype) if tensor.is_floating_point() else tensor
    model.load_state_dict(tensors, strict=False, assign=True)
    # No file holds some that are computed, such as Marian's positions.
    for module in model.modules():
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            model._init_weights(module.to_empty(device=device, recurse=False))
    in_model = {stored: name for name, stored in stored_names.items()}
    for layer in range(architecture.layers):
        path = f"{architecture.groups_of(layer)[0].linears[0]}.weight"
        name = in_model[family.module_name(layer, path)].removesuffix(f".{path}")
        round_as_served(model.get_submodule(name), layer, reader)
    return model.to(device)
