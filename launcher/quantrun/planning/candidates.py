"""From a job's quantization section to a recipe for every fused group of every algorithm."""

from dataclasses import dataclass
from typing import Any

from quantrun.algorithms import ALGORITHMS, DEFAULT_ALGORITHM, Algorithm, Candidate, Recipe
from quantrun.errors import Refusal
from quantrun.families import GroupId
from quantrun.job import QuantizationSection, RecipeSettings
from quantrun.planning.patterns import matches, select
from quantrun.planning.recipe import OPTIONS, effective_options, option_value, resolve_recipe
from quantrun.schemes import KV_CACHE_FORMATS
from quantrun.sources.architecture import Architecture


@dataclass(frozen=True)
class Quantization:
    candidates: tuple[Candidate, ...]
    # Job keys with the defaults that were taken, where one value holds for the whole job.
    settled: dict[str, Any]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def resolve_quantization(section: QuantizationSection, architecture: Architecture, serving_tp: int = 1) -> Quantization:
    algorithms = _named_algorithms(section, section.algorithm, "quantization") or {
        DEFAULT_ALGORITHM: ALGORITHMS[DEFAULT_ALGORITHM]
    }
    _check_options(section, algorithms, "quantization")
    owners, warnings = _owners(section, architecture)
    candidates, notes = [], []
    at_tp = f" at the serving TP {serving_tp}" if serving_tp > 1 else ""
    taken: dict[str, set[Any]] = {}
    for name, algorithm in algorithms.items():
        recipes: dict[GroupId, Recipe] = {}
        for owner, groups in owners.items():
            own, options = _choice(section, algorithms, algorithm, owner)
            linears = {path: None for group in groups for path in architecture.family.group(group.group).linears}
            if not groups or not (recipe := resolve_recipe(own, options, architecture, list(linears), serving_tp)):
                continue
            recipes |= dict.fromkeys(groups, recipe)
            for option in set(effective_options(own)) - options.keys():
                taken.setdefault(option, set()).add(option_value(recipe, option))
                if option == "group_size":
                    where = name if owner is None else f"{_override_key(owner)} of {name}"
                    notes.append(
                        f"Using group size {option_value(recipe, option)} for {where}, "
                        f"the largest of 128, 64 and 32 that fits every layer{at_tp}."
                    )
        candidates.append(
            Candidate(name, dict(sorted(recipes.items())), KV_CACHE_FORMATS[_kv_cache(section, algorithm)])
        )
        if architecture.experts and any(recipe.smoothing for recipe in recipes.values()):
            notes.append(f"In {name}, the experts' inputs are not smoothed, since their norm also feeds the router.")
        elif unfed := _unsmoothed_linears(recipes, architecture):
            notes.append(f"In {name}, {unfed[0]} is not smoothed, since no scale passes the activation before it.")
        if algorithm.scheme != "none" and not recipes:
            raise Refusal(f"the ignore patterns and overrides leave {name} nothing to quantize.")
    if section.propagate and (len(candidates) > 1 or not candidates[0].needs_gram):
        raise Refusal("quantization.propagate takes a single algorithm that uses GPTQ or AWQ.")

    usable = {option for algorithm in algorithms.values() for option in effective_options(algorithm)}
    settled = {
        option: next(iter(values))
        for option, values in taken.items()
        if len(values) == 1 and option in usable and getattr(section, option) is None
    }
    if section.scheme is None:
        settled["algorithm"] = tuple(algorithms)
    return Quantization(tuple(candidates), settled, tuple(notes), tuple(warnings))


def _unsmoothed_linears(recipes: dict[GroupId, Recipe], architecture: Architecture) -> list[str]:
    groups = (architecture.family.group(group.group) for group, recipe in recipes.items() if recipe.smoothing)
    return [group.linears[0] for group in groups if not group.fed_by]


def _named_algorithms(settings: RecipeSettings, names: tuple[str, ...] | None, key: str) -> dict[str, Algorithm]:
    if settings.method and not settings.scheme:
        raise Refusal(f"{key}.method needs {key}.scheme beside it.")
    if settings.scheme and names:
        raise Refusal(f"{key} gives both an algorithm and a scheme. An algorithm names its scheme: leave one out.")
    if settings.scheme:
        method = settings.method or "round"
        return {f"{settings.scheme}_{method}": Algorithm(settings.scheme, method)}
    return {name: ALGORITHMS[name] for name in names or ()}


