"""Methods, the table of algorithms from which validation, help and docs derive, and recipes and candidates."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter

from quantrun.quant.schemes import NarrowFormat, NumberFormat, Scheme, SharedFormat

# Stands where a group's name would, for what belongs to a layer's KV cache.
KV_CACHE = "kv"
# The name of the output head's group. It counts as a layer after the last.
HEAD = "head"
DEFAULT_ALGORITHM = "fp8"
# Stands where an algorithm's name would, for a head that is quantized like the layers.
SAME_ALGORITHM = "same"
# Stands where an algorithm's name would, for linears that stay as the source has them, also in block FP8.
SOURCE_PRECISION = "source"


class GroupId(NamedTuple):
    """Names a journal entry: one of a layer's fused groups, its KV cache, or the head."""

    layer: int
    group: str


# What a solver can be told of a linear's input. `InputStatistics` defines them, and each merges across ranks.
Statistic = Literal["maxima", "histogram", "hessian", "drift"]
# Whose activations are measured: the source model's, or those of the model as far as it is quantized.
StreamName = Literal["source", "quantized"]


class Method(NamedTuple):
    """How codes are chosen, and the statistics that the calibration loop must supply for each step."""

    smoothing: Literal["smoothquant", "awq"] | None
    rounding: Literal["nearest", "gptq"]
    to_smooth: tuple[Statistic, ...] = ()
    to_round: tuple[Statistic, ...] = ()


METHODS = {
    "round": Method(None, "nearest"),
    "smoothquant": Method("smoothquant", "nearest", to_smooth=("maxima",)),
    "awq": Method("awq", "nearest", to_smooth=("hessian",)),
    "gptq": Method(None, "gptq", to_round=("hessian",)),
    "smoothquant_gptq": Method("smoothquant", "gptq", to_smooth=("maxima",), to_round=("hessian",)),
    "awq_gptq": Method("awq", "gptq", to_smooth=("hessian",), to_round=("hessian",)),
}


class Algorithm(NamedTuple):
    """What an algorithm's name stands for, as keys of SCHEMES, METHODS and KV_CACHE_FORMATS."""

    scheme: str
    method: str = "round"
    kv_cache: str = "none"


ALGORITHMS = {
    "no_quant": Algorithm("none"),
    "kv_fp8": Algorithm("none", kv_cache="fp8"),
    "fp8": Algorithm("fp8"),
    "fp8_dynamic": Algorithm("fp8_dynamic"),
    "block_fp8": Algorithm("block_fp8"),
    "int8": Algorithm("int8"),
    "int8_sq": Algorithm("int8", "smoothquant"),
    "int8_dynamic": Algorithm("int8_dynamic"),
    "int8_gptq": Algorithm("int8_dynamic", "smoothquant_gptq"),
    "int8_weight": Algorithm("int8_weight"),
    "int4": Algorithm("int4"),
    "int4_awq": Algorithm("int4", "awq"),
    "int4_gptq": Algorithm("int4", "gptq"),
    "w4a8_awq": Algorithm("w4a8", "awq"),
    "nvfp4": Algorithm("nvfp4"),
    "nvfp4_gptq": Algorithm("nvfp4", "gptq"),
    "nvfp4_weight": Algorithm("nvfp4_weight"),
    "mxfp4": Algorithm("mxfp4"),
    "mxfp8": Algorithm("mxfp8"),
}


@dataclass(frozen=True)
class Recipe:
    """All that a solver is told: a number format, and how to choose its scales and codes."""

    scheme: Scheme
    method: str
    scale_search: bool = False
    damping: float = 0.1
    activation_order: bool = True
    alpha: float = 0.5
    # Whether AWQ's scales allow for the size of the weights as well as for that of the inputs.
    duo_scaling: bool = True
    # What a static input scale covers instead of the largest input: a constant, or as in `range_with_headroom`.
    input_range: float | None = None
    input_headroom: float | None = None
    # Whether the lowest code is left unused, as in NarrowFormat.
    narrow: bool = False
    # Whether outlier channels are scaled down by a stored vector, where there is nothing to fold that into.
    caps_outliers: bool = False
    # Whether the scale search gives a group a negative scale, so that its largest weight can take the lowest code.
    negative_scales: bool = False
    # Whether the linear also makes up for the errors of those before it, which `quantization.propagate` asks for.
    corrects_errors: bool = False
    # Whether a layer's experts share their weights' per-tensor or global scale.
    shares_scale: bool = False
    # What that scale must cover. It is set only for the solver, once all ranks have seen their experts.
    weight_range: float | None = None

    @property
    def weight_format(self) -> NumberFormat:
        """The weight's format, with the codes that the solver may choose from."""
        if self.weight_range is not None:
            return SharedFormat(**vars(self.scheme.weights), largest=self.weight_range)
        return NarrowFormat(**vars(self.scheme.weights)) if self.narrow else self.scheme.weights

    @property
    def smoothing(self) -> str | None:
        return METHODS[self.method].smoothing

    @property
    def keeps_source(self) -> bool:
        """Whether the codes and scales are the source's own, and nothing is solved."""
        return self.scheme.weights.scale_format == "source"

    @property
    def uses_gptq(self) -> bool:
        return METHODS[self.method].rounding == "gptq"

    @cached_property
    def needs(self) -> dict[StreamName, frozenset[Statistic]]:
        """The statistics that it takes, by the stream on which they are measured. It is empty without data."""
        method = METHODS[self.method]
        of_source: set[Statistic] = {*method.to_smooth}
        to_round: set[Statistic] = {*method.to_round}
        if self.scheme.has_input_scale:
            of_source.add("maxima")
        if self.input_headroom:
            of_source.add("histogram")
        if self.scale_search:
            to_round.add("hessian")
        if self.corrects_errors:
            return {"source": frozenset({"maxima", *of_source}), "quantized": frozenset({"hessian", "drift"})}
        return {"source": frozenset(of_source | to_round)} if of_source | to_round else {}

    @property
    def needs_hessian(self) -> bool:
        return any("hessian" in statistics for statistics in self.needs.values())

    @property
    def needs_data(self) -> bool:
        return bool(self.needs)


