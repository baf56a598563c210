"""Random weights of a model's real shapes, which let a trial run the model and read next to nothing of it."""

import math
import zlib
from collections.abc import Collection, Iterator
from dataclasses import replace

import torch

from quantrun.models.aliases import stacked_parts
from quantrun.models.architecture import Layer, Stacks
from quantrun.models.source import Source
from quantrun.models.weights import HOST, WeightReader

# The noise repeats after this many values. It is a prime, so that no two rows of a matrix are the same.
_PERIOD = 1_048_573
# Each tensor starts at one of so many places in the noise, and each expert this much further on than the last.
_STARTS, _EXPERT_STEP = 4096, 16


class StandIns(WeightReader):
    """Gives views into one run of noise in place of the source's floats. Those named in `real` are read."""

    def __init__(self, source: Source, real: Collection[str], seed: int) -> None:
        super().__init__(replace(source, dtype="float32"))
        self._real, architecture = real, source.architecture
        largest = max(math.prod(group.shape) for layer in architecture.distinct_layers for group in layer.all_groups)
        length = largest + _EXPERT_STEP * (_STARTS + architecture.experts) + architecture.vocabulary
        period = torch.randn(min(length, _PERIOD), generator=torch.Generator().manual_seed(seed))
        self.noise = period.mul_(architecture.hidden**-0.5).repeat(math.ceil(length / len(period)))
        self._expert_parts: dict[int, dict[str, torch.Tensor]] = {}

    def read(self, name: str, part: tuple[slice, ...] = (), device: torch.device = HOST) -> torch.Tensor:
        tensor = self.source.tensors[name]
        if name in self._real or "float" not in tensor.dtype:
            return super().read(name, part, device)
        place = self.source.architecture.place_of(name)
        if place and (of_expert := self._experts_of(place[0]).get(place[1])) is not None:
            return of_expert[part]
        values = self._view(name, tensor.shape)
        is_factor = len(tensor.shape) < 2 and name.endswith(("weight", "scale", "scalar"))
        return (values + 1 if is_factor else values)[part]

    def table_rows(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return self.read(name)[rows]

    def head_chunks(self, name: str) -> Iterator[torch.Tensor]:
        yield self.read(name)

    def stacks(self, index: int) -> dict[str, torch.Tensor]:
        """Return a layer's experts as the source stacks them, or else as transformers does, by path."""
        layer, shapes = _with_stacks(self.source.architecture.by_layer[index]), {}
        assert layer.experts and layer.experts.stacks
        for group in (group for group in layer.groups if group.expert == 0):
            path = layer.experts.stacks.down if group.split == "row" else layer.experts.stacks.up
            shapes[path] = group.shape[:: -1 if layer.experts.stacks.is_transposed else 1]
            shapes |= {f"{path}_bias": group.shape[:1]} if group.linears[0] in layer.biased else {}
        views = {path: self._view(f"{index}{path}", shape) for path, shape in shapes.items()}
        count = layer.experts.count
        return {path: v.as_strided((count, *v.shape), (_EXPERT_STEP, *v.stride())) for path, v in views.items()}

    def _experts_of(self, index: int) -> dict[str, torch.Tensor]:
        """Return each expert's weights and biases as parts of `stacks`, by path."""
        layer = self.source.architecture.by_layer[index]
        if index not in self._expert_parts and layer.experts:
            stacks, self._expert_parts[index] = self.stacks(index), {}
            for stack, kind, (path, expert, rows, is_transposed) in stacked_parts(_with_stacks(layer)):
                whole = stacks[stack + "_bias" * (kind == "bias")][expert]
                self._expert_parts[index][path] = (whole.T if is_transposed else whole)[
                    rows.start : rows.stop : rows.step
                ]
        return self._expert_parts.get(index, {})

    def _view(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        """Return noise of this shape. The rows of a tensor that is larger than any linear overlap."""
        noise = self.noise[zlib.crc32(name.encode()) % _STARTS * _EXPERT_STEP :]
        if math.prod(shape) <= len(noise):
            return noise[: math.prod(shape)].view(shape)
        fits = sum(shape) <= len(noise)
        return noise.as_strided(shape, [int(fits or axis > 0) for axis in range(len(shape))])


def _with_stacks(layer: Layer) -> Layer:
    assert layer.experts
    return (
        layer if layer.experts.stacks else replace(layer, experts=replace(layer.experts, stacks=Stacks("up", "down")))
    )
