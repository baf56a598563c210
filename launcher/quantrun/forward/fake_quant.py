"""Hooks that round a layer's activations and its KV cache as a server does."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from quantrun.forward.experts import ExpertLinear
from quantrun.forward.transfers import to_device
from quantrun.models.weights import WeightReader
from quantrun.quant.grid import rounded_activations
from quantrun.quant.tensors import Rounding

if TYPE_CHECKING:
    from quantrun.distributed.collectives import Mesh

# Takes and returns K and V, as [samples, heads, positions, head_dim].
CacheHook = Callable[[torch.Tensor, torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


def round_as_served(
    layer: nn.Module, index: int, reader: WeightReader, mesh: "Mesh | None" = None
) -> list[RemovableHandle]:
    """Make layer `index` round its linears' inputs and its KV cache as `reader` says, and return the hooks.

    With a mesh, the layer is this TP rank's slice. Experts have no hooks, and round for as long as they are loaded.
    """
    family, modules, hooks = reader.source.architecture.family, dict(layer.named_modules()), []
    for group in reader.source.architecture.groups_of(index):
        paths = [path for path in group.linears if path in modules]
        roundings = [reader.input_rounding(family.module_name(index, path)) for path in paths]
        is_shared = all(each and each.multiplier is None for each in roundings) and len(set(roundings)) == 1
        row_mesh = mesh if group.split == "row" else None
        shared = _InputHook(len(paths), row_mesh)
        for path, rounding in zip(paths, roundings, strict=True):
            if rounding and isinstance(linear := modules[path], ExpertLinear):
                linear.rounding = rounding
            elif rounding:
                hook = partial(shared if is_shared else _InputHook(1, row_mesh), rounding)
                hooks.append(modules[path].register_forward_pre_hook(hook))
    if of_cache := reader.cache_roundings(index):
        attention = modules[family.attention]
        hooks.append(hook_cache(attention, lambda k, v: (rounded(k, of_cache[0]), rounded(v, of_cache[1]))))
    return hooks


def rounded(values: torch.Tensor, rounding: Rounding) -> torch.Tensor:
    """Return `values` after the rounding's multiplier and number format, in their own dtype and shape."""
    if rounding.multiplier is not None:
        values = values * to_device(rounding.multiplier.to(values.dtype), values.device)
    if rounding.number_format is None or not values.numel():
        return values
    return rounded_activations(rounding.number_format, rounding.scale)(torch.atleast_2d(values)).view(values.shape)


def hook_cache(attention: nn.Module, hook: CacheHook) -> RemovableHandle:
    """Pass the attention's K and V through `hook`, by standing in for its KV cache.

    Attention hands its cache K and V as a server stores them: after RoPE and any K norm.
    """

    def stand_in(module: nn.Module, arguments: Any, options: dict[str, Any]) -> Any:
        cache = options.get("past_key_values")

        def update(keys: torch.Tensor, values: torch.Tensor, *others: Any, **named: Any) -> Any:
            changed = hook(keys, values)
            return changed if cache is None else cache.update(*changed, *others, **named)

        length = (lambda *_: 0) if cache is None else cache.get_seq_length
        return arguments, {**options, "past_key_values": SimpleNamespace(update=update, get_seq_length=length)}

    return attention.register_forward_pre_hook(stand_in, with_kwargs=True)


class _InputHook:
    """Rounds an input once for all the linears that share this hook.

    `row_mesh` is given for a row-parallel linear, whose input channels are divided among the TP ranks.
    """

    def __init__(self, linears: int, row_mesh: "Mesh | None") -> None:
        self._linears, self._mesh = linears, row_mesh
        self._given_and_rounded: tuple[torch.Tensor, torch.Tensor] | None = None
        self._uses_left = 0

    def __call__(self, rounding: Rounding, module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> Any:
        if self._given_and_rounded is None or self._given_and_rounded[0] is not arguments[0]:
            self._given_and_rounded, self._uses_left = (
                (arguments[0], self._round(arguments[0], rounding)),
                self._linears,
            )
        result, self._uses_left = self._given_and_rounded[1], self._uses_left - 1
        if not self._uses_left:
            self._given_and_rounded = None
        return (result, *arguments[1:])

    def _round(self, values: torch.Tensor, rounding: Rounding) -> torch.Tensor:
        number_format = rounding.number_format
        if self._mesh is None or (
            rounding.multiplier is None and number_format and number_format.granularity == "tensor"
        ):
            return rounded(values, rounding)
        # Finer scales are taken over all of a token's channels, so that every layout gives one answer.
        whole = rounded(self._mesh.tp_all_gather(values.flatten(0, -2)), rounding)
        return whole.chunk(self._mesh.layout.tp, dim=1)[self._mesh.position.tp_rank].reshape(values.shape)
