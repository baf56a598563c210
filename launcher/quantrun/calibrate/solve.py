"""Solving a layer's groups for one candidate: folding smoothing into their neighbours, and experts' input ranges."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from quantrun.distributed.collectives import World
from quantrun.models.architecture import Layer, LinearGroup
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.quant.algorithms import KV_CACHE, Candidate, GroupId
from quantrun.quant.smoothing import choose_smoothing, fit_to_norm, outlier_caps
from quantrun.quant.solve import activation_scale, solve_group
from quantrun.quant.statistics import CacheStatistics, InputStatistics
from quantrun.quant.tensors import LinearRecord, SolvedGroup

# An expert that saw fewer tokens is plainly rounded, since a search would only fit it to noise.
FEWEST_EXPERT_TOKENS = 32

# The smoothing vector s of each smoothed group, with one entry per channel of the norm or linear that feeds it.
Smoothings = dict[GroupId, torch.Tensor]
# By candidate and group: the largest input magnitude that the expert's static input scale must cover.
ExpertRanges = dict[tuple[str, GroupId], float]


@dataclass(frozen=True)
class CandidateSolver:
    """Smooths and quantizes groups as one candidate's recipes say.

    It reads whole weights from the source, not a TP rank's slices, so a block of scales may straddle TP ranks.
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

    def smoothing(self, group_id: GroupId, statistics: InputStatistics) -> torch.Tensor:
        """Choose a group's smoothing vector s. This comes before any group of the layer is solved.

        Scaling a weight's rows does not change its best s, so groups do not wait for each other.
        """
        group = self._group(group_id)
        if _has_too_few_tokens(group, statistics):
            return torch.ones_like(statistics.channel_max)
        weight = torch.cat([self._read(group_id, f"{path}.weight") for path in group.linears]).float()
        return choose_smoothing(
            weight, statistics, self.candidate.recipes[group_id], self._feeders(group_id), self._dtype
        )

    def solve(
        self,
        group_id: GroupId,
        statistics: InputStatistics | None,
        smoothings: Smoothings,
        input_range: float | None = None,
    ) -> SolvedGroup:
        """Quantize a group, after applying all of the layer's `smoothings` to its weights and statistics.

        `input_range` is the largest input of any of the layer's experts: servers keep one scale for all of them.
        """
        group, recipe = self._group(group_id), self.candidate.recipes[group_id]
        layer = self._layer(group_id)
        if recipe.keeps_source:
            names = zip(group.linears, self.reader.source.architecture.linear_names(group_id), strict=True)
            kept = {path: self.reader.read_fp8(f"{name}.weight") for path, name in names}
            return SolvedGroup(kept, dict.fromkeys(kept, LinearRecord(0, weight_error=0)))
        weights = {path: self._read(group_id, f"{path}.weight").float() for path in group.linears}
        changed = {}
        if statistics and not recipe.needs_hessian:
            # The Hessian may have been collected for another candidate, and must not affect this one's result.
            statistics = replace(statistics, hessian=None)
        if statistics and group_id in smoothings:
            smoothing = smoothings[group_id].to(self.device)
            if layer.norm_before(group):
                norm = f"{group.fed_by}.weight"
                changed[norm], smoothing = fit_to_norm(smoothing, self._read(group_id, norm), group.norm_offset)
                if group.fed_by in layer.biased:
                    bias = f"{group.fed_by}.bias"
                    changed[bias] = (self._read(group_id, bias) / smoothing).to(self._dtype)
            smoothing = smoothing[self._feeders(group_id)]
            statistics = statistics.divided_by(smoothing)
            for weight in weights.values():
                weight *= smoothing
        caps = outlier_caps(statistics.channel_max) if statistics and recipe.caps_outliers else None
        if statistics and caps is not None:
            statistics, weights = statistics.divided_by(caps), {path: w * caps for path, w in weights.items()}
        row_divisors = {path: s for path in weights if (s := self._row_divisor(group_id, path, smoothings)) is not None}
        for path, divisor in row_divisors.items():
            weights[path] /= divisor[:, None]
            if path in layer.biased:
                changed[f"{path}.bias"] = (self._read(group_id, f"{path}.bias") / divisor).to(self._dtype)

        statistics, skipped = statistics if recipe.needs_data else None, []
        if recipe.smoothing and group.fed_by and group_id not in smoothings:
            skipped.append(f"not smoothed, since {group.fed_by} stays unquantized and cannot take the scales")
        if statistics and _has_too_few_tokens(group, statistics) and (recipe.needs_hessian or recipe.smoothing):
            skipped.append(f"plainly rounded, since only {statistics.tokens} tokens were routed to this expert")
            recipe = replace(recipe, method="round", scale_search=False)
        if statistics and input_range is not None:
            statistics = replace(statistics, channel_max=torch.full_like(statistics.channel_max, input_range))
        solved = solve_group(weights, statistics, recipe, self._dtype, row_divisors)
        records = {
            path: replace(record, fallbacks=(*record.fallbacks, *skipped)) for path, record in solved.records.items()
        }
        multiplier = None if caps is None else 1 / caps
        linears = {path: replace(linear, input_multiplier=multiplier) for path, linear in solved.linears.items()}
        return SolvedGroup(linears, records, changed)

    def cache_scales(self, layer: int, statistics: CacheStatistics, smoothings: Smoothings) -> SolvedGroup:
        """Compute a layer's K and V cache scales. V is cached as smoothing leaves it, and K is never smoothed."""
        assert self.candidate.kv_cache
        attention = self.reader.source.architecture.attention(layer)
        divisor = self._row_divisor(GroupId(layer, KV_CACHE), attention.value, smoothings)
        maxima = {
            "k": statistics.key_max,
            "v": statistics.value_max if divisor is None else statistics.value_max / divisor,
        }
        if attention.is_latent:
            maxima = dict.fromkeys(maxima, torch.maximum(statistics.key_max, statistics.value_max))
        scales, records = {}, {}
        for kind, channel_max in maxima.items():
            path = f"{attention.path}.{kind}_scale"
            scales[path], fallbacks = activation_scale(channel_max, self.candidate.kv_cache, self._dtype)
            records[path] = LinearRecord(statistics.tokens, fallbacks=fallbacks)
        return SolvedGroup({}, records, scales)

    def _row_divisor(self, group_id: GroupId, path: str, smoothings: Smoothings) -> torch.Tensor | None:
        """Return the s of the group that the linear at `path` feeds, which divides that linear's rows, or None."""
        group = self._layer(group_id).group_fed_by(path)
        smoothing = smoothings.get(GroupId(group_id.layer, group.name)) if group else None
        return None if smoothing is None else smoothing.to(self.device)

    def _feeders(self, group_id: GroupId) -> torch.Tensor:
        return torch.tensor(self._layer(group_id).feeding_channels(self._group(group_id)), device=self.device)

    def _layer(self, group_id: GroupId) -> Layer:
        return self.reader.source.architecture.by_layer[group_id.layer]

    def _group(self, group_id: GroupId) -> LinearGroup:
        return self.reader.source.architecture.group(group_id)

    def _read(self, group_id: GroupId, path: str) -> torch.Tensor:
        name = self.reader.source.architecture.module_name(group_id.layer, path)
        return self.reader.read(name, device=self.device)


