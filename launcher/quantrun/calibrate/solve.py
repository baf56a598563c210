"""Solving a stack of groups for one candidate: reading its weights, and folding smoothing into them."""

from dataclasses import dataclass, replace
from operator import itemgetter

import torch

from quantrun.calibrate.assign import Stack
from quantrun.forward.transfers import to_device
from quantrun.models.architecture import Layer, LinearGroup
from quantrun.models.weights import HOST, Wanted, WeightReader, torch_dtype
from quantrun.quant.algorithms import HEAD, KV_CACHE, Candidate, GroupId
from quantrun.quant.schemes import FP8_MAX
from quantrun.quant.smoothing import choose_smoothing, fit_to_norm, for_inputs, outlier_caps
from quantrun.quant.solve import NEVER_ACTIVE, activation_scale, solve_stack
from quantrun.quant.statistics import CacheStatistics, InputStatistics, with_prior_maxima
from quantrun.quant.tensors import LinearRecord, QuantizedLinear, SolvedGroup

# The smoothing vector s of each smoothed group, with one entry per channel of the norm or linear that feeds it.
Smoothings = dict[GroupId, torch.Tensor]


@dataclass(frozen=True)
class CandidateSolver:
    """Smooths and quantizes groups as one candidate's recipes say.

    It reads whole weights from the source, not a TP rank's slices, so a block of scales may straddle TP ranks.
    The members of a stack have one recipe, and either all or none of them are smoothed.
    """

    candidate: Candidate
    reader: WeightReader
    device: torch.device

    @property
    def _dtype(self) -> torch.dtype:
        return torch_dtype(self.reader.source.dtype)

    def smooths(self, group_id: GroupId) -> bool:
        """Return whether this candidate smooths the group.

        Something must feed the group and take its scales, which a linear that stays unquantized cannot.
        """
        recipes = self.candidate.recipes
        if group_id not in recipes or not recipes[group_id].smoothing:
            return False
        feeding = self._layer(group_id).group_of(fed_by := self._group(group_id).fed_by)
        recipe = recipes.get(GroupId(group_id.layer, feeding.name)) if feeding else None
        return bool(fed_by) and (feeding is None or (recipe is not None and not recipe.keeps_source))

    def weights_to_read(self, stack: Stack) -> list[Wanted]:
        """Return the weights that each call of `smoothings`, `largest_weight` or `solve` reads."""
        if stack[0].group == HEAD:
            return [(self.reader.source.head_tensor, ())]
        names = (name for entry in stack for name in self.reader.source.architecture.linear_names(entry))
        return [] if self.candidate.recipes[stack[0]].keeps_source else [(f"{name}.weight", ()) for name in names]

    def smoothings(self, stack: Stack, statistics: InputStatistics) -> Smoothings:
        """Choose each group's smoothing vector s. This comes before any group of the layer is solved.

        Scaling a weight's rows does not change its best s, so groups do not wait for each other.
        """
        if self._group(stack[0]).expert is not None:
            tokens = to_device(torch.tensor(statistics.tokens), self.device)
            statistics = replace(statistics, channel_max=with_prior_maxima(statistics.channel_max, tokens))
        recipe, feeders = self.candidate.recipes[stack[0]], self._feeders(stack[0])
        vectors = choose_smoothing(self._weights(stack), statistics, recipe, feeders, self._dtype).to(HOST)
        return {
            entry: vector.clone() if tokens else torch.ones_like(vector)
            for entry, vector, tokens in zip(stack, vectors, statistics.tokens, strict=True)
        }

    def largest_weight(self, stack: Stack) -> float:
        return float(self._weights(stack).abs_().max())

    def shares_scale(self, entry: GroupId) -> bool:
        return entry in self.candidate.recipes and self.candidate.recipes[entry].shares_scale

    def input_divisors(self, entry: GroupId, smoothings: Smoothings) -> torch.Tensor | None:
        """Return what smoothing divides each of a group's inputs by, or None if it is not smoothed."""
        return for_inputs(smoothings[entry][None], self._feeders(entry))[0] if entry in smoothings else None

    def unsmoothed(self, entry: GroupId, weight: torch.Tensor, smoothings: Smoothings) -> torch.Tensor:
        """Return a group's solved weight as it would be between neighbours that smoothing has not changed."""
        if entry in smoothings:
            folded = self._fold(entry, smoothings[entry], {})
            weight = weight / to_device(for_inputs(folded[None], self._feeders(entry)), self.device)
        divisors = self._row_divisors((entry,), smoothings, [{}])
        return weight if divisors is None else weight * divisors.T

    def solve(
        self,
        stack: Stack,
        statistics: InputStatistics | None,
        smoothings: Smoothings,
        input_range: float | None = None,
        weight_range: float | None = None,
    ) -> dict[GroupId, SolvedGroup]:
        """Quantize a stack, after applying all of the layer's `smoothings` to its weights and statistics.

        `input_range` is what a static input scale must cover, where that is not the statistics' own maximum, and
        `weight_range` the same for the weights' scale. The results are on the host, with their codes packed.
        """
        group, recipe = self._group(stack[0]), self.candidate.recipes[stack[0]]
        if recipe.keeps_source:
            return {entry: self._as_in_the_source(entry) for entry in stack}
        recipe = replace(recipe, weight_range=weight_range)
        weight, changed = self._weights(stack), [dict[str, torch.Tensor]() for _ in stack]
        if statistics and not recipe.needs_hessian:
            # The Hessian may have been collected for another candidate, and must not affect this one's result.
            statistics = replace(statistics, hessian=None)
        if statistics and stack[0] in smoothings:
            folded = [
                self._fold(entry, smoothings[entry], tensors) for entry, tensors in zip(stack, changed, strict=True)
            ]
            smoothing = for_inputs(to_device(torch.stack(folded), self.device), self._feeders(stack[0]))
            statistics = statistics.divided_by(smoothing)
            weight *= smoothing[:, None]
        caps = outlier_caps(statistics.channel_max) if statistics and recipe.caps_outliers else None
        if statistics and caps is not None:
            statistics = statistics.divided_by(caps)
            weight *= caps[:, None]
        if (row_divisors := self._row_divisors(stack, smoothings, changed)) is not None:
            weight /= row_divisors[:, :, None]

        statistics, skipped = statistics if recipe.needs_data else None, [list[str]() for _ in stack]
        for entry, reasons in zip(stack, skipped, strict=True):
            if recipe.smoothing and (fed_by := self._group(entry).fed_by) and entry not in smoothings:
                reasons.append(f"not smoothed, since {fed_by} stays unquantized and cannot take the scales")
        for tokens, reasons in zip(statistics.tokens, skipped, strict=True) if statistics else ():
            if not tokens and (recipe.needs_hessian or recipe.smoothing):
                reasons.append("solved without statistics of its own, since no token was routed to this expert")
        if statistics and recipe.corrects_errors and statistics.drift is None:
            recipe = replace(recipe, corrects_errors=False)
            for reasons in skipped:
                reasons.append("not corrected for earlier errors, which the form of this model's experts rules out")
        fused, records = solve_stack(weight, group.outputs, statistics, recipe, self._dtype, row_divisors, input_range)
        fused = (
            replace(fused, input_multiplier=None if caps is None else 1 / caps).packed(recipe.scheme.weights).to(HOST)
        )
        return {
            entry: self._entry(entry, fused.map(itemgetter(member)), records[member], skipped[member], changed[member])
            for member, entry in enumerate(stack)
        }

    def _entry(
        self,
        entry: GroupId,
        fused: QuantizedLinear,
        records: list[LinearRecord],
        skipped: list[str],
        changed: dict[str, torch.Tensor],
    ) -> SolvedGroup:
        """Split one member's result into its linears."""
        rows = self._group(entry).joined_rows
        return SolvedGroup(
            {path: fused.rows(span.start, span.stop) for path, span in rows.items()},
            {path: replace(r, fallbacks=(*r.fallbacks, *skipped)) for path, r in zip(rows, records, strict=True)},
            changed,
        )

    def _as_in_the_source(self, entry: GroupId) -> SolvedGroup:
        names = zip(self._group(entry).linears, self.reader.source.architecture.linear_names(entry), strict=True)
        kept = {path: self.reader.read_fp8(f"{name}.weight") for path, name in names}
        return SolvedGroup(kept, dict.fromkeys(kept, LinearRecord(0, weight_error=0)))

    def _weights(self, stack: Stack) -> torch.Tensor:
        """Read a stack's weights as [members, outputs, inputs] in float32."""
        group = self._group(stack[0])
        weight = torch.empty(len(stack), *group.shape, device=self.device)
        targets = weight.flatten(0, 1).split(list(group.outputs) * len(stack))
        with self.reader.checked_together():
            for target, (name, _) in zip(targets, self.weights_to_read(stack), strict=True):
                target.copy_(self.reader.read(name, device=self.device))
        return weight

    def _fold(self, entry: GroupId, smoothing: torch.Tensor, changed: dict[str, torch.Tensor]) -> torch.Tensor:
        """Divide the norm that feeds a group, if one does, by s. Returns the s that it has taken exactly."""
        group, layer = self._group(entry), self._layer(entry)
        if layer.norm_before(group):
            norm, bias = f"{group.fed_by}.weight", f"{group.fed_by}.bias"
            changed[norm], smoothing = fit_to_norm(smoothing, self._read(entry, norm), group.norm_offset)
            if group.fed_by in layer.biased:
                changed[bias] = (self._read(entry, bias) / smoothing).to(self._dtype)
        return smoothing

    def _row_divisors(
        self, stack: Stack, smoothings: Smoothings, changed: list[dict[str, torch.Tensor]]
    ) -> torch.Tensor | None:
        """Return what divides the rows of the linears that feed a smoothed group, if any. Divides their biases."""
        divisors, has_any = torch.ones(len(stack), self._group(stack[0]).shape[0]), False
        for entry, of_member, tensors in zip(stack, divisors, changed, strict=True):
            for path, rows in self._group(entry).joined_rows.items():
                if (divisor := self._row_divisor(entry, path, smoothings)) is not None:
                    of_member[rows.start : rows.stop], has_any = divisor, True
                    if path in self._layer(entry).biased:
                        tensors[f"{path}.bias"] = (self._read(entry, f"{path}.bias") / divisor).to(self._dtype)
        return to_device(divisors, self.device) if has_any else None

    def cache_scales(self, layer: int, statistics: CacheStatistics, smoothings: Smoothings) -> SolvedGroup:
        """Compute a layer's K and V cache scales. V is cached as smoothing leaves it, and K is never smoothed."""
        assert self.candidate.kv_cache
        attention = self.reader.source.architecture.attention(layer)
        divisor = self._row_divisor(GroupId(layer, KV_CACHE), attention.value, smoothings)
        keys, values = statistics.key_max.to(HOST), statistics.value_max.to(HOST)
        maxima = {"k": keys, "v": values if divisor is None else values / divisor}
        if attention.is_latent:
            maxima = dict.fromkeys(maxima, torch.maximum(keys, values))
        scales, records = {}, {}
        for kind, channel_max in maxima.items():
            path = f"{attention.path}.{kind}_scale"
            covered = torch.tensor([FP8_MAX]) if self.candidate.kv_cache.spans_fp8 else channel_max
            scales[path] = activation_scale(covered, self.candidate.kv_cache, self._dtype)
            if self.candidate.kv_cache.scale_format == "one":
                scales[path].fill_(1)
            records[path] = LinearRecord(statistics.tokens, fallbacks=() if channel_max.any() else (NEVER_ACTIVE,))
        return SolvedGroup({}, records, scales)

    def _row_divisor(self, group_id: GroupId, path: str, smoothings: Smoothings) -> torch.Tensor | None:
        """Return the s of the group that the linear at `path` feeds, which divides that linear's rows, or None."""
        group = self._layer(group_id).group_fed_by(path)
        return smoothings.get(GroupId(group_id.layer, group.name)) if group else None

    def _feeders(self, group_id: GroupId) -> torch.Tensor:
        return torch.tensor(self._layer(group_id).feeding_channels(self._group(group_id)))

    def _layer(self, group_id: GroupId) -> Layer:
        return self.reader.source.architecture.layer(group_id.layer)

    def _group(self, group_id: GroupId) -> LinearGroup:
        return self.reader.source.architecture.group(group_id)

    def _read(self, group_id: GroupId, path: str) -> torch.Tensor:
        name = self.reader.source.architecture.module_name(group_id.layer, path)
        return self.reader.read(name)
