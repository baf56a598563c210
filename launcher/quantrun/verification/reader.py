"""A checkpoint of any format, read like a source: the model that a server makes of it."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from quantrun.errors import Refusal
from quantrun.quantized import Rounding
from quantrun.solvers.grid import tensor_scale
from quantrun.sources.source import Source
from quantrun.sources.weights import HOST, WeightReader
from quantrun.verification.findings import Findings, Unreadable
from quantrun.verification.verify import open_checkpoint
from quantrun.verification.views import Held, View


class CheckpointReader(WeightReader):
    """What no view describes, such as a vision tower, has been found equal to the source's and is read there."""

    def __init__(self, folder: Path, source: Source) -> None:
        super().__init__(source)
        self._views = _readable_views(folder, source)
        self._matrices = defaultdict[str, list[Held]](list)
        self._vectors: dict[str, tuple[View, str]] = {}
        for view in self._views:
            for name, held in view.matrices.items():
                self._matrices[f"{name}.weight"].append(held)
            self._vectors |= {f"{name}.weight": (view, stored) for name, (stored, _) in view.norms.items()}
            self._vectors |= {name: (view, name) for name in view.norm_biases}
        family = source.architecture.family
        if source.embedding_tensor not in self._matrices and not family.is_generic:
            self._matrices[source.embedding_tensor] = self._matrices[f"{family.embedding}.weight"]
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
                if (own := held.module.get("bias")) is not None:
                    bias[held.rows.start : held.rows.stop] = own[held.first_row :][: len(held.rows)]
            return bias[part].to(device)
        return super().read(name, part, device)

    def pick_rows(self, name: str, rows: torch.Tensor) -> torch.Tensor:
        return _decoded(self._matrices[name], rows) if name in self._matrices else super().pick_rows(name, rows)

    def head_chunks(self) -> Iterator[torch.Tensor]:
        """A checkpoint may have a head of its own where the source ties it."""
        own = self._matrices.get(f"{self.source.architecture.family.head}.weight")
        start = 0
        for chunk in super().head_chunks():
            yield _decoded(own, torch.arange(start, start + len(chunk))) if own else chunk
            start += len(chunk)

    def input_rounding(self, linear: str) -> Rounding | None:
        parts = self._matrices[f"{linear}.weight"]
        module, multiplier = parts[0].module, torch.ones(max(held.columns.stop for held in parts))
        for held in parts:
            if (own := held.module.get("pre_quant_scale")) is not None:
                multiplier[held.columns.start : held.columns.stop] = own
        smooths = bool((multiplier != 1).any())
        if not module.encoding.inputs and not smooths:
            return None
        return Rounding(
            module.encoding.inputs, module.encoding.input_scale(module.get), multiplier if smooths else None
        )

    def cache_roundings(self, layer: int) -> list[Rounding]:
        view = next(view for view in self._views if layer in view.layers)
        if not view.cache_format:
            return []
        count, scales = len(view.cache_scales) // len(view.layers), []
        for names in view.cache_scales[view.layers.index(layer) * count :][:count]:
            value = view.tensors.get(name := next(own for own in names if own in view.tensors.stored))
            scales.append(tensor_scale(value, view.cache_format, torch.float32) if name.endswith("amax") else value)
        return [Rounding(view.cache_format, float(scale)) for scale in (scales[0], scales[-1])]


def _readable_views(folder: Path, source: Source) -> list[View]:
    findings, views = Findings(), list[View]()
    try:
        views, _ = open_checkpoint(folder, source, findings)
    except Unreadable as error:
        findings.faults.append(error.fault)
    if findings.faults or not views:
        cause = findings.faults[0] if findings.faults else "it is of another family."
        raise Refusal(f"{folder} cannot be evaluated against this model: {cause}")
    return views


def _check_can_round(held: Held) -> None:
    static = held.module.encoding.activations
    if static and not static.symmetric:
        raise Refusal(f"{held.module.name} has static activations with a zero point, which cannot be evaluated.")


def _decoded(parts: list[Held], rows: torch.Tensor) -> torch.Tensor:
    """Put together from the serving ranks that hold them."""
    matrix = torch.empty(len(rows), max(held.columns.stop for held in parts))
    for held in parts:
        places = ((rows >= held.rows.start) & (rows < held.rows.stop)).nonzero()[:, 0]
        if len(places):
            own = held.module.decode(rows[places] - held.rows.start + held.first_row)
            matrix[places, held.columns.start : held.columns.stop] = own
    return matrix
