"""The source as transformers builds it, with its parameters on the meta device."""

import weakref
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from quantrun.data.tokenizer import transformers_config
from quantrun.errors import Refusal
from quantrun.families import LinearGroup
from quantrun.sources.architecture import Architecture
from quantrun.sources.source import Source, require_tensor


def _built(source: Source, config: Any) -> Any:
    family = source.architecture.family
    return (
        getattr(transformers, family.architecture)
        ._from_config(config, attn_implementation=family.attention_kernel)
        .eval()
    )


def empty_model(source: Source) -> Any:
    try:
        with torch.device("meta"):
            return _built(source, transformers_config(source))
    except Exception as error:  # transformers validates a config with errors of many types.
        reason = " ".join(str(error).split())[:300]
        raise Refusal(f"transformers cannot build the model in {source.folder}: {reason}") from None


def empty_decoder(source: Source, device: torch.device) -> Any:
    decoder = empty_model(source).get_submodule(source.architecture.family.decoder)
    # Its frequencies are computed, not stored, so the meta device left them empty.
    decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(device)
    for index, layer in enumerate(decoder.layers):
        for group in source.architecture.groups_of(index):
            if group.joined_as:
                _part(layer, group, source.architecture)
    return decoder


def _part(layer: torch.nn.Module, group: LinearGroup, architecture: Architecture) -> None:
    """Puts a group's own linears in the place of the one that joins them, so that each can be sharded by its heads."""
    parent_path, _, name = group.joined_as.rpartition(".")
    parent = layer.get_submodule(parent_path)
    for path in group.linears:
        layer.set_submodule(path, torch.nn.Linear(*architecture.linear_shapes()[path][::-1], bias=False, device="meta"))
    delattr(parent, name)
    # A strong reference would be a cycle, and keep the weights of an unloaded layer until the next collection.
    own = weakref.proxy(layer)
    vars(parent)[name] = lambda inputs: torch.cat([own.get_submodule(path)(inputs) for path in group.linears], dim=-1)


def model_without_layers(source: Source) -> Any:
    """Its buffers are real, as no file holds those that are computed."""

    def to_meta(module: Any, name: str, parameter: torch.nn.Parameter | None) -> Any:
        return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))

    config = transformers_config(source)
    config.get_text_config().num_hidden_layers = 0
    with register_module_parameter_registration_hook(to_meta):
        return _built(source, config).requires_grad_(False)


def check_tensors(source: Source, model: Any) -> None:
    """Refuse a source that lacks a parameter of `model`."""
    architecture, family = source.architecture, source.architecture.family
    embedding, head = (f"{module}.weight" for module in (family.embedding, family.head))
    joined = tuple(f"{group.joined_as}.weight" for group in family.groups if group.joined_as)
    towers = {family.in_model(name): name for name in source.tensors if family.is_of_vision(name)}
    for own, parameter in model.named_parameters(remove_duplicate=False):
        name = family.on_disk(own)
        # The source has been checked for each of the linears that such a parameter holds.
        if ".experts." in name or name.endswith(joined):
            continue
        # A tower may be stored under either of two prefixes.
        name = towers.get(own, name)
        shared = name == embedding or (name == head and architecture.tied)
        require_tensor(source.tensors, source.embedding_tensor if shared else name, tuple(parameter.shape))
