"""Before a model takes the generic path, a few tokens show whether its own code does what that path assumes.

Random matrices stand in for those of the layers, so that the trial reads next to nothing of the model.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Literal

import torch
from torch import nn

from quantrun.errors import QuantrunError, Refusal, first_line
from quantrun.formats.hf.spec import is_packed
from quantrun.forward.build import generic_model
from quantrun.forward.embedding import Reached
from quantrun.forward.generic_model import GenericModel, leave_before, release_parameters, stored_names_of
from quantrun.models.families import Family
from quantrun.models.generic import generic_refusal
from quantrun.models.source import Source, require_tensor
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.quant.algorithms import Candidate, GroupId

_SAMPLES, _POSITIONS, _PREFIX = 2, 7, 4
# Far above float32's noise from another order of summation.
_TOLERANCE = 1e-3
_WITHOUT_DATA = "Algorithms that need no data, such as fp8_dynamic and int4, still work."

# How a job runs the model: a calibration and tuning need windows, and an evaluation alone can do without.
Use = Literal["in windows", "in any way", "not run"]
# Each linear's input in each of its calls, by its name on disk.
Inputs = dict[str, list[torch.Tensor]]


def try_generic_path(source: Source, candidates: Collection[Candidate], dtype: str, use: Use) -> Family:
    """Run the trial, and return the model's `Family` with what it has shown. `dtype` is that of the evaluation."""
    family = source.architecture.family
    if family.kind == "encoder_decoder":
        needs_unpacked = _try_without_running(source, candidates, evaluates=use != "not run")
        return replace(family, is_evaluated_whole=True, needs_unpacked_weights=needs_unpacked)
    try:
        trial = _Trial(source, {group for candidate in candidates for group in candidate.recipes})
        trial.check_tensors()
        trial.check_linears()
        trial.check_passes()
        is_evaluated_whole = use != "not run" and not trial.runs_in_windows(dtype, must=use == "in windows")
    except QuantrunError:
        raise
    except Exception as error:  # The model's own code can raise anything.
        reason = f"its forward pass failed on a few tokens with {type(error).__name__}: {first_line(error):.300}"
        raise generic_refusal(family.name, reason) from None
    needs_unpacked = _needs_unpacked_weights(source, candidates, trial.in_model)
    family = replace(family, needs_unpacked_weights=needs_unpacked, flattens_inputs=trial.flattens_inputs)
    return replace(family, is_evaluated_whole=is_evaluated_whole)


def _try_without_running(source: Source, candidates: Collection[Candidate], evaluates: bool) -> bool:
    """Check an encoder-decoder's linears against its weight files, and return whether it needs unpacked weights."""
    model, architecture = generic_model(source, torch.float32), source.architecture
    if evaluates and model.main_input_name != "input_ids":
        raise Refusal(f"this model takes {model.main_input_name}, and cannot be evaluated on text. Pass --no-eval.")
    in_model = {
        stored.removesuffix(".weight"): name.removesuffix(".weight")
        for name, stored in stored_names_of(model, source).items()
    }
    listed = {
        in_model.get(name, name)
        for group in architecture.group_ids()
        for name in architecture.family.linear_names(group)
    }
    marker = f".{architecture.family.parts.layers}."
    built = {name for name, module in model.named_modules() if isinstance(module, nn.Linear) and marker in name}
    if odd := listed ^ built:
        reason = f"its code and its weight files disagree on whether {min(odd)} is a Linear."
        raise generic_refusal(architecture.family.name, reason)
    return _needs_unpacked_weights(source, candidates, in_model.__getitem__)


def _needs_unpacked_weights(source: Source, candidates: Collection[Candidate], in_model: Callable[[str], str]) -> bool:
    """Whether transformers would fail to load some candidate's checkpoint while its weights are packed."""

    def packed(candidate: Candidate) -> list[str]:
        groups = (group for group, recipe in candidate.recipes.items() if is_packed(recipe.scheme))
        return [in_model(name) for group in groups for name in source.architecture.family.linear_names(group)]

    return any(names and not _initializes(source, names) for names in map(packed, candidates))


def _initializes(source: Source, packed: list[str]) -> bool:
    """Whether the model's initialization works when the `packed` linears have no `weight`.

    transformers runs it in that state, after loading a checkpoint.
    """
    model = generic_model(source, torch.float32)
    for name in packed:
        del model.get_submodule(name).weight
    for module in model.modules():
        module._is_hf_initialized = False
    for tensor in model.state_dict(keep_vars=True).values():
        tensor._is_hf_initialized = True
    try:
        model.initialize_weights()
    except AttributeError:
        return False
    return True


