"""Methods, the table of algorithms from which validation, help and docs derive, and recipes and candidates."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Literal, NamedTuple

from pydantic import TypeAdapter

from quantrun.quant.schemes import NarrowFormat, NumberFormat, Scheme

# Stands where a group's name would, for what belongs to a layer's KV cache.
KV_CACHE = "kv"
DEFAULT_ALGORITHM = "fp8"
# Stands where an algorithm's name would, for linears that stay as the source has them, also in block FP8.
SOURCE_PRECISION = "source"


class GroupId(NamedTuple):
    """Names a journal entry: one of a layer's fused groups, or its KV cache."""

    layer: int
    group: str


class Method(NamedTuple):
    """How codes are chosen: with which smoothing first, and by GPTQ or by plain rounding."""

    smoothing: Literal["smoothquant", "awq"] | None
    gptq: bool


METHODS = {
    "round": Method(None, gptq=False),
    "smoothquant": Method("smoothquant", gptq=False),
    "awq": Method("awq", gptq=False),
    "gptq": Method(None, gptq=True),
    "smoothquant_gptq": Method("smoothquant", gptq=True),
    "awq_gptq": Method("awq", gptq=True),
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
    # Whether the lowest code is left unused, as in NarrowFormat.
    narrow: bool = False
    # Whether outlier channels are scaled down by a stored vector, where there is nothing to fold that into.
    caps_outliers: bool = False

    @property
    def weight_format(self) -> NumberFormat:
        """The weight's format, with the codes that the solver may choose from."""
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
        return METHODS[self.method].gptq

    @property
    def needs_hessian(self) -> bool:
        return self.uses_gptq or self.smoothing == "awq" or self.scale_search

    @property
    def needs_data(self) -> bool:
        return self.needs_hessian or self.smoothing is not None or self.scheme.has_input_scale


_RECIPE = TypeAdapter(Recipe)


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
            "kv_cache": asdict(self.kv_cache) if self.kv_cache else None,
            "recipes": [{**asdict(recipe), "groups": names} for recipe, names in groups.items()],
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