_RECIPE = TypeAdapter(Recipe)
# A manifest has a key of its own for whether errors are corrected.
_UNSTORED = {"corrects_errors", "weight_range"}
# It leaves out these fields of recipes and formats while they have these values, as those of earlier releases do.
_IMPLIED = {"duo_scaling": True, "input_range": None, "input_headroom": None}
_IMPLIED |= dict.fromkeys(("shares_scale", "is_e3m2", "spans_fp8"), False)


def as_in_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of a recipe, a scheme or a number format without those that a manifest implies."""
    kept = {key: value for key, value in fields.items() if key not in _IMPLIED or value != _IMPLIED[key]}
    return {key: as_in_manifest(value) if isinstance(value, dict) else value for key, value in kept.items()}


@dataclass(frozen=True)
class Candidate:
    """One quantized model that a job makes."""

    name: str
    # Groups that are not here stay as they are.
    recipes: dict[GroupId, Recipe]
    kv_cache: NumberFormat | None

    def entries(self, cached_layers: Iterable[int]) -> list[GroupId]:
        """Return all the entries that the journal holds for this candidate once it is finished."""
        caches = [GroupId(layer, KV_CACHE) for layer in cached_layers if self.kv_cache]
        return sorted([*self.recipes, *caches])

    def describe(self) -> dict[str, Any]:
        """Return the candidate as the journal's manifest stores it. `from_description` reads that back."""
        groups = {recipe: [f"{layer}.{name}" for layer, name in ids] for recipe, ids in self.groups_by_recipe.items()}
        return {
            "kv_cache": as_in_manifest(asdict(self.kv_cache)) if self.kv_cache else None,
            "recipes": [
                {**as_in_manifest(_RECIPE.dump_python(recipe, exclude=_UNSTORED)), "groups": names}
                for recipe, names in groups.items()
            ],
        }

    @classmethod
    def from_description(cls, name: str, description: dict[str, Any]) -> "Candidate":
        recipes = {}
        for stored in description["recipes"]:
            recipe = _RECIPE.validate_python(stored)
            for layer, group in (group.split(".") for group in stored["groups"]):
                recipes[GroupId(int(layer), group)] = recipe
        kv_cache = description["kv_cache"]
        return cls(name, dict(sorted(recipes.items())), NumberFormat(**kv_cache) if kv_cache else None)

    @cached_property
    def groups_by_recipe(self) -> dict[Recipe, list[GroupId]]:
        # A large mixture has tens of thousands of groups, which share a few objects. Hashing each would be slow.
        alike, groups = {id(recipe): recipe for recipe in self.recipes.values()}, dict[Recipe, list[GroupId]]()
        lists = {key: groups.setdefault(recipe, []) for key, recipe in alike.items()}
        for group, recipe in self.recipes.items():
            lists[id(recipe)].append(group)
        return groups

    @cached_property
    def head(self) -> Recipe | None:
        """The recipe of the output head, if that is quantized."""
        return next((recipe for entry, recipe in self.recipes.items() if entry.group == HEAD), None)

    @property
    def distinct_recipes(self) -> list[Recipe]:
        return list(self.groups_by_recipe)

    @property
    def schemes(self) -> list[Scheme]:
        return list(dict.fromkeys(recipe.scheme for recipe in self.distinct_recipes))

    @property
    def needs_data(self) -> bool:
        return self.kv_cache is not None or any(recipe.needs_data for recipe in self.distinct_recipes)

    @property
    def needs_hessian(self) -> bool:
        return any(recipe.needs_hessian for recipe in self.distinct_recipes)

    @property
    def corrects_errors(self) -> bool:
        return any(recipe.corrects_errors for recipe in self.distinct_recipes)

    @property
    def has_cache_scales(self) -> bool:
        """Whether the KV cache is quantized with calibrated scales."""
        return self.kv_cache is not None and self.kv_cache.scale_format != "one"

    @property
    def has_negative_scales(self) -> bool:
        return any(recipe.negative_scales for recipe in self.distinct_recipes)
