"""A candidate in the journal, read like a source: the model that a server makes of its checkpoint."""

from collections.abc import Mapping

import torch

from quantrun.algorithms import Candidate
from quantrun.families import KV_CACHE, GroupId
from quantrun.journal import Journal
from quantrun.quantized import Rounding, SolvedGroup
from quantrun.sources.source import Source
from quantrun.sources.weights import HOST, WeightReader

_OF_THE_INPUT = ("input_scale", "input_multiplier")


class JournalReader(WeightReader):
    def __init__(
        self,
        source: Source,
        journal: Journal,
        candidate: Candidate,
        device: torch.device,
        sources: Mapping[GroupId, str] | None = None,
        rounds_expert_inputs: bool = True,
    ) -> None:
        """For a mix, `sources` names the candidate that holds each entry. Weights are decoded on `device`."""
        super().__init__(source)
        self.candidate, self._journal, self._device, self._sources = candidate, journal, device, sources or {}
        self._rounds_expert_inputs = rounds_expert_inputs
        self._family = family = source.architecture.family
        # The entry that holds a module's tensors, if any does. A norm is in that of the group which it feeds.
        self._entries: dict[str, tuple[GroupId, str]] = {}
        for entry in candidate.recipes:
            group = family.group(entry.group)
            norms = filter(None, [family.norm_before(group)])
            self._entries |= {family.module_name(entry.layer, path): (entry, path) for path in (*group.linears, *norms)}
        self._last: tuple[GroupId, SolvedGroup] | None = None
        # All of an entry but its weights, so that none is read twice.
        self._small: dict[GroupId, dict[str, torch.Tensor]] = {}

    def read(self, name: str, part: tuple[slice, ...] = (), device: torch.device = HOST) -> torch.Tensor:
        module, _, kind = name.rpartition(".")
        if module not in self._entries:
            return super().read(name, part, device)
        entry, path = self._entries[module]
        if kind == "weight" and self._family.group_of(path):
            weight = self._solved(entry).linears[path].to(self._device).decode().to(device)
            return weight[part].clone() if part and weight[part].shape != weight.shape else weight
        changed = self._small_tensors(entry).get(f"{path}.{kind}")
        return super().read(name, part, device) if changed is None else changed[part].to(device, copy=True)

    def input_rounding(self, linear: str) -> Rounding | None:
        entry, path = self._entries.get(linear, (None, ""))
        if entry is None or not (inputs := self.candidate.recipes[entry].scheme.activations):
            return None
        if not self._rounds_expert_inputs and self._family.group(entry.group).expert is not None:
            return None
        scale, multiplier = (self._small_tensors(entry).get(f"{path}.{part}") for part in _OF_THE_INPUT)
        return Rounding(inputs, None if scale is None else float(scale), multiplier)

    def cache_roundings(self, layer: int) -> list[Rounding]:
        if not self.candidate.kv_cache:
            return []
        scales = self._small_tensors(GroupId(layer, KV_CACHE))
        return [Rounding(self.candidate.kv_cache, float(scales[f"{self._family.attention}.{k}_scale"])) for k in "kv"]

    def _solved(self, entry: GroupId) -> SolvedGroup:
        if self._last is None or self._last[0] != entry:
            solved = self._journal.read(self._sources.get(entry, self.candidate.name), entry)
            scales = {
                f"{path}.{part}": getattr(own, part) for path, own in solved.linears.items() for part in _OF_THE_INPUT
            }
            self._small[entry] = {name: own for name, own in (solved.tensors | scales).items() if own is not None}
            self._last = entry, solved
        return self._last[1]

    def _small_tensors(self, entry: GroupId) -> dict[str, torch.Tensor]:
        if entry not in self._small:
            self._solved(entry)
        return self._small[entry]
