"""Which of a source's tensors make each parameter of transformers' model, by transformers' own conversion mapping."""

import copy
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from quantrun.errors import Refusal, first_line
from quantrun.models.architecture import Layer, is_within
from quantrun.models.describe import cannot_take
from quantrun.models.source import Source, require_tensor

# The parameters in which a module on transformers' experts interface holds all its experts.
STACKS = ("gate_up_proj", "up_proj", "down_proj", "gate_up_proj_bias", "up_proj_bias", "down_proj_bias")


@dataclass
class Origin:
    """The stored tensors of one parameter or buffer, or of the several that one conversion makes."""

    # The name in the model of the first that it makes.
    target: str
    # Each stored tensor's name, with the converter's pattern that it matches.
    stored: list[tuple[str, str | None]] = field(default_factory=list)
    converter: Any = None

    @property
    def names(self) -> list[str]:
        return [name for name, _ in self.stored]

    @property
    def operations(self) -> list[tuple[str, Any]]:
        """The class name of each of the converter's operations, with the axis along which it works."""
        steps = self.converter.operations if self.converter else ()
        return [(type(step).__name__, getattr(step, "dim", None)) for step in steps]

    def make(self, read: Callable[[str], torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
        """Return the tensors that it makes, by their names in the model."""
        if not self.converter:
            return {self.target: read(self.names[0])}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.stored:
            converter.add_tensor(self.target, name, pattern, read(name))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: tensor[0] if isinstance(tensor, list) else tensor for name, tensor in made.items()}


class Binding:
    """Matches a source with the model that transformers builds for it. Refuses a source that lacks a tensor of it."""

    def __init__(self, source: Source, model: Any) -> None:
        self._source, self._architecture, self._model = source, source.architecture, model
        self._state = model.state_dict(keep_vars=True)
        rules = get_model_conversion_mapping(model)
        self._renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        self._converters: list[Any] = [rule for rule in rules if isinstance(rule, WeightConverter)]
        # By the name in the model. Tied tensors, and those of one conversion, share an origin.
        self.origins: dict[str, Origin] = {}
        # The stored tensors for which the model has no place.
        self.unused: list[str] = []
        # By layer: the name in the model of its experts' module, where that stacks them.
        self.stacked_experts: dict[int, str] = {}
        # The parts of each stored tensor that the source lists split, and the shapes of all as they are stored.
        self._joined: dict[str, list[str]] = {}
        self._shapes = {name: tensor.shape for name, tensor in source.tensors.items()}
        self._transposed: set[str] = set()
        self._targets: dict[str, str] = {}
        for index, layer in enumerate(self._architecture.by_layer):
            self._restore_layout(index, layer)
        for name in sorted(self._shapes, key=dot_natural_key):
            self._bind(name)
        self.layer_names = [self._layer_name(index) for index in range(self._architecture.layers)]
        self._share_with_twins()

    def in_model(self, stored: str) -> tuple[str, str | None]:
        """Return the name that transformers gives a stored tensor, and the pattern of the converter that takes it."""
        prefix = self._model.base_model_prefix
        target, pattern = rename_source_key(stored, self._renamings, self._converters, prefix, self._state)
        if target not in self._state and stored in self._state:
            return stored, None
        return target, pattern

    def conversion_of(self, stored: str) -> tuple[list[tuple[str, Any]], int] | None:
        """Return the operations that transformers applies to a stored tensor, and its place among their inputs."""
        pattern = self.in_model(stored)[1]
        converter = next((rule for rule in self._converters if pattern in rule.source_patterns), None)
        return (Origin("", [], converter).operations, converter.source_patterns.index(pattern)) if converter else None

    @property
    def splits_weights(self) -> bool:
        """Whether a conversion makes several tensors of a module's `weight`."""
        return any(len(rule.target_patterns) > 1 and _takes_weights(rule) for rule in self._converters)

    @property
    def converts_weights(self) -> bool:
        """Whether a conversion takes a stored `weight`, other than those of stacked experts."""
        return any(origin.converter and _takes_weights(origin.converter) for origin in self.origins.values())

    def origin_of(self, stored: str) -> Origin | None:
        """Return the origin that a stored tensor is part of, or None if the model has no place for it."""
        return self.origins[self._targets[stored]] if stored in self._targets else None

    def stored_reader(self, read: Callable[[str], torch.Tensor]) -> Callable[[str], torch.Tensor]:
        """Turn a function that reads the source's tensors into one that reads them as they are stored."""

        def read_stored(name: str) -> torch.Tensor:
            tensor = torch.cat(list(map(read, self._joined[name]))) if name in self._joined else read(name)
            return tensor.T if name in self._transposed else tensor

        return read_stored

    def check(self) -> None:
        """Refuse a source that lacks a tensor of the model, or has one of another shape."""
        optional = "|".join(self._model._keys_to_ignore_on_load_missing or ())
        buffers, tensors = dict(self._model.named_buffers()), self._source.tensors
        stacks = {f"{module}.{name}" for module in self.stacked_experts.values() for name in STACKS}
        for name, tensor in self._state.items():
            if name in stacks:
                continue
            if (origin := self.origins.get(name)) is None:
                if name not in buffers and not (optional and re.search(optional, name)):
                    raise Refusal(f"the model's config calls for the tensor {name}, which its weight files lack.")
                continue
            stored = origin.names[0]
            shape = self._converted_shape(origin, name) if origin.converter else self._shapes[stored]
            first = self._joined.get(stored, [stored])[0]
            if shape != tensor.shape:
                raise Refusal(
                    f"{stored} in {tensors[first].file} has the shape {list(shape)}, "
                    f"but the config calls for {list(tensor.shape)}."
                )
            if name not in buffers and tensor.is_floating_point():
                require_tensor(tensors, first, tensors[first].shape)

    def surplus(self) -> tuple[str, ...]:
        """Return the tensors for which the model has no place, and which it does not expect in its files either."""
        expected = "|".join(self._model._keys_to_ignore_on_load_unexpected or ()) or "$^"
        architecture = self._architecture

        def is_kept(name: str) -> bool:
            is_beside = any(is_within(name, module) for module in (*architecture.mtp, *architecture.towers))
            place = architecture.place_of(name)
            is_linear = bool(place and architecture.by_layer[place[0]].group_of(place[1].rpartition(".")[0]))
            # A bias that the config switches off is surplus. If it were kept, nemo and trtllm would switch it on.
            if name.endswith(".bias") and (weight := self.origin_of(name.removesuffix("bias") + "weight")):
                is_linear &= not weight.target.endswith(".weight")
            is_expected = re.search(expected, name) or re.search(expected, self.in_model(name)[0])
            return bool(is_beside or is_linear or is_expected)

        return tuple(name for name in self.unused if not is_kept(name))

    def _converted_shape(self, origin: Origin, name: str) -> tuple[int, ...]:
        try:
            return tuple(origin.make(lambda n: torch.empty(self._shapes[n], device="meta"), self._model)[name].shape)
        except Exception as error:  # Each of transformers' operations has errors of its own.
            raise Refusal(f"transformers cannot make {name} from {origin.names[0]}: {first_line(error)}") from None

    def _restore_layout(self, index: int, layer: Layer) -> None:
        """List a layer's linears as transformers expects them on disk. Experts that it stacks are set aside."""
        prefix = self._architecture.module_name(index, "")
        if layer.experts and (module := self._stacking_module(index, layer)):
            self.stacked_experts[index] = module
        for group in layer.all_groups:
            if group.expert is not None and index in self.stacked_experts:
                for name in (f"{prefix}{path}.{kind}" for path in group.linears for kind in ("weight", "bias")):
                    self._shapes.pop(name, None)
                continue
            for kind in ("weight", "bias") if group.joined_as else ():
                parts = [f"{prefix}{path}.{kind}" for path in group.linears]
                if [self._shapes.pop(part) for part in parts if part in self._shapes]:
                    self._joined[name := f"{prefix}{group.joined_as}.{kind}"] = parts
                    self._shapes[name] = group.shape[: 1 + (kind == "weight")]
            for path, shape in group.stored_shapes.items() if self._architecture.is_transposed else ():
                self._shapes[f"{prefix}{path}.weight"] = shape[::-1]
                self._transposed.add(f"{prefix}{path}.weight")

    def _stacking_module(self, index: int, layer: Layer) -> str | None:
        """Return the name of the module that stacks a layer's experts, or None if each is a module of its own."""
        experts, prefix = layer.experts, self._architecture.module_name(index, "")
        assert experts
        single = f"{experts.path}.0.{experts.linears[-1]}.weight"
        for path in (*([experts.stacks.down] if experts.stacks else []), single, f"{experts.path}.down_proj"):
            if (target := self.in_model(prefix + path)[0]) in self._state:
                if self._state[target].dim() == 2:
                    return None
                if target.endswith(".down_proj"):
                    return target.rpartition(".")[0]
        raise cannot_take(
            self._architecture.model_type, f"transformers holds {prefix}{experts.path} outside its experts interface."
        )

    def _bind(self, name: str) -> None:
        target, pattern = self.in_model(name)
        if target not in self._state:
            self.unused += self._joined.get(name, [name])
            return
        converter = next((rule for rule in self._converters if pattern in rule.source_patterns), None)
        origin = self.origins.setdefault(target, Origin(target, converter=converter))
        origin.stored.append((name, pattern))
        self._targets[name] = target
        if converter:
            origin.stored.sort(key=lambda stored: converter.source_patterns.index(stored[1]))
            for other in converter.target_patterns[1:]:
                self.origins[target.replace(converter.target_patterns[0], other)] = origin

    def _layer_name(self, index: int) -> str:
        """Return a layer's name in the model: the start of its tensors' names, up to the number."""
        stored = self._architecture.layer_names[index]
        number = stored.rpartition(".")[2]
        target = next((target for name, target in self._targets.items() if is_within(name, stored)), "")
        if f".{number}." not in target:
            raise cannot_take(self._architecture.model_type, f"transformers has no layer for the tensors of {stored}.")
        return f"{target.partition(f'.{number}.')[0]}.{number}"

    def _share_with_twins(self) -> None:
        """Give a tied tensor that is not stored the origin of one that it is tied to."""
        twins = defaultdict[int, list[str]](list)
        for name, tensor in self._state.items():
            twins[id(tensor)].append(name)
        for names in twins.values():
            if stored := next((self.origins[name] for name in names if name in self.origins), None):
                self.origins |= {
                    name: Origin(name, stored.stored, stored.converter) for name in names if name not in self.origins
                }


def _takes_weights(converter: Any) -> bool:
    """Whether transformers would put the dequantizing of a checkpoint before this conversion."""
    return all(pattern.rstrip("$").endswith(".weight") for pattern in converter.source_patterns)
