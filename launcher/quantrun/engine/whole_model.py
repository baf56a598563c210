"""Evaluating a model that cannot run a window at a time: rank 0 loads all of it, once for each set of weights."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import torch

from quantrun.accuracy import Accuracy
from quantrun.engine.evaluation import Evaluator
from quantrun.engine.model import generic_model
from quantrun.engine.own_forward import stored_names_of
from quantrun.engine.products import like_tensor_cores
from quantrun.engine.rounding import round_as_served
from quantrun.engine.scoring import NO_TARGET, score_logits, score_values
from quantrun.engine.stage import Stage
from quantrun.engine.windows import stop_together
from quantrun.sources.weights import WeightReader


class WholeModelEvaluator(Evaluator):
    """The other ranks wait. The source's outputs are kept on the host."""

    def board(self, stage: Stage) -> None:
        """The source has a pass of its own."""

    def accuracy(self, quantized: WeightReader, has_own_head: bool = False) -> Accuracy:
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
        activity.begin("evaluating the whole model, which --no-eval skips")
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
