"""Building a source's model in transformers with its parameters on the meta device, and checking its tensors by it."""

import weakref
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook

from quantrun.errors import Refusal
from quantrun.models.auto import transformers_config
from quantrun.models.families import LinearGroup
from quantrun.models.source import Source, require_tensor
from quantrun.models.weights import WeightReader

_AUTO_CLASSES = {"decoder": "AutoModelForCausalLM", "encoder": "AutoModel", "encoder_decoder": "AutoModelForSeq2SeqLM"}


def empty_model(source: Source) -> Any:
    """Build a model that has a family record, with its parameters and buffers on the meta device."""
    try:
        with torch.device("meta"):
            return _built(source, transformers_config(source))
    except Exception as error:  # transformers validates a config with errors of many types.
        raise _cannot_build(source, error) from None


def generic_model(source: Source, dtype: torch.dtype) -> Any:
    """Build a model that has no family record, with its parameters on the meta device and real buffers."""
    try:
        with register_module_parameter_registration_hook(_to_meta):
            config, family = transformers_config(source), source.architecture.family
            if family.kind != "decoder" and hasattr(transformers, family.architecture):
                model = getattr(transformers, family.architecture)._from_config(config, dtype=dtype)
            else:
                auto_class = getattr(transformers, _AUTO_CLASSES[family.kind])
                model = auto_class.from_config(config, dtype=dtype, trust_remote_code=source.trusts_code)
    except Exception as error:  # transformers validates a config with errors of many types.
        raise _cannot_build(source, error) from None
    return model.eval().requires_grad_(False)


def model_without_layers(source: Source) -> Any:
    """Build the model with no decoder layers and empty parameters. Buffers are real, as no file holds computed ones."""
    config = transformers_config(source)
    config.get_text_config().num_hidden_layers = 0
    with register_module_parameter_registration_hook(_to_meta):
        return _built(source, config).requires_grad_(False)


def empty_decoder(reader: WeightReader, device: torch.device, dtype: torch.dtype) -> Any:
    """Build the decoder with empty layers, in which each of the family's linears is an `nn.Linear`.

    Only its position encoding is real: the learned table, or RoPE's frequencies.
    """
    architecture, family = reader.source.architecture, reader.source.architecture.family
    decoder = empty_model(reader.source).get_submodule(family.decoder)
    if positions := family.parts.positions:
        table = reader.read(f"{family.root}.{positions}.weight").to(device, dtype)
        decoder.set_submodule(positions, torch.nn.Embedding.from_pretrained(table))
    else:
        # RoPE's frequencies are computed, not stored, so the meta device left them empty.
        decoder.rotary_emb = type(decoder.rotary_emb)(decoder.config).to(device)
    for index, layer in enumerate(decoder.get_submodule(family.parts.layers)):
        for group in architecture.groups_of(index):
            for path in group.linears if group.joined_as or family.is_transposed else ():
                outputs, inputs = architecture.linear_shapes()[path]
                layer.set_submodule(path, torch.nn.Linear(inputs, outputs, architecture.has_bias(path), "meta"))
            if group.joined_as:
                _join(layer, group)
    return decoder


def load_final_norm(decoder: Any, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> torch.nn.Module:
    family = reader.source.architecture.family
    norm: torch.nn.Module = decoder.get_submodule(family.parts.final_norm)
    tensors = {name: reader.read(f"{family.final_norm}.{name}").to(device, dtype) for name in family.norm_parameters}
    norm.load_state_dict(tensors, assign=True)
    return norm


def check_tensors(source: Source, model: Any) -> None:
    """Refuse a source that lacks a parameter of `model`."""
    architecture, family = source.architecture, source.architecture.family
    embedding, head = (f"{module}.weight" for module in (family.embedding, family.head))
    joined = {f".{group.joined_as}.": f".{group.linears[0]}." for group in family.groups if group.joined_as}
    towers = {family.in_model(name): name for name in source.tensors if family.is_of_vision(name)}
    for in_model_name, parameter in model.named_parameters(remove_duplicate=False):
        name = family.on_disk(in_model_name)
        # Stacked, transposed and fused parameters are skipped: the source was checked for each linear that they hold.
        if ".experts." in name or family.is_stored_transposed(name):
            continue
        if any(path in name and name.replace(path, first) in source.tensors for path, first in joined.items()):
            continue
        # A tower may be stored under either of two prefixes.
        name = towers.get(in_model_name, name)
        shared = name == embedding or (name == head and architecture.tied)
        require_tensor(source.tensors, source.embedding_tensor if shared else name, tuple(parameter.shape))


def surplus_tensors(source: Source, model: Any) -> frozenset[str]:
    """Return the source's tensors for which `model` has no place, such as a value head.

    vLLM refuses a checkpoint with any.
    """
    architecture, family = source.architecture, source.architecture.family
    linears = [name for group in architecture.group_ids() for name in family.linear_names(group)]
    used = {*map(family.on_disk, model.state_dict()), source.embedding_tensor, source.head_tensor}
    used |= {f"{name}.{kind}" for name in [*linears, *architecture.routers()] for kind in ("weight", "bias")}
    return frozenset(name for name in source.tensors.keys() - used if not family.is_of_vision(name))


def _built(source: Source, config: Any) -> Any:
    family = source.architecture.family
    return (
        getattr(transformers, family.architecture)
        ._from_config(config, attn_implementation=family.attention_kernel)
        .eval()
    )


def _cannot_build(source: Source, error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if "trust_remote_code" in str(error) and not source.trusts_code:
        return Refusal(f"the model in {source.folder} runs code of its own. Read it, then pass --trust-remote-code.")
    reason = " ".join(str(error).split())[:300]
    return Refusal(f"transformers cannot build the model in {source.folder}: {reason}")


def _to_meta(module: Any, name: str, parameter: torch.nn.Parameter | None) -> Any:
    """Move a parameter to the meta device as it is registered.

    This hook leaves buffers real, as `torch.device("meta")` does not, and spares a dependency on accelerate.
    """
    return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))


def _join(layer: torch.nn.Module, group: LinearGroup) -> None:
    """Replace a fused linear with a call of the group's separate linears, so that each can be split by its heads."""
    parent_path, _, name = group.joined_as.rpartition(".")
    parent = layer.get_submodule(parent_path)
    delattr(parent, name)
    # A strong reference would be a cycle, and keep the weights of an unloaded layer until the next collection.
    weak_layer = weakref.proxy(layer)
    vars(parent)[name] = lambda inputs: torch.cat(
        [weak_layer.get_submodule(path)(inputs) for path in group.linears], dim=-1
    )