def _without_legacy_names(stored: str) -> str:
    """Rename a LayerNorm's `gamma` and `beta` to `weight` and `bias`, as transformers does."""
    return stored.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")


def is_near(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Whether the shapes are equal, and the error is small beside the norm of `wanted`."""
    return got.shape == wanted.shape and bool((got - wanted).norm() <= _TOLERANCE * wanted.norm())


def _record(calls: list[torch.Tensor], linear: nn.Module, arguments: tuple[Any, ...]) -> None:
    calls.append(arguments[0].clone())


class _Trial:
    """Runs the model on the CPU in float32. Each `check_` method refuses a model that breaks one assumption."""

    def __init__(self, source: Source, quantized: Collection[GroupId]) -> None:
        self._source, self._family, self._reader = source, source.architecture.family, WeightReader(source)
        self._generic = GenericModel(self._reader, torch.device("cpu"), torch.float32)
        self._layers = range(source.architecture.layers)
        self._groups = [self._family.linear_names(group) for group in sorted(quantized)]
        self._generator = torch.Generator().manual_seed(0)
        known = min(source.config.get("vocab_size") or 100, 100)
        self._tokens, self._others = torch.randint(known, (2, _SAMPLES, _POSITIONS), generator=self._generator)

    def check_tensors(self) -> None:
        """Check that the files hold every tensor under the expected name, and that none needs a wider dtype."""
        model, stored_names, tensors = self._generic.model, self._generic.stored_names, self._source.tensors
        buffers, kept_wide = dict(model.named_buffers()), getattr(model, "_keep_in_fp32_modules_strict", None) or ()
        for name, tensor in model.state_dict().items():
            stored = stored_names.get(name, name)
            if name not in buffers or stored not in tensors:
                require_tensor(tensors, stored, tuple(tensor.shape))
            if name.startswith(f"{self._generic.layers_name}.") and _without_legacy_names(stored) != self._on_disk(
                name
            ):
                raise self._refusal(f"transformers takes {name} from {stored}.")
            stays_wide = name in buffers or any(part in name for part in kept_wide)
            if stays_wide and tensors[stored].dtype == "float32" != self._source.dtype:
                raise self._refusal(f"it needs {stored} in float32. Pass --dtype float32.")

    def check_linears(self) -> None:
        """Check that the layers have no Linear beyond those in the files, and that all that is quantized is a Linear.

        A checkpoint's config tells a loader to quantize every Linear in a numbered layer that it does not name.
        """
        architecture, marker = self._source.architecture, f".{self._family.parts.layers}."
        stored = {name for group in architecture.group_ids() for name in self._family.linear_names(group)}
        for name, module in self._generic.model.named_modules():
            if isinstance(module, nn.Linear) and marker in f".{name}" and self._on_disk(name) not in stored:
                raise self._refusal(f"the linear {name} is not one of those that its weight files show.")
        for name in (name for group in self._groups for name in group):
            if not isinstance(module := self._module(name), nn.Linear):
                raise self._refusal(f"{name} is a {type(module).__name__}, not a Linear.", name)

    def check_passes(self) -> None:
        """Check that a pass with every layer loaded leaves the weights alone and calls each quantized linear.

        The checks that follow compare their results with this pass.
        """
        generic, calls, before = self._generic, list[nn.Module](), self._noise.sum()
        generic.load_surroundings()
        for layer in generic.layers:
            generic.load(generic.parameters_of(layer), self._stand_in)
        self._output, self._inputs = self._pass(self._tokens)
        if not self._noise.sum().equal(before):
            raise self._refusal("it changes its weights as it runs.")
        # A loader unpacks a weight when its linear is called.
        for name in (name for group in self._groups for name in group):
            if not self._inputs[name]:
                raise self._refusal(f"it does not call {name} as a module.", name)
        with ExitStack() as hooks, torch.no_grad(), suppress(Reached):
            for layer in generic.layers:
                hooks.enter_context(layer.register_forward_pre_hook(lambda called, _: calls.append(called)))
            if (head := generic.model.get_output_embeddings()) is not None:
                hooks.enter_context(head.register_forward_pre_hook(leave_before, with_kwargs=True))
            generic.whole(self._tokens)
        self._calls_each_once = calls == generic.layers

    @property
    def flattens_inputs(self) -> bool:
        return any(given.dim() < 3 for calls in self._inputs.values() for given in calls)

    def runs_in_windows(self, dtype: str, must: bool) -> bool:
        """Whether the layers run in windows and output `dtype`. With `must`, a model without windows is refused."""
        try:
            if self._family.hides_padding:
                self.check_inputs()
            self.check_layers_stand_alone()
        except Refusal:
            if must:
                raise
            return False
        if dtype == "float32":
            return True
        narrow = GenericModel(self._reader, torch.device("cpu"), torch_dtype(dtype))
        narrow.load_surroundings()
        narrow.load(narrow.parameters_of(narrow.layers[0]), self._stand_in)
        return narrow.run(self._tokens, range(1)).dtype == torch_dtype(dtype)

    def check_inputs(self) -> None:
        """Check that the model is causal, and that a group's linears are called once with one input, a row per token.

        Statistics are taken of a group's first linear, and without the padding that follows a sample.
        """
        output, inputs = self._pass(self._tokens[-1:, :_PREFIX])
        if output.shape != (1, _PREFIX, self._source.architecture.hidden):
            raise self._refusal("its layers do not hand on a row of its hidden size for each token.")
        if not is_near(output[0], self._output[-1, :_PREFIX]):
            raise self._refusal("a token's result depends on later tokens or on other samples, so it is not causal.")
        for first, *others in self._groups:
            (given, *more), alone = self._inputs[first], inputs[first][0].flatten(0, -2)
            rows = given.flatten(0, -2)
            if more or len(rows) != _SAMPLES * _POSITIONS or not is_near(alone, rows[-_POSITIONS:][:_PREFIX]):
                raise self._refusal(f"it does not call {first} once, with a row for each token.", first)
            for other in others:
                if len(self._inputs[other]) != 1 or not is_near(self._inputs[other][0], given):
                    raise self._refusal(f"{other} and {first}, which servers fuse, have different inputs.")

    def check_layers_stand_alone(self) -> None:
        """Check that running the layers one at a time gives the result of a whole pass.

        Two batches take turns, as in a window. That also shows any state that a layer leaves in a module.
        """
        if not self._calls_each_once:
            raise self._refusal(f"it does not run its layers once each, in their order. {_WITHOUT_DATA}")
        # As in a stage, no other layer has its weights.
        generic, batches = GenericModel(self._reader, torch.device("cpu"), torch.float32), (self._tokens, self._others)
        generic.load_surroundings()
        generic.learn_to_skip()
        hidden = [generic.run(tokens, range(0)) for tokens in batches]
        try:
            for index, layer in enumerate(generic.layers):
                generic.load(generic.parameters_of(layer), self._stand_in)
                hidden = [generic.run(t, range(index, index + 1), h) for t, h in zip(batches, hidden, strict=True)]
                release_parameters(layer)
        except QuantrunError:
            raise
        except Exception:  # As when a layer finds None in place of what an earlier one made.
            hidden = []
        if not hidden or not is_near(hidden[0], self._output):
            raise self._refusal(
                f"it carries state between layers, which cannot be calibrated a window at a time. {_WITHOUT_DATA}"
            )

    @cached_property
    def _noise(self) -> torch.Tensor:
        in_layers = (
            tensor for name, tensor in self._source.tensors.items() if name.startswith(f"{self._family.layers}.")
        )
        noise = torch.empty(max(math.prod(tensor.shape) for tensor in in_layers))
        return noise.normal_(std=self._source.architecture.hidden**-0.5, generator=self._generator)

    def _stand_in(self, stored: str) -> torch.Tensor:
        """Return noise in place of a stored matrix. Vectors are read from the files."""
        shape = self._source.tensors[stored].shape
        return self._noise[: math.prod(shape)].view(shape) if len(shape) > 1 else self._reader.read(stored)

    def _pass(self, tokens: torch.Tensor) -> tuple[torch.Tensor, Inputs]:
        """Run all layers, and return their output and the inputs of the quantized linears."""
        inputs: Inputs = defaultdict(list)
        with ExitStack() as hooks:
            for name in (name for group in self._groups for name in group):
                hooks.enter_context(self._module(name).register_forward_pre_hook(partial(_record, inputs[name])))
            return self._generic.run(tokens, self._layers), inputs

    def _on_disk(self, name: str) -> str:
        """Return the name on disk for a name in the model's layers, or "" for one outside them."""
        prefix = f"{self._generic.layers_name}."
        return f"{self._family.layers}.{name.removeprefix(prefix)}" if name.startswith(prefix) else ""

    def in_model(self, stored: str) -> str:
        """Return the model's name for a name on disk that lies in the layers."""
        return self._generic.layers_name + stored.removeprefix(self._family.layers)

    def _module(self, stored: str) -> nn.Module:
        module: nn.Module = self._generic.model.get_submodule(self.in_model(stored))
        return module

    def _refusal(self, reason: str, linear: str | None = None) -> Refusal:
        path = linear and linear[len(self._family.layers) + 1 :].partition(".")[2]
        return generic_refusal(self._family.name, reason + (f" Pass --ignore '*.{path}'." if path else ""))