def _has_too_few_tokens(group: LinearGroup, statistics: InputStatistics) -> bool:
    return group.expert is not None and statistics.tokens < FEWEST_EXPERT_TOKENS


class ExpertInput(NamedTuple):
    """The range of the input of one of an expert's groups, for one candidate."""

    candidate: str
    group: GroupId
    # Which of the expert's two inputs it is: "column" for that of gate and up, "row" for that of down.
    side: str
    # Its largest magnitude, before and after smoothing.
    raw: float
    smoothed: float


def common_ranges(local_inputs: list[ExpertInput], smoothings: dict[str, Smoothings], world: World) -> ExpertRanges:
    """Gather all ranks' expert inputs, and return the one range that a layer's experts have on each side.

    Also changes `smoothings`: an expert that had too few tokens to be smoothed gets a constant smoothing. Without it,
    that expert's input would be of the size that the others have before smoothing, and be clipped.
    """
    alike, ranges = defaultdict[tuple[str, int, str], list[ExpertInput]](list), ExpertRanges()
    for found in (found for of_rank in world.all_gather(local_inputs) for found in of_rank):
        alike[found.candidate, found.group.layer, found.side].append(found)
    for (candidate, _, _), inputs in alike.items():
        vectors = smoothings[candidate]
        plain = [found for found in inputs if found.group in vectors and bool((vectors[found.group] == 1).all())]
        raw = max(found.raw for found in inputs)
        shared = max((found.smoothed for found in inputs if found not in plain), default=0) or raw
        for found in plain if shared else ():
            vectors[found.group] = torch.full_like(vectors[found.group], raw / shared)
        ranges |= {(candidate, found.group): shared for found in inputs}
    return ranges