def _options(settings: RecipeSettings) -> dict[str, Any]:
    return settings.model_dump(include=set(OPTIONS), exclude_none=True)


def _check_options(settings: RecipeSettings, algorithms: dict[str, Algorithm], key: str) -> None:
    for option in _options(settings):
        if not any(option in effective_options(algorithm) for algorithm in algorithms.values()):
            raise Refusal(f"{key}.{option} has no effect on {' or '.join(algorithms)}. Leave it out.")


def _override_key(index: int) -> str:
    return f"quantization.overrides[{index}]"


def _choice(
    section: QuantizationSection, algorithms: dict[str, Algorithm], algorithm: Algorithm, owner: int | None
) -> tuple[Algorithm, dict[str, Any]]:
    """An override that names an algorithm or a scheme starts afresh. Any other adjusts the job's options."""
    if owner is None:
        return algorithm, _options(section)
    override, key = section.overrides[owner], _override_key(owner)
    own = _named_algorithms(override, (override.algorithm,) if override.algorithm else None, key)
    _check_options(override, own or algorithms, key)
    if not own:
        return algorithm, _options(section) | _options(override)
    (chosen,) = own.values()
    if chosen.kv_cache != "none":
        raise Refusal(f"{key} names {override.algorithm}, but the KV cache has one format. Pass --kv-cache.")
    return chosen, _options(override)


def _owners(
    section: QuantizationSection, architecture: Architecture
) -> tuple[dict[int | None, list[GroupId]], list[str]]:
    """The groups that each override decides, with None for the job's own algorithm. The last match wins."""
    family = architecture.family
    outside = (
        *family.both_names(family.head),
        *architecture.tables(),
        *family.vision,
        *map(family.in_model, family.vision),
        *architecture.routers(),
    )
    ignored = select(section.ignore, architecture, "quantization.ignore")
    warnings = [
        f"the ignore pattern '{pattern}' matches no linear."
        for pattern in ignored.idle
        if not any(matches(pattern, module) for module in outside)
    ]
    owner: dict[GroupId, int | None] = dict.fromkeys(architecture.group_ids())
    for index, override in enumerate(section.overrides):
        selection = select(override.match, architecture, _override_key(index))
        for pattern in selection.idle:
            if module := next((module for module in outside if matches(pattern, module)), None):
                raise Refusal(
                    f"{_override_key(index)} selects {module}, but only the linears of decoder layers can be quantized."
                )
            warnings.append(f"the pattern '{pattern}' of {_override_key(index)} matches no linear.")
        owner |= dict.fromkeys(selection.groups, index)
    _check_experts_are_alike(
        {group: -1 if group in ignored.groups else key for group, key in owner.items()}, architecture
    )
    owners: dict[int | None, list[GroupId]] = {key: [] for key in (None, *range(len(section.overrides)))}
    for group, key in owner.items():
        if group not in ignored.groups:
            owners[key].append(group)
    warnings += [
        f"{_override_key(key)} decides no linear, so it has no effect."
        for key, groups in owners.items()
        if key is not None and not groups
    ]
    return owners, warnings


def _check_experts_are_alike(choices: dict[GroupId, int | None], architecture: Architecture) -> None:
    firsts: dict[int, GroupId] = {}
    for group, choice in choices.items():
        if architecture.family.group(group.group).expert is not None:
            first = firsts.setdefault(group.layer, group)
            if choices[first] != choice:
                one, other = (architecture.family.linear_names(own)[0] for own in (first, group))
                raise Refusal(
                    f"the ignore patterns and overrides set {one} apart from {other}. Servers fuse a layer's experts, "
                    "so they need one scheme: select all of them or none."
                )


def _kv_cache(section: QuantizationSection, algorithm: Algorithm) -> str:
    if algorithm.kv_cache != "none" and section.kv_cache not in (None, algorithm.kv_cache):
        raise Refusal(f"kv_fp8 contradicts --kv-cache {section.kv_cache}. Use --algorithm no_quant with that flag.")
    return section.kv_cache or algorithm.kv_cache
