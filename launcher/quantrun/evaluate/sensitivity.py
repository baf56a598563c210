"""How much each part of a layer, quantized alone, disturbs that layer's output on the source's own activations."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from quantrun.data.samples import Samples
from quantrun.evaluate.evaluator import Listener, Passes
from quantrun.forward.model import hidden_states
from quantrun.forward.stage import Stage
from quantrun.models.weights import WeightReader
from quantrun.plan.tuning import Unit


def measure_sensitivity(
    passes: Passes, source: WeightReader, quantized: WeightReader, units: Sequence[Unit], samples: Samples
) -> dict[Unit, float]:
    """Return each unit's mean over tokens of ‖Δh‖² / ‖h‖², where h is its layer's output.

    The error includes that of rounded activations. A window of both models is loaded at once.
    """
    # A rank that serves the others' tokens would not know which of its experts' variants they are trying.
    passes = replace(passes, with_ep=False)
    probe = _Probe(passes, quantized, units)
    with ExitStack() as held:
        passes.through(source, samples, held, probe.watch)
    local_totals = (
        {unit: float(total) for unit, total in probe.totals.items()} if passes.mesh.position.tp_rank == 0 else {}
    )
    by_rank = passes.mesh.world.all_gather(local_totals)
    return {unit: sum(of_rank.get(unit, 0) for of_rank in by_rank) / samples.tokens for unit in units}


class _Probe:
    """Hooks the source's layers to run each again for every unit, with only that unit quantized."""

    def __init__(self, passes: Passes, quantized: WeightReader, units: Sequence[Unit]) -> None:
        self.totals: dict[Unit, Any] = defaultdict(float)
        self._passes, self._reader, self._units = passes, quantized, units
        self._quantized = passes.stage(quantized)
        self._real_rows: torch.Tensor | None = None
        self._outputs: dict[Unit, torch.Tensor] = {}

    def watch(self, stage: Stage, layers: range, held: ExitStack) -> Listener:
        self._passes.load(self._quantized, self._reader, layers, held)
        for index, layer in stage.layers.items():
            held.enter_context(
                layer.register_forward_pre_hook(partial(self._run_variants, stage, index), with_kwargs=True)
            )
            held.enter_context(layer.register_forward_hook(self._compare))
        return partial(setattr, self, "_real_rows")

    def _run_variants(
        self, stage: Stage, index: int, layer: nn.Module, arguments: Any, options: dict[str, Any]
    ) -> None:
        for unit in (unit for unit in self._units if unit[0].layer == index):
            with _swapped(layer, self._quantized.layers[index], _paths(unit, stage)):
                # Copies, as a layer may add to its input in place.
                given = [value.clone() if isinstance(value, torch.Tensor) else value for value in arguments]
                self._outputs[unit] = _token_rows(layer.forward(*given, **options))

    def _compare(self, layer: nn.Module, arguments: Any, returned: Any) -> None:
        expected = _token_rows(returned).float()
        energy = expected.square().sum(1).clamp_(min=1e-30)
        for unit, output in self._outputs.items():
            errors = (output - expected).square_().sum(1) / energy
            self.totals[unit] += (errors if self._real_rows is None else errors[self._real_rows]).sum()
        self._outputs.clear()


def _token_rows(returned: Any) -> torch.Tensor:
    """Return a layer's hidden states with a row for each token, which holds all of its residual streams."""
    hidden = hidden_states(returned)
    return hidden.flatten(2).flatten(0, 1) if hidden.dim() > 2 else hidden


def _paths(unit: Unit, stage: Stage) -> set[str]:
    """Return the model's paths of a unit's linears, and of the norms before them, which hold their smoothing scales."""
    index, layer = unit[0].layer, stage.model.architecture.by_layer[unit[0].layer]
    groups = [layer.group(group.group) for group in unit]
    stored = [*filter(None, map(layer.norm_before, groups)), *(path for group in groups for path in group.linears)]
    return {in_model for path in stored if (in_model := stage.model.loader.path_in_model(index, path))}


@contextmanager
def _swapped(layer: nn.Module, other: nn.Module, paths: set[str]) -> Iterator[None]:
    """Replace the modules of `layer` at `paths` with those of `other`, for the length of the block."""
    originals = {path: module for path, module in layer.named_modules() if path in paths}
    for path in originals:
        layer.set_submodule(path, other.get_submodule(path))
    yield
    for path, module in originals.items():
        layer.set_submodule(path, module)
