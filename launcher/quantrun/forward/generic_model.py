"""A model without a family record, run by its own forward pass, which is entered and left at any layer."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key

from quantrun.forward.build import generic_model
from quantrun.forward.embedding import Reached, UsedRows
from quantrun.forward.transfers import to_device
from quantrun.models.generic import generic_refusal
from quantrun.models.source import Source
from quantrun.models.weights import WeightReader

_HIDDEN = "hidden_states"
# A layer returns its output alone (0), or first in a tuple of some length.
_RETURN_LENGTHS = (0, 1, 2, 3, 4)


class GenericModel:
    """Runs any range of a model's layers through the model's own forward pass, and skips the others.

    Masks, positions and whatever else the model derives from the tokens are made anew in every pass.
    """

    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        self._reader, self._device, self._dtype = reader, device, dtype
        self._architecture = reader.source.architecture
        self.model = generic_model(reader.source, dtype)
        self.stored_names = stored_names_of(self.model, reader.source)
        self.layers_name = self._find_layers()
        self.layers: list[nn.Module] = list(self.model.get_submodule(self.layers_name))
        # The token between the two texts of a pair, for a model that tells them apart.
        self.separator: int | None = None
        self._return_length = 0
        self._rows: UsedRows | None = None

    def load_surroundings(self) -> None:
        """Load every buffer and the parameters outside the layers, except the head and the embedding's unused rows."""
        names = {module: name for name, module in self.model.named_modules()}
        embedding, left_out = self.model.get_input_embeddings(), [f"{self.layers_name}."]
        if (head := self.model.get_output_embeddings()) is not None:
            left_out.append(f"{names[head]}.")
        if isinstance(embedding, nn.Embedding):
            left_out.append(f"{names[embedding]}.weight")
            self._rows = UsedRows(embedding, self._reader, self.stored_names[left_out[-1]], self._device, self._dtype)
        parameters = (name for name, _ in self.model.named_parameters(remove_duplicate=False))
        self.load(name for name in parameters if not name.startswith(tuple(left_out)))
        for name, buffer in self.model.named_buffers():
            stored = self._reader.read(self.stored_names[name]) if name in self.stored_names else buffer
            buffer.data = stored.to(self._device, buffer.dtype)

    def load(self, names: Iterable[str], read: Callable[[str], torch.Tensor] | None = None) -> None:
        """Load the parameters that have these names in the model. `read` gives a tensor by its name on disk."""
        read = read or self._reader.read
        tensors = {name: read(self.stored_names[name]).to(self._device, self._dtype) for name in names}
        self.model.load_state_dict(tensors, strict=False, assign=True)

    def load_head(self) -> None:
        if (head := self.model.get_output_embeddings()) is not None:
            self.load(self.parameters_of(head))

    def release_embedding(self) -> None:
        if self._rows:
            self._rows.release()

    def parameters_of(self, module: nn.Module) -> list[str]:
        """Return the full names of a module's parameters, as `load` takes them."""
        prefix = next(name for name, other in self.model.named_modules() if other is module)
        return [name for name, _ in module.named_parameters(prefix, remove_duplicate=False)]

    def whole(self, tokens: torch.Tensor) -> Any:
        """Call the model's forward pass on `tokens`, which are on the host, and return its output."""
        tokens = self._rows.send(tokens) if self._rows else to_device(tokens, self._device)
        family, inputs = self._architecture.family, {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if family.kind == "decoder":
            return self.model(**inputs, use_cache=False)
        if self.separator is not None:
            # As BERT's tokenizer marks the second text of a pair.
            ends = tokens.eq(self.separator).long()
            inputs["token_type_ids"] = (ends.cumsum(1) - ends).clamp(max=1)
        has_choices = family.architecture.endswith("MultipleChoice")
        return self.model(**{name: tensor[:, None] if has_choices else tensor for name, tensor in inputs.items()})

    @torch.no_grad()
    def run(self, tokens: torch.Tensor, layers: range, hidden: torch.Tensor | None = None) -> torch.Tensor:
        """Return the hidden states after `layers`. `hidden` is the input of the first, which layer 0 can do without."""
        with ExitStack() as changes:
            self._skip(self.layers[: layers.start], changes)
            if hidden is not None:
                # A copy, as a layer may add to its input in place.
                enter, first = partial(_enter, hidden.clone()), self.layers[layers.start]
                changes.enter_context(first.register_forward_pre_hook(enter, prepend=True, with_kwargs=True))
            if layers.stop < len(self.layers):
                leave = self.layers[layers.stop].register_forward_pre_hook(leave_before, with_kwargs=True)
            else:
                leave = self.layers[-1].register_forward_hook(_leave_after)
            changes.enter_context(leave)
            try:
                self.whole(tokens)
            except Reached as reached:
                return reached.hidden
        raise generic_refusal(self._architecture.family.name, "its forward pass does not call each of its layers.")

    @torch.no_grad()
    def after_layers(self, tokens: torch.Tensor, hidden: torch.Tensor) -> Any:
        """Return the model's output, given that of its last layer."""
        with ExitStack() as changes:
            self._skip(self.layers, changes)
            changes.enter_context(self.layers[-1].register_forward_pre_hook(partial(_enter, hidden), with_kwargs=True))
            return self.whole(tokens)

    def _skip(self, layers: list[nn.Module], changes: ExitStack) -> None:
        for layer in layers:
            vars(layer)["forward"] = partial(_skipped, self._return_length)
            changes.callback(vars(layer).pop, "forward")

    def learn_to_skip(self) -> None:
        """Find out what a skipped layer must return: a tensor, or a tuple of which length.

        It runs a pass, so it must come before any hook that measures.
        """
        tokens, last = torch.ones(1, 3, dtype=torch.long), len(self.layers) - 1
        for length in _RETURN_LENGTHS:
            self._return_length = length
            with suppress(Exception):  # The model's own code fails in any way on a length that it does not expect.
                if self.run(tokens, range(last, last)).shape == (1, 3, self._architecture.hidden):
                    return
        raise generic_refusal(
            self._architecture.family.name, "its layers hand on more than one tensor of its hidden size."
        )

    def _find_layers(self) -> str:
        """Return the model's name for its list of layers, which may differ from the name on disk."""
        family, count = self._architecture.family, self._architecture.layers
        ending = f".0.{family.groups[0].linears[0]}.weight"
        first = next((path for path, stored in self.stored_names.items() if stored == family.layers + ending), "")
        name = first.removesuffix(ending)
        if name == first or name.rpartition(".")[2] != family.parts.layers:
            raise generic_refusal(family.name, f"transformers has no parameter by the name {family.layers}{ending}.")
        layers = self.model.get_submodule(name)
        if not isinstance(layers, nn.ModuleList) or len(layers) != count:
            raise generic_refusal(family.name, f"its config does not make {name} a list of the {count} stored layers.")
        return name


def stored_names_of(model: Any, source: Source) -> dict[str, str]:
    """Map the model's name of each tensor to its name on disk, for those that transformers would load unchanged.

    A tied tensor may be stored under any of its names.
    """
    state = model.state_dict(keep_vars=True)
    renamings = [entry for entry in get_model_conversion_mapping(model) if isinstance(entry, WeightRenaming)]
    stored = {
        name if name in state else rename_source_key(name, renamings, [], model.base_model_prefix, state)[0]: name
        for name in source.tensors
    }
    twins = defaultdict[int, list[str]](list)
    for name, tensor in state.items():
        twins[id(tensor)] += [stored[name]] if name in stored else []
    return {name: stored.get(name, found[0]) for name, tensor in state.items() if (found := twins[id(tensor)])}


def release_parameters(module: nn.Module) -> None:
    """Free a module's parameters by moving them to the meta device. Buffers stay, as no file holds computed ones."""
    module.load_state_dict(
        {name: tensor.to("meta") for name, tensor in module.named_parameters()}, strict=False, assign=True
    )


def layer_output(returned: Any) -> torch.Tensor:
    """Return the hidden states among what a layer returned."""
    output: torch.Tensor = returned[0] if isinstance(returned, tuple | list) else returned
    return output


def leave_before(layer: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
    """End the forward pass with this module's input, as a forward pre-hook."""
    raise Reached(arguments[0] if arguments else options[_HIDDEN])


def _leave_after(layer: nn.Module, arguments: Any, returned: Any) -> None:
    raise Reached(layer_output(returned))


def _enter(hidden: torch.Tensor, layer: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
    """Replace a layer's input with `hidden`, as a forward pre-hook."""
    return ((hidden, *arguments[1:]), options) if arguments else ((), {**options, _HIDDEN: hidden})


def _skipped(length: int, *arguments: Any, **options: Any) -> Any:
    """Stand in for a layer's forward pass: return its input, alone or first in a tuple of `length`."""
    hidden = arguments[0] if arguments else options[_HIDDEN]
    return (hidden, *[None] * (length - 1)) if length else hidden
