"""The trial of smoothing: whether a layer's result stays as it is when scales are folded into a group's feeder.

The results of its modules count too. An indexer that reads the same norm changes nothing on a trial's few tokens, all
of which it selects.
"""

from collections import defaultdict
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn

from quantrun.forward.reference import Call, TrialModel, is_near
from quantrun.models.architecture import Layer, LinearGroup, is_within

# What a norm may add to its stored weight.
_NORM_OFFSETS = (0, 1)
# The trial's scales are powers of two, which round nothing. The least makes values large enough to meet any clamp.
_EXPONENTS = (-10, 3)


def with_tried_folds(model: TrialModel, index: int, call: Call) -> Layer:
    """Return a loaded layer's description with only the feeders that take scales, and with their norms' offsets."""
    layer, expected = model.architecture.by_layer[index], _results(model, index, call)
    # A linear that only images or longer samples call may read any norm of its width.
    linears = model.layers[index].named_modules()
    idle = {m.in_features for name, m in linears if type(m) is nn.Linear and name not in expected}
    offsets: dict[str, float | None] = {}
    for group in layer.groups:
        if group.fed_by and group.kind not in offsets:
            alike = [other for other in layer.groups if other.kind == group.kind]
            tried: tuple[int, ...] = _NORM_OFFSETS if layer.norm_before(group) else (0,)
            tried = () if layer.norm_before(group) and group.inputs in idle else tried
            offsets[group.kind] = next((n for n in tried if _folds(model, index, alike, n, call, expected)), None)

    def as_tried(group: LinearGroup) -> LinearGroup:
        offset = offsets.get(group.kind)
        return replace(group, fed_by="") if offset is None else replace(group, norm_offset=offset)

    return replace(layer, groups=tuple(map(as_tried, layer.groups)))


def _results(model: TrialModel, index: int, call: Call) -> dict[str, list[Any]]:
    """Return what each call of a module with parameters gives, by its path. Under "" is what the layer hands on."""
    layer, results = model.layers[index], defaultdict[str, list[Any]](list)
    with ExitStack() as hooks:
        for name, module in layer.named_modules():
            if name and next(module.parameters(), None) is not None:
                hooks.enter_context(module.register_forward_hook(partial(_record, results, name)))
        return {"": [model.handed_on(*call.repeat(layer))], **results}


def _record(results: dict[str, list[Any]], name: str, module: nn.Module, arguments: Any, returned: Any) -> None:
    results[name].append(returned.clone() if isinstance(returned, torch.Tensor) else returned)


def _folds(model: TrialModel, index: int, groups: list[LinearGroup], offset: float, call: Call, expected: Any) -> bool:
    """Whether dividing each group's feeder by scales, and multiplying its linears' input by them, changes nothing."""
    layer, loader, generator = model.architecture.by_layer[index], model.loader, torch.Generator().manual_seed(0)
    feeders = torch.tensor(layer.feeding_channels(groups[0]))
    scales = torch.randint(*_EXPONENTS, (int(feeders.max()) + 1,), generator=generator).float().exp2()
    if groups[0].expert is not None and (experts := loader.experts.get(index)):
        *gate, up = torch.randn(len(experts.names) - 1, 4, len(scales), generator=generator)
        return is_near(experts.activated([*gate, up / scales]) * scales, experts.activated([*gate, up.clone()]))
    with ExitStack() as changes:
        for group in groups:
            feeder, linears = loader.module(index, group.fed_by), [loader.module(index, path) for path in group.linears]
            if feeder is None:
                return False
            if layer.norm_before(group):
                folded = {"weight": (feeder.weight + offset) / scales - offset}
                folded |= {"bias": feeder.bias / scales} if group.fed_by in layer.biased else {}
                parameters = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in folded.items()}
                changes.enter_context(mock.patch.dict(feeder._parameters, parameters))
            else:
                changes.enter_context(feeder.register_forward_hook(lambda _, __, output: output / scales))
            for linear in filter(None, linears):
                changes.enter_context(linear.register_forward_pre_hook(lambda _, given: given[0] * scales[feeders]))
        got, feeder_path = _results(model, index, call), str(loader.path_in_model(index, groups[0].fed_by))
        return all(is_near(got.get(name, []), expected[name]) for name in expected if not is_within(feeder_path, name))
