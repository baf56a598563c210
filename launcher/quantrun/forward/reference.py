"""The passes of transformers' unchanged model that a trial compares with, on random weights and a few tokens."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from quantrun.errors import Refusal
from quantrun.forward.layers import Sharding
from quantrun.forward.model import (
    Handed,
    Inputs,
    Reached,
    StagedModel,
    hidden_states,
    output_rows,
    passed_through,
    without_gpu_kernels,
)
from quantrun.forward.stand_ins import StandIns
from quantrun.models.binding import STACKS
from quantrun.models.source import Source
from quantrun.models.weights import HOST

# The rows of the head that a trial multiplies. Their logits are repeated for the rest.
_HEAD_ROWS = 64
# The attributes by which a module knows its own layer, or another.
_LAYER_NUMBER = re.compile(r"layer_(idx|id|index|number|num)$")


# Far above float32's noise from another order of summation.
_TOLERANCE = 1e-4


class Call(NamedTuple):
    """A module's arguments, as they were before it ran."""

    arguments: tuple[Any, ...]
    options: dict[str, Any]

    @classmethod
    def of(cls, arguments: tuple[Any, ...], options: dict[str, Any]) -> "Call":
        return cls(tuple(map(_copied, arguments)), {name: _copied(value) for name, value in options.items()})

    def repeat(self, module: nn.Module) -> tuple[Any, dict[str, Any]]:
        """Call a module with copies of the arguments, and return its result and the keywords as it has left them."""
        arguments, options = Call.of(*self)
        with torch.no_grad(), without_gpu_kernels():
            return module(*arguments, **options), options


def _copied(value: Any) -> Any:
    return (
        value.clone() if isinstance(value, torch.Tensor) else copy.copy(value) if isinstance(value, Mapping) else value
    )


@dataclass
class Pass:
    """What happened in one forward pass."""

    tokens: torch.Tensor
    # The layers in the order of their calls, and for each tried one its call and its result.
    order: list[int] = field(default_factory=list)
    calls: dict[int, Call] = field(default_factory=dict)
    # The input of each call of a linear, by its layer and its stored path.
    inputs: dict[tuple[int, str], list[torch.Tensor]] = field(default_factory=lambda: defaultdict(list))
    # The linears that did not give the product of their input and weight.
    odd_linears: set[tuple[int, str]] = field(default_factory=set)
    # The keywords into which a layer wrote, and the places in a layer's result that were passed to a later one.
    written: set[str] = field(default_factory=set)
    passed_on: set[int] = field(default_factory=set)
    # What the last layer returned and was called with, and the model's output if its head was run.
    returned: Any = None
    options: dict[str, Any] = field(default_factory=dict)
    output: torch.Tensor | None = None

    @property
    def hidden(self) -> torch.Tensor:
        return hidden_states(self.returned)


class TrialModel(StagedModel):
    """A model with random weights, in which only the first layer of each kind does any work.

    The others return their input. That makes the trial of a large model as short as that of a few layers.
    """

    def __init__(
        self, source: Source, stand_ins: StandIns, sharding: Sharding | None = None, like: "TrialModel | None" = None
    ) -> None:
        """The same layers work as in the model `like`."""
        reader = copy.copy(stand_ins)
        reader.source = replace(source, dtype="float32")
        super().__init__(reader, HOST, torch.float32, sharding)
        kinds = [self._kind_of(index) for index in range(len(self.layers))]
        # For each layer, the tried one that stands for it. Trying the second and last shows what passes between them.
        firsts = [index if index in (1, len(kinds) - 1) else kinds.index(kind) for index, kind in enumerate(kinds)]
        self.first_alike: list[int] = like.first_alike if like else firsts
        self.tried = sorted({*self.first_alike})
        self._last_returned: Any = None
        for index, layer in enumerate(self.layers):
            layer.register_forward_hook(lambda _, __, returned: setattr(self, "_last_returned", returned))
            if index not in self.tried:
                vars(layer)["forward"] = self._idle
        if isinstance(self.head, nn.Linear):
            self.loader.load(name for name, _ in self.head.named_parameters(self._head_name or ""))
            vars(self.head)["forward"] = partial(_few_logits, self.head)
        else:
            self.load_head()

    def _idle(self, *arguments: Any, **options: Any) -> Any:
        returned = tuple(self._last_returned) if isinstance(self._last_returned, list) else self._last_returned
        return passed_through(Handed(returned, {}), *arguments, **options)

    def _kind_of(self, index: int) -> Any:
        """Return a key that is equal for layers with the same tensors, modules and settings."""
        config = self.model.config.get_text_config()
        modules = [(name, _settings_of(module)) for name, module in self.layers[index].named_modules()]
        layer_types = getattr(config, "layer_types", None) or ()
        return id(self.architecture.by_layer[index]), modules, layer_types[index : index + 1]


def _settings_of(module: nn.Module) -> Any:
    """Return what a module may behave by, apart from its parameters: a limit on its values, say, or a hook."""
    plain = {name: value for name, value in vars(module).items() if isinstance(value, int | float | str | None)}
    changes = "forward" in vars(module), len(module._forward_hooks), len(module._forward_pre_hooks)
    return type(module), changes, {name: value for name, value in plain.items() if not _LAYER_NUMBER.search(name)}


