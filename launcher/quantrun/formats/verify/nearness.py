"""Checks that each decoded weight is near its original, or is plausible where there is no source.

Smoothing rescales channels between neighbours, and a checkpoint does not record by how much. So the scaling is read
from the norm before a linear, or fitted on both linears, where the two fits must then cancel. The error is measured
after that scaling, since that is where rounding took place, and is compared with the error of plain rounding.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from quantrun.formats.verify.encoding import CAST_ERROR
from quantrun.formats.verify.files import Findings
from quantrun.formats.verify.views import MatrixSlice, View
from quantrun.models.architecture import LinearGroup
from quantrun.models.weights import WeightReader
from quantrun.quant.grid import fit_grid, nearest_codes
from quantrun.quant.schemes import NumberFormat

_SAMPLED_ROWS = 64
_BANDS = 4
_CHUNK_ELEMENTS = 2**20
# Without a source, a scale that is stored as its reciprocal shows as weights of a size that no model has.
_PLAUSIBLE_RMS = (1e-7, 1e3)


@dataclass(frozen=True)
class _Feeder:
    """A linear that has been compared, kept for the check of the linear that its output feeds."""

    held: MatrixSlice
    # The fitted factor of each of the source's rows. NaN where none was fitted.
    gains: torch.Tensor
    # The relative error that its weight was allowed.
    allowed: float


@dataclass(frozen=True)
class Comparison:
    """Compares the values in one view with the source's, and adds the faults to `findings`."""

    view: View
    reader: WeightReader
    findings: Findings
    every_row: bool

    def run(self) -> None:
        source, architecture = self.reader.source, self.reader.source.architecture
        layers = {index: architecture.by_layer[index] for index in self.view.layers}
        folded = {
            architecture.module_name(index, group.fed_by) for index, layer in layers.items() for group in layer.groups
        }
        for name in self.view.norms.keys() - folded:
            stored = self.view.norms[name][0]
            self._compare_vector(self.view.tensors.subject(stored), self.view.tensors.get(stored), f"{name}.weight")
        for name in self.view.norm_biases:
            # Smoothing divides a norm's bias and weight alike.
            weight = f"{name.removesuffix('bias')}weight"
            got, original = self.view.tensors.get(weight).float(), self.reader.read(weight).float()
            smoothing = torch.where(got == original, 1, original / got)
            self._compare_vector(self.view.tensors.subject(name), self.view.tensors.get(name) * smoothing, name)
        for name in (architecture.embedding, architecture.head):
            if held := self.view.matrices.get(name):
                is_stored_head = name == architecture.head and f"{name}.weight" in source.tensors
                stored = f"{name}.weight" if is_stored_head else source.embedding_tensor
                # Rows beyond the source's vocabulary are padding.
                held = held._replace(rows=range(held.rows.start, min(held.rows.stop, source.tensors[stored].shape[0])))
                self._compare_matrix(held, stored)
        # A linear takes several reads, and with `every_row` one for each chunk of its weight.
        sizes = [
            8 * len(layer.groups) + self.every_row * layer.weights // _CHUNK_ELEMENTS * 8 for layer in layers.values()
        ]
        self.findings.check_each(
            list(layers), sizes, lambda index, found: replace(self, findings=found)._compare_layer(index)
        )

    def _compare_layer(self, index: int) -> None:
        feeders: dict[str, _Feeder | None] = {}
        for group in self.reader.source.architecture.by_layer[index].all_groups:
            for path in group.linears:
                feeders[path] = self._compare_linear(index, group, path, feeders)

    def _compare_vector(self, subject: str, got: torch.Tensor, original: str) -> None:
        if not (error := _error(got.float(), self.reader.read(original).float())) <= CAST_ERROR:
            self.findings.fault(subject, f"is {error:.2g} away from the source's {original}")

    def _original(self, held: MatrixSlice, name: str, rows: torch.Tensor) -> torch.Tensor:
        return self.reader.pick_rows(name, rows + held.rows.start)[:, held.columns.start : held.columns.stop]

    def _compare_matrix(self, held: MatrixSlice, name: str) -> None:
        for rows in _row_chunks(held, self.every_row):
            if self._check_error(held, name, held.module.decode(rows), self._original(held, name, rows)) is None:
                return

    def _check_error(
        self, held: MatrixSlice, name: str, got: torch.Tensor, wanted: torch.Tensor, cause: str = ""
    ) -> float | None:
        """Report a fault if `got` is further from `wanted` than rounding explains.

        Returns the error that was allowed, or None after a fault.
        """
        weights = held.module.encoding.weights
        error = _error(got, wanted)
        allowed = _allowed_error(wanted, weights) if wanted.isfinite().all() else CAST_ERROR
        if not error <= allowed:
            distance = f"is {error:.2g} away from" if error < 10 else "decodes to nothing like"
            self.findings.fault(
                _subject(held), f"{distance} the source's {name}{cause}; rounding explains {allowed:.2g}"
            )
            return None
        if weights:
            self.findings.largest_error = max(error, self.findings.largest_error or 0)
        return allowed

    def _compare_linear(
        self, layer: int, group: LinearGroup, path: str, feeders: dict[str, _Feeder | None]
    ) -> _Feeder | None:
        """Compare a linear and its bias with the source's, allowing for smoothing. Returns None if the weight fails.

        `feeders` has the results for the layer's earlier linears, by path.
        """
        architecture = self.reader.source.architecture
        name, described = architecture.module_name(layer, path), architecture.by_layer[layer]
        held, feeds = self.view.matrices[name], described.group_fed_by(path) is not None
        applied = held.module.get("pre_quant_scale")
        # What each column has been multiplied by, as far as the checkpoint itself says.
        known, cause = torch.ones(len(held.columns)) if applied is None else 1 / applied.float(), ""
        if described.norm_before(group):
            norm = architecture.module_name(layer, group.fed_by)
            original, stored = (
                self.reader.read(f"{norm}.weight").float(),
                self.view.tensors.get(self.view.norms[norm][0]),
            )
            if (original != stored).any():
                known, cause = (
                    self._given_norm(held, name, known, original, stored),
                    f", given {self.view.norms[norm][0]}",
                )
        gains, allowed = torch.full((group.shapes[path][0],), torch.nan), 0.0
        self.findings.compared += all(group is not left for left, _ in described.left_alone)
        # Serving ranks that divide the rows also divide the sample.
        sampled = max(4 * _BANDS, _SAMPLED_ROWS * len(held.rows) // len(gains))
        for rows in _row_chunks(held, self.every_row, sampled):
            got = held.module.decode(rows + held.first_row)
            wanted = self._original(held, f"{name}.weight", rows) * known
            fitted = _fit(got, wanted, dim=1 if feeds else 0) if feeds or group.fed_by in feeders else None
            if fitted is not None:
                wanted *= fitted.nan_to_num(1)[:, None] if feeds else fitted.nan_to_num(1)
            if (limit := self._check_error(held, f"{name}.weight", got, wanted, cause)) is None:
                return None
            allowed = max(allowed, limit)
            if fitted is not None and feeds:
                gains[rows + held.rows.start] = fitted
            elif fitted is not None and (feeder := feeders[group.fed_by]):
                channels = described.feeding_channels(group)[held.columns.start : held.columns.stop]
                if not self._scalings_cancel(held, fitted, feeder, channels, max(limit, feeder.allowed)):
                    return None
        self._compare_bias(held, f"{name}.bias", gains if feeds else torch.ones_like(gains), allowed if feeds else 0)
        return _Feeder(held, gains, allowed)

    def _given_norm(
        self, held: MatrixSlice, name: str, known: torch.Tensor, original: torch.Tensor, stored: torch.Tensor
    ) -> torch.Tensor:
        """Return `known` times the scales that a changed norm has taken. The fit tells if it adds 1 to its weight."""
        rows = next(_row_chunks(held, every_row=False, sampled=4 * _BANDS))
        got, wanted = held.module.decode(rows + held.first_row), self._original(held, f"{name}.weight", rows)
        ratios = [
            torch.where(original == stored, 1, (original + offset) / (stored.float() + offset)) for offset in (0, 1)
        ]
        # Its rows may have been scaled too.
        scaled = [wanted * known * ratio for ratio in ratios]
        errors = torch.stack([(got - each * _fit(got, each, dim=1).nan_to_num(1)[:, None]).norm() for each in scaled])
        return known * ratios[int(errors.nan_to_num(torch.inf).argmin())]

    def _scalings_cancel(
        self, held: MatrixSlice, columns: torch.Tensor, feeder: _Feeder, channels: list[int], allowed: float
    ) -> bool:
        """Whether the factors fitted to a linear's columns undo those of its feeder's rows. Reports a fault if not."""

        def off_one(factors: torch.Tensor) -> float:
            return float((factors - 1).abs().nanmedian().nan_to_num(0))

        rows = feeder.gains[channels]
        if off_one(rows * columns) <= allowed:
            return True
        # The one that is further from its original is the likelier to be wrong.
        (_, other), (factors, suspect) = sorted(
            [(rows, feeder.held), (columns, held)], key=lambda pair: off_one(pair[0])
        )
        size = f"about {float(factors.nanmedian()):.3g} times the source's"
        self.findings.fault(_subject(suspect), f"decodes to {size}, which {other.module.name} does not undo")
        return False

    def _compare_bias(self, held: MatrixSlice, name: str, gains: torch.Tensor, allowed: float) -> None:
        if (stored := held.module.get("bias")) is None:
            return
        got, rows = stored[held.first_row :][: len(held.rows)].float(), slice(held.rows.start, held.rows.stop)
        original = self.reader.read(name)[rows].float() if name in self.reader.source.tensors else torch.zeros_like(got)
        fitted = ~gains[rows].isnan()
        if not _error(got[fitted], (original * gains[rows])[fitted]) <= max(CAST_ERROR, 2 * allowed):
            self.findings.fault(held.module.subject("bias"), f"is not the source's {name}")


def check_plausible(view: View, findings: Findings) -> None:
    """Check without a source that all values are finite, and that quantized weights have a plausible size."""
    for name, _ in (*view.norms.values(), *view.norm_biases.items()):
        if not view.tensors.get(name).isfinite().all():
            findings.fault(view.tensors.subject(name), "holds NaN or infinite values")
    for held in view.matrices.values():
        if (bias := held.module.get("bias")) is not None and not bias.isfinite().all():
            findings.fault(held.module.subject("bias"), "holds NaN or infinite values")
        norms = torch.tensor(
            [float(held.module.decode(rows + held.first_row).norm()) for rows in _row_chunks(held, True)]
        )
        rms = float(norms.norm()) / max(1, len(held.rows) * len(held.columns)) ** 0.5
        if not norms.isfinite().all():
            findings.fault(_subject(held), "decodes to NaN or infinite values")
        elif held.module.encoding.weights and rms and not _PLAUSIBLE_RMS[0] < rms < _PLAUSIBLE_RMS[1]:
            findings.fault(_subject(held), f"decodes to values of about {rms:.1e}, so one of its scales is wrong")


def _row_chunks(held: MatrixSlice, every_row: bool, sampled: int = _SAMPLED_ROWS) -> Iterator[torch.Tensor]:
    """Yield the row numbers within `held` to check: all of them in chunks, or about `sampled` of them.

    Each chunk has enough rows to fit a scale to every column.
    """
    count = len(held.rows)
    if every_row and count:
        yield from torch.arange(count).tensor_split(
            max(1, count // max(_SAMPLED_ROWS, _CHUNK_ELEMENTS // len(held.columns)))
        )
    elif count:
        # The sample is a few bands of adjacent rows, since a network file system answers a few long reads sooner
        # than many short ones.
        band = min(count, sampled // _BANDS)
        starts = torch.linspace(0, count - band, _BANDS).round().long()
        yield (starts[:, None] + torch.arange(band)).unique()


def _subject(held: MatrixSlice) -> str:
    """Return the name of the tensor that holds the codes, as a fault gives it."""
    module = held.module
    parts = module.encoding.parts(*module.shape)
    return module.subject(max(parts, key=lambda part: math.prod(parts[part].shapes[0])))


def _error(got: torch.Tensor, wanted: torch.Tensor) -> float:
    """Return the relative error ‖got - wanted‖ / ‖wanted‖."""
    difference = (got - wanted).norm()
    return float(difference / wanted.norm()) if difference != 0 else 0.0


def _allowed_error(wanted: torch.Tensor, weights: NumberFormat | None) -> float:
    """Return the largest relative error that quantizing `wanted` to this format explains.

    It is above that of plain rounding, since GPTQ moves weights further. An unrelated weight is about 1.4 away.
    """
    if weights is None:
        return CAST_ERROR
    if weights.granularity in ("tensor", "block") or wanted.shape[1] % (weights.group_size or 1):
        weights = replace(weights, granularity="channel", group_size=None)
    grid = fit_grid(wanted, weights, torch.float32)
    plain = _error(grid.values(nearest_codes(wanted, grid, weights)), wanted)
    return min(3 * plain + CAST_ERROR, plain + 0.4)


def _fit(got: torch.Tensor, wanted: torch.Tensor, dim: int) -> torch.Tensor:
    """Return the least-squares factor of each row (dim 1) or column (dim 0). It is NaN where `wanted` is all zeros."""
    return (got * wanted).sum(dim) / wanted.square().sum(dim)
