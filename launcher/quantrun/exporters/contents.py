"""What an exporter is given, and what it gives back. It opens no file for writing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch

from quantrun.algorithms import Candidate
from quantrun.families import KV_CACHE, GroupId
from quantrun.job import OutputSection
from quantrun.journal import Journal
from quantrun.planning.targets import Target
from quantrun.sources.source import Source


@dataclass(frozen=True)
class Export:
    source: Source
    journal: Journal
    target: Target
    options: OutputSection

    @property
    def candidate(self) -> Candidate:
        return self.target.candidate

    def cache_scales(self, layer: int) -> list[torch.Tensor]:
        """Of K and V."""
        scales = self.journal.read(self.candidate.name, GroupId(layer, KV_CACHE)).tensors
        return [scales[f"{self.source.architecture.family.attention}.{kind}_scale"] for kind in "kv"]

    def quantized_linears(self) -> list[str]:
        family = self.source.architecture.family
        return [name for group in self.candidate.recipes for name in family.linear_names(group)]

    def unquantized_groups(self) -> list[GroupId]:
        return [group for group in self.source.architecture.group_ids() if group not in self.candidate.recipes]

    def unquantized_linears(self) -> list[str]:
        """Of the decoder layers, so with routers and without the head."""
        architecture = self.source.architecture
        left = [name for group in self.unquantized_groups() for name in architecture.family.stored_names(group)]
        return [*left, *architecture.routers()]


@dataclass(frozen=True)
class Accounting:
    """What became of each of the source's tensors."""

    quantized: list[str]
    # Norms and biases that took smoothing's scales.
    smoothed: list[str]
    copied: list[str]
    # Stored copies of a tied matrix, which the checkpoint holds once.
    tied: list[str]
    # Tensors that are no parameter of the model, and for which the format has no place.
    dropped: list[str] = field(default_factory=list)


class Weights(Protocol):
    @property
    def bytes(self) -> int: ...

    def write(self, folder: Path, save_bytes: int, on_done: Callable[[int], None], /) -> None:
        """Write what `folder` lacks of them, and keep the progress every `save_bytes`."""


@dataclass(frozen=True)
class Contents:
    shards: Sequence[Weights]
    # Text and JSON files by name, written after the shards and in this order.
    documents: dict[str, Any]
    accounting: Accounting
    # Sentences on values that the format could not hold exactly.
    casts: list[str] = field(default_factory=list)
    place_side_file: Callable[[Path], Path] = lambda name: name
    # Further files to copy, by their paths in the checkpoint.
    copies: dict[Path, Path] = field(default_factory=dict)
