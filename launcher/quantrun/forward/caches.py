"""The trial of the KV cache: which layers write to one, and whether transformers would apply their scales."""

import inspect
from typing import Any

import torch
from transformers import DynamicCache

from quantrun.errors import first_line
from quantrun.forward.fake_quant import hook_cache
from quantrun.forward.model import hidden_states
from quantrun.forward.reference import Call, TrialModel, is_near
from quantrun.models.describe import cannot_take
from quantrun.models.hints import cache_owner

# compressed-tensors gives KV scales to the attention modules that have one of these.
_PROJECTIONS = ("k_proj", "v_proj", "qkv_proj", "kv_b_proj")


class _ForgettingCache:
    """Behaves as compressed-tensors' cache does: after `update` it has nothing else, such as an indexer's keys."""

    def __init__(self, config: Any) -> None:
        self._cache: DynamicCache | None = DynamicCache(config=config)

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self._cache = None
        return keys, values

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def writes_to_cache(model: TrialModel, index: int, call: Call, tokens: torch.Tensor) -> bool:
    """Whether a loaded layer hands keys and values to a cache. Refuses a model whose result changes with one."""
    if not model.architecture.by_layer[index].attention or (attention := model.loader.attention(index)) is None:
        return False
    expected, shapes = _result(model, index, call), []

    def noting(keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        shapes.append(keys.shape)
        if keys.dim() != 4 or (keys.shape[0], keys.shape[2]) != tokens.shape:
            raise ValueError(f"its keys have the shape {list(keys.shape)}")
        return keys, values

    try:
        with hook_cache(attention, model.model.config, noting):
            problem = "" if is_near(_result(model, index, call), expected) else "its result changes"
    except Exception as error:  # The model's own code can raise anything.
        problem = f"{type(error).__name__}: {first_line(error):.200}"
    if problem:
        reason = f"its KV cache cannot be measured ({problem}). Leave the cache unquantized."
        raise cannot_take(model.architecture.model_type, reason)
    return bool(shapes)


def is_read_by_transformers(model: TrialModel, index: int, call: Call) -> bool:
    """Whether compressed-tensors finds a caching layer's scales, and the layer runs on the cache that it puts in."""
    architecture, attention, binding = model.architecture, model.loader.attention(index), model.loader.binding
    stored = architecture.module_name(index, f"{cache_owner(architecture, index)}.k_scale")
    name = next(name for name, module in model.model.named_modules() if module is attention)
    argument = next(
        iter(inspect.signature(attention.forward).parameters.keys() & {"past_key_values", "past_key_value"}), ""
    )
    is_found = "attention" in type(attention).__name__.lower() and any(hasattr(attention, p) for p in _PROJECTIONS)
    if (
        not is_found
        or not argument
        or not binding.in_model(stored)[0].endswith(f"{name.partition(f'.{index}.')[2]}.k_scale")
    ):
        return False
    expected, cache = _result(model, index, call), _ForgettingCache(model.model.config)
    with attention.register_forward_pre_hook(
        lambda _, given, named: (given, named | {argument: cache}), with_kwargs=True
    ):
        try:
            return is_near(_result(model, index, call), expected)
        except Exception:  # As above.
            return False


def _result(model: TrialModel, index: int, call: Call) -> Any:
    return hidden_states(call.repeat(model.layers[index])[0])
