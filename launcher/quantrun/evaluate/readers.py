"""Quantized models that read like a source: one from the journal, and one from a checkpoint of any format."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch

from quantrun.errors import Refusal
from quantrun.formats.registry import config_reader_of, detect_format
from quantrun.formats.verify.alone import model_of_checkpoint
from quantrun.formats.verify.checkpoint import open_checkpoint
from quantrun.formats.verify.files import Findings, Unreadable, open_indexed
from quantrun.formats.verify.structure import check_tensors
from quantrun.formats.verify.views import MatrixSlice, View, hub_style_view
from quantrun.forward.structure import with_structure
from quantrun.models.aliases import as_linears
from quantrun.models.read_ahead import Read
from quantrun.models.source import Source
from quantrun.models.weights import HOST, Wanted, WeightReader
from quantrun.quant.algorithms import HEAD, KV_CACHE, Candidate, GroupId
from quantrun.quant.grid import tensor_scale
from quantrun.quant.tensors import QuantizedLinear, Rounding
from quantrun.store.entries import INPUT_PARTS
from quantrun.store.journal import Journal


class JournalReader(WeightReader):
    """Reads a candidate's decoded tensors from the journal, and from the source those that it leaves unchanged."""

    def __init__(
        self,
        source: Source,
        journal: Journal,
        candidate: Candidate,
        device: torch.device,
        sources: Mapping[GroupId, str] | None = None,
    ) -> None:
        """For a mix, `sources` names the candidate that holds each entry. Weights are decoded on `device`."""
        super().__init__(source)
        self.candidate, self._journal, self._device, self._sources = candidate, journal, device, sources or {}
        # Servers round experts' inputs. transformers does not, for experts that it stacks.
        self.rounds_expert_inputs = True
        self._architecture = architecture = source.architecture
        # By module name: its journal entry and its path in the layer. A norm is in the entry of the group it feeds.
        self._entries: dict[str, tuple[GroupId, str]] = {}
        for entry in candidate.recipes:
            group = architecture.group(entry)
            norms = filter(None, [architecture.layer(entry.layer).norm_before(group)])
            self._entries |= {
                architecture.module_name(entry.layer, path): (entry, path) for path in (*group.linears, *norms)
            }
        self._last: tuple[GroupId, dict[str, QuantizedLinear]] | None = None
        # Each entry's tensors other than its weights, kept so that no entry is read again for them.
        self._small: dict[GroupId, dict[str, torch.Tensor]] = {}

    def read(self, name: str, part: tuple[slice, ...] = (), device: torch.device = HOST) -> torch.Tensor:
        module, _, kind = name.rpartition(".")
        # A tied model may store its embedding under the head's name.
        if module not in self._entries or module == self._architecture.head:
            return super().read(name, part, device)
        entry, path = self._entries[module]
        if self._entry_of_weight(name):
            weight = self._decoded(entry, path).to(device)
            return weight[part].clone() if part and weight[part].shape != weight.shape else weight
        changed = self._small_tensors(entry).get(f"{path}.{kind}")
        return super().read(name, part, device) if changed is None else changed[part].to(device, copy=True)

    @property
    def has_separate_head(self) -> bool:
        return self.candidate.head is not None

    def head_chunks(self, name: str) -> Iterator[torch.Tensor]:
        if not self.has_separate_head:
            return super().head_chunks(name)
        return iter([self._decoded(*self._entries[self._architecture.head])])

    def reads_slices(self, name: str) -> bool:
        """Whether the tensor is no entry's weight. Those are read whole, for their checksum."""
        return self._entry_of_weight(name) is None

    def input_rounding(self, linear: str) -> Rounding | None:
        entry, path = self._entries.get(linear, (None, ""))
        if entry is None or not (inputs := self.candidate.recipes[entry].scheme.activations):
            return None
        if not self.rounds_expert_inputs and self._architecture.group(entry).expert is not None:
            return None
        scale, multiplier = (self._small_tensors(entry).get(f"{path}:{part}") for part in INPUT_PARTS)
        return Rounding(inputs, None if scale is None else float(scale), multiplier)

    def cache_roundings(self, layer: int) -> list[Rounding]:
        if not self.candidate.kv_cache:
            return []
        scales = self._small_tensors(GroupId(layer, KV_CACHE))
        return [
            Rounding(self.candidate.kv_cache, float(scales[f"{self._architecture.attention(layer).path}.{k}_scale"]))
            for k in "kv"
        ]

    def _entry_of_weight(self, name: str) -> GroupId | None:
        """Return the entry that holds a tensor as a layer's quantized weight, if one does."""
        entry, path = self._entries.get(name.removesuffix(".weight"), (None, ""))
        return entry if entry and entry.group != HEAD and path in self._architecture.group(entry).linears else None

    def _decoded(self, entry: GroupId, path: str) -> torch.Tensor:
        return self._linears(entry)[path].map(lambda part: part.to(self._device, non_blocking=True)).decode()

    def _reads_for(self, wanted: Iterable[Wanted], device: torch.device) -> Iterator[Read]:
        for entry, of_entry in groupby(wanted, lambda each: self._entry_of_weight(each[0])):
            yield from [self._read_of_entry(entry)] if entry else super()._reads_for(of_entry, device)

    def _read_of_entry(self, entry: GroupId) -> Read:
        bits = 4 if self.candidate.recipes[entry].scheme.weights.bits <= 4 else 8
        return Read(entry, math.prod(self._architecture.group(entry).shape) * bits // 8, partial(self._packed, entry))

    def _packed(self, entry: GroupId) -> dict[str, QuantizedLinear]:
        """Read an entry's linears, whose codes stay packed until they are on the device."""
        linears = self._journal.read(self._holder(entry), entry, packed=True).linears
        return (
            linears if self._device == HOST else {n: each.map(torch.Tensor.pin_memory) for n, each in linears.items()}
        )

    def _linears(self, entry: GroupId) -> dict[str, QuantizedLinear]:
        if self._last is None or self._last[0] != entry:
            self._last = entry, self._take(self._read_of_entry(entry))[0]
        return self._last[1]

    def _small_tensors(self, entry: GroupId) -> dict[str, torch.Tensor]:
        if entry not in self._small:
            self._small[entry] = self._journal.small_tensors(self._holder(entry), entry)
        return self._small[entry]

    def _holder(self, entry: GroupId) -> str:
        return self._sources.get(entry, self.candidate.name)


class CheckpointReader(WeightReader):
    """Reads the decoded tensors of an exported checkpoint, by the source's names.

    What no view describes, such as a vision tower, has been found equal to the source's and is read there.
    """

    def __init__(self, folder: Path, source: Source, views: list[View] | None = None) -> None:
        """Unless its `views` are given, the checkpoint is first checked against the source."""
        super().__init__(source)
        self._views = views or _readable_views(folder, source)
        self._matrices = defaultdict[str, list[MatrixSlice]](list)
        self._vectors: dict[str, tuple[View, str]] = {}
        for view in self._views:
            for name, held in view.matrices.items():
                self._matrices[f"{name}.weight"].append(held)
            self._vectors |= {f"{name}.weight": (view, stored) for name, (stored, _) in view.norms.items()}
            self._vectors |= {name: (view, name) for name in view.norm_biases}
        if (embedding := f"{source.architecture.embedding}.weight") in self._matrices:
            self._matrices.setdefault(source.embedding_tensor, self._matrices[embedding])
        for parts in self._matrices.values():
            _check_can_round(parts[0])

    def read(self, name: str, part: tuple[slice, ...] = (), device: torch.device = HOST) -> torch.Tensor:
        if name in self._matrices:
            rows = torch.arange(self.source.tensors[name].shape[0])[part[:1]]
            return self.pick_rows(name, rows)[(slice(None), *part[1:])].contiguous().to(device)
        if name in self._vectors:
            view, stored = self._vectors[name]
            return view.tensors.get(stored)[part].to(device, copy=True)
        if name.endswith(".bias") and (parts := self._matrices.get(f"{name.removesuffix('bias')}weight")):
            bias = super().read(name).float()
            for held in parts:
                if (stored_bias := held.module.get("bias")) is not None:
                    bias[held.rows.start : held.rows.stop] = stored_bias[held.first_row :][: len(held.rows)]
            return bias[part].to(device)
        return super().read(name, part, device)

    def _reads_for(self, wanted: Iterable[Wanted], device: torch.device) -> Iterable[Read]:
        return super()._reads_for((each for each in wanted if each[0] not in self._matrices), device)

    def pick_rows(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return _decoded(self._matrices[name], rows) if name in self._matrices else super().pick_rows(name, rows)

    @property
    def has_separate_head(self) -> bool:
        return True

    def head_chunks(self, name: str) -> Iterator[torch.Tensor]:
        """Yield the head in chunks of rows. A checkpoint may store a separate head where the source ties it."""
        parts = self._matrices.get(f"{self.source.architecture.head}.weight")
        start = 0
        for chunk in super().head_chunks(name):
            yield _decoded(parts, torch.arange(start, start + len(chunk))) if parts else chunk
            start += len(chunk)

    def input_rounding(self, linear: str) -> Rounding | None:
        if not (parts := self._matrices.get(f"{linear}.weight")):
            return None
        module, multiplier = parts[0].module, torch.ones(max(held.columns.stop for held in parts))
        for held in parts:
            if (pre_quant_scale := held.module.get("pre_quant_scale")) is not None:
                multiplier[held.columns.start : held.columns.stop] = pre_quant_scale
        smooths = bool((multiplier != 1).any())
        if not module.encoding.inputs and not smooths:
            return None
        return Rounding(
            module.encoding.inputs, module.encoding.input_scale(module.get), multiplier if smooths else None
        )

    def cache_roundings(self, layer: int) -> list[Rounding]:
        view = next(view for view in self._views if layer in view.layers)
        if not view.cache_format or layer not in view.cache_scales:
            return []
        scales = []
        for names in view.cache_scales[layer]:
            value = view.tensors.get(name := next(alias for alias in names if alias in view.tensors.stored))
            scales.append(tensor_scale(value, view.cache_format, torch.float32) if name.endswith("amax") else value)
        return [Rounding(view.cache_format, float(scale)) for scale in (scales[0], scales[-1])]


def checkpoint_alone(folder: Path, config: dict[str, Any], trusts_code: bool) -> CheckpointReader:
    """Return the reader of an `hf`, `modelopt` or `gptq` checkpoint whose source is not at hand."""
    findings = Findings()
    try:
        tensors = open_indexed(folder, findings)
        model = with_structure(model_of_checkpoint(folder, config, tensors, trusts_code), ())
        tensors = replace(tensors, stored=as_linears(tensors.stored, model.architecture, splits=False))
        declared = config_reader_of(detect_format(folder, config))(folder, config, findings)
        view = hub_style_view(tensors, model.architecture, declared)
        check_tensors(view, findings)
    except Unreadable as error:
        findings.faults.append(error.fault)
    if findings.faults:
        raise Refusal(f"{folder} cannot be loaded: {findings.faults[0]}")
    return CheckpointReader(folder, model, [view])


def _readable_views(folder: Path, source: Source) -> list[View]:
    findings, views = Findings(), list[View]()
    try:
        views, _ = open_checkpoint(folder, source, findings)
    except Unreadable as error:
        findings.faults.append(error.fault)
    if findings.faults or not views:
        cause = findings.faults[0] if findings.faults else "it is of another model type."
        raise Refusal(f"{folder} cannot be evaluated against this model: {cause}")
    return views


def _check_can_round(held: MatrixSlice) -> None:
    static = held.module.encoding.activations
    if static and not static.symmetric:
        raise Refusal(f"{held.module.name} has static activations with a zero point, which cannot be evaluated.")


def _decoded(parts: list[MatrixSlice], rows: torch.Tensor) -> torch.Tensor:
    """Decode `rows` of a matrix, joining the parts that the serving ranks hold."""
    matrix = torch.empty(len(rows), max(held.columns.stop for held in parts))
    for held in parts:
        places = ((rows >= held.rows.start) & (rows < held.rows.stop)).nonzero()[:, 0]
        if len(places):
            values = held.module.decode(rows[places] - held.rows.start + held.first_row)
            matrix[places, held.columns.start : held.columns.stop] = values
    return matrix