def _few_logits(head: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    logits = nn.functional.linear(hidden, head.weight[:_HEAD_ROWS])
    return logits[..., torch.arange(head.out_features) % logits.shape[-1]]


class Reference(TrialModel):
    """Keeps all of transformers' modules, its stacked experts included, and records what they do."""

    def __init__(self, source: Source, stand_ins: StandIns) -> None:
        traits = replace(source.architecture.traits, embedding_rows="all")
        super().__init__(replace(source, architecture=replace(source.architecture, traits=traits)), stand_ins)
        binding = self.loader.binding
        for index in self.tried:
            if module := binding.stacked_experts.get(index):
                self._load_stacks(index, module, stand_ins)
            self.loader.load_rest(binding.layer_names[index])

    def _load_stacks(self, index: int, name: str, stand_ins: StandIns) -> None:
        module, stacks = self.model.get_submodule(name), stand_ins.stacks(index)
        if hasattr(module, "config"):
            # The other implementations would copy the stacks, whose experts overlap here.
            module.config = copy.copy(module.config)
            module.config._experts_implementation_internal = "eager"
        names = [stack for stack in STACKS if getattr(module, stack, None) is not None]
        for stack, (path, tensor) in zip(sorted(names, key=lambda n: ("down" in n, n)), stacks.items(), strict=True):
            stored, shape = self.architecture.module_name(index, path), getattr(module, stack).shape
            is_transposed = (found := self.loader.binding.conversion_of(stored)) and found[0] == [("Transpose", None)]
            tensor = tensor.transpose(1, 2) if is_transposed and tensor.shape != shape else tensor
            if tensor.shape != shape:
                raise Refusal(
                    f"the experts in {self.architecture.layer_names[index]} make a stack of {list(tensor.shape)}, but "
                    f"the config calls for {list(shape)}."
                )
            self.loader.assign(f"{name}.{stack}", tensor)

    def record(self, tokens: torch.Tensor, with_head: bool = False) -> Pass:
        """Run the model on `tokens`, up to its last layer or through its head."""
        seen, binding = Pass(tokens), self.loader.binding
        with ExitStack() as hooks, suppress(Reached):
            for index, layer in enumerate(self.layers):
                hooks.enter_context(layer.register_forward_pre_hook(partial(_before, seen, index), with_kwargs=True))
                hooks.enter_context(layer.register_forward_hook(partial(_after, seen, index), with_kwargs=True))
            for index in self.tried:
                groups = self.architecture.by_layer[index].groups
                for path in (path for group in groups for path in group.stored_shapes):
                    if origin := binding.origin_of(self.architecture.module_name(index, f"{path}.weight")):
                        linear = self.model.get_submodule(origin.target.removesuffix(".weight"))
                        hooks.enter_context(linear.register_forward_hook(partial(_linear, seen, (index, path))))
            if not with_head:
                hooks.enter_context(self.layers[-1].register_forward_hook(_stop))
            seen.output = output_rows(self.whole(Inputs(tokens)))
        return seen


def _before(seen: Pass, index: int, layer: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
    seen.order.append(index)
    seen.calls[index] = Call.of(arguments, options)
    for place, value in enumerate(seen.returned) if isinstance(seen.returned, tuple | list) else ():
        if value is not None and any(value is given for given in (*arguments, *options.values())):
            seen.passed_on.add(place)


def _after(seen: Pass, index: int, layer: nn.Module, arguments: Any, options: dict[str, Any], returned: Any) -> None:
    for name, value in options.items():
        before = seen.calls[index].options[name]
        if isinstance(value, MutableMapping) and any(value[key] is not before.get(key) for key in value):
            seen.written.add(name)
    seen.returned, seen.options = returned, options


def _linear(seen: Pass, key: tuple[int, str], linear: Any, arguments: Any, returned: Any) -> None:
    if arguments:
        seen.inputs[key].append(arguments[0].clone())
    if isinstance(linear, nn.Linear) and type(linear).forward is not nn.Linear.forward:
        plain = nn.functional.linear(arguments[0], linear.weight, linear.bias) if len(arguments) == 1 else None
        if plain is None or not isinstance(returned, torch.Tensor) or not is_near(returned, plain):
            seen.odd_linears.add(key)


def _stop(*_: Any) -> None:
    raise Reached(None)


def is_near(got: Any, wanted: Any) -> bool:
    """Whether two tensors, or nests of them, have equal shapes, and an error that is small beside `wanted`."""
    if isinstance(wanted, Mapping):
        return got.keys() == wanted.keys() and all(is_near(got[key], wanted[key]) for key in wanted)
    if isinstance(wanted, tuple | list):
        return len(got) == len(wanted) and all(map(is_near, got, wanted))
    if not isinstance(wanted, torch.Tensor) or not isinstance(got, torch.Tensor):
        return not isinstance(wanted, torch.Tensor) and not isinstance(got, torch.Tensor)
    if got.shape != wanted.shape or not wanted.is_floating_point():
        return got.equal(wanted)
    # Some models mask logits with the least float, or with minus infinity.
    got, wanted = (tensor.clamp(min=-1e4) for tensor in (got, wanted))
    return bool((got - wanted).norm() <= _TOLERANCE * wanted.norm())
