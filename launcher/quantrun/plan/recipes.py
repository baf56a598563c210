"""From a job's quantization section to a recipe for every fused group of every algorithm.

The patterns of `ignore` and `overrides` decide which algorithm a group takes, and the options then adjust its recipe.
"""

import fnmatch
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quantrun.config.job import Override, QuantizationSection, RecipeSettings
from quantrun.distributed.layout import possible_tps
from quantrun.errors import Refusal
from quantrun.formats.base import grouped_lengths
from quantrun.models.architecture import Architecture
from quantrun.quant.algorithms import (
    ALGORITHMS,
    DEFAULT_ALGORITHM,
    HEAD,
    SAME_ALGORITHM,
    SOURCE_PRECISION,
    Algorithm,
    Candidate,
    GroupId,
    Recipe,
)
from quantrun.quant.schemes import KV_CACHE_FORMATS, OF_ANY_BITS, SCHEMES, NumberFormat, Scheme, with_weights

DEFAULT_GROUP_SIZES = (128, 64, 32)
# Stand where an override's index would, for ignored groups and for those that `non_experts` and `head` decide.
_IGNORED, _NON_EXPERTS, _HEAD = -1, -2, -3
_SETTINGS = {_NON_EXPERTS: "non_experts", _HEAD: "head"}

# When each option has an effect, given the recipe as its algorithm defines it.
_APPLIES: dict[str, Callable[[Recipe], bool]] = {
    "bits": lambda recipe: recipe.scheme.name in OF_ANY_BITS,
    "symmetric": lambda recipe: recipe.scheme == SCHEMES["int4"],
    "group_size": lambda recipe: _has_free_group_size(recipe.scheme.weights),
    "scale_search": lambda recipe: recipe.scheme.weights.kind == "int" or recipe.scheme.weights.bits < 8,
    "negative_scales": lambda recipe: recipe.scheme == SCHEMES["int4"],
    "damping": lambda recipe: recipe.uses_gptq,
    "activation_order": lambda recipe: recipe.uses_gptq,
    "alpha": lambda recipe: recipe.smoothing == "smoothquant",
    "duo_scaling": lambda recipe: recipe.smoothing == "awq",
    "input_range": lambda recipe: recipe.scheme.has_input_scale,
    # The histogram is that of the inputs before any smoothing.
    "input_headroom": lambda recipe: recipe.scheme == SCHEMES["nvfp4"] and not recipe.smoothing,
}

OPTIONS = tuple(_APPLIES)


@dataclass(frozen=True)
class Quantization:
    """A resolved quantization section: a candidate for each algorithm, and what to tell the user."""

    candidates: tuple[Candidate, ...]
    # Job keys with the defaults that were taken, where one value holds for the whole job.
    settled: dict[str, Any]
    notes: tuple[str, ...]
    warnings: tuple[str, ...]


def resolve_quantization(section: QuantizationSection, architecture: Architecture, serving_tp: int = 1) -> Quantization:
    """Give every fused group its recipe under each of the job's algorithms, or refuse the section."""
    algorithms = _named_algorithms(section, section.algorithm, "quantization") or {
        DEFAULT_ALGORITHM: ALGORITHMS[DEFAULT_ALGORITHM]
    }
    is_mixed = bool(section.overrides or section.non_experts or section.head)
    _check_options(
        section.model_copy(update={"negative_scales": None}) if is_mixed else section, algorithms, "quantization"
    )
    by_override, warnings = _groups_by_override(section, architecture)
    candidates, notes = [], []
    at_tp = f" at the serving TP {serving_tp}" if serving_tp > 1 else ""
    taken: dict[str, set[Any]] = {}
    for name, algorithm in algorithms.items():
        recipes: dict[GroupId, Recipe] = {}
        for override_index, groups in by_override.items():
            if override_index == _NON_EXPERTS and section.non_experts == SOURCE_PRECISION:
                recipes |= _as_in_the_source(groups, architecture)
                continue
            chosen, options = _algorithm_and_options(section, algorithms, algorithm, override_index)
            if not groups or not (recipe := resolve_recipe(chosen, options, architecture, groups, serving_tp)):
                continue
            correcting = replace(recipe, corrects_errors=section.propagate and recipe.needs_hessian)
            recipes |= {group: recipe if group.group == HEAD else correcting for group in groups}
            for option in set(effective_options(chosen)) - options.keys():
                taken.setdefault(option, set()).add(option_value(recipe, option))
                if option == "group_size":
                    where = name if override_index is None else f"{_override_key(override_index)} of {name}"
                    notes.append(
                        f"Using group size {option_value(recipe, option)} for {where}, "
                        f"the largest of 128, 64 and 32 that fits every layer{at_tp}."
                    )
        candidates.append(
            Candidate(name, dict(sorted(recipes.items())), KV_CACHE_FORMATS[_kv_cache(section, algorithm)])
        )
        if algorithm.scheme != "none" and not recipes:
            raise Refusal(f"the ignore patterns and overrides leave {name} nothing to quantize.")
    if section.head and not any(candidate.head for candidate in candidates):
        raise Refusal(f"--head {section.head} quantizes no weights in this job. Name another, or leave it out.")
    if section.propagate and (len(candidates) > 1 or not candidates[0].corrects_errors):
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


def notes_on_groups(candidates: Sequence[Candidate], architecture: Architecture) -> Iterator[str]:
    """Yield notes on the linears that every job leaves alone, and on those that a candidate cannot smooth."""
    left = dict[str, dict[str, None]]()
    for group, reason in (each for layer in architecture.distinct_layers for each in layer.left_alone):
        left.setdefault(reason, {}).update(dict.fromkeys(group.linears))
    if left.keys() - {"a router"}:
        yield f"Left unquantized: {'; '.join(f'{_listed(paths)} ({reason})' for reason, paths in left.items())}."
    for candidate in candidates:
        smoothed = (
            group for recipe, groups in candidate.groups_by_recipe.items() if recipe.smoothing for group in groups
        )
        if unfed := {g.linears[0]: None for _, _, g in architecture.distinct_groups(smoothed) if not g.fed_by}:
            yield (
                f"In {candidate.name}, the input of {_listed(unfed)} is not smoothed: what feeds it cannot take the "
                "scales without a change of the output."
            )


def _listed(paths: Iterable[str]) -> str:
    return ", ".join(re.sub(r"\bexperts\.0\b", "experts.*", path) for path in paths)


def _as_in_the_source(groups: list[GroupId], architecture: Architecture) -> dict[GroupId, Recipe]:
    """Return the recipes that keep these groups' FP8 blocks. One with a short block at its edge is left unquantized."""
    sides = {}
    for group_id in groups:
        group = architecture.group(group_id)
        if (side := group.fp8_block) and not any(length % side for length in (group.inputs, *group.outputs)):
            sides[group_id] = side
    formats = {side: NumberFormat("float", 8, "block", side, scale_format="source") for side in set(sides.values())}
    recipes = {
        side: Recipe(with_weights(Scheme("block_fp8", weights), weights), "round") for side, weights in formats.items()
    }
    return {group_id: recipes[side] for group_id, side in sides.items()}


def _named_algorithms(settings: RecipeSettings, names: tuple[str, ...] | None, key: str) -> dict[str, Algorithm]:
    """Return the algorithms that `names` gives, or the one that the settings' scheme and method make, by name."""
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
    return f"quantization.{_SETTINGS[index]}" if index in _SETTINGS else f"quantization.overrides[{index}]"


def _algorithm_and_options(
    section: QuantizationSection, algorithms: dict[str, Algorithm], algorithm: Algorithm, override_index: int | None
) -> tuple[Algorithm, dict[str, Any]]:
    """Return the algorithm and options for the groups of an override, or with None for those of no override.

    An override that names an algorithm or a scheme starts afresh, but for `negative_scales`, which says what the server
    takes. Any other adjusts the job's options.
    """
    if override_index is None:
        return algorithm, _options(section)
    key = _override_key(override_index)
    override = (
        Override(match=("*",), algorithm=getattr(section, _SETTINGS[override_index]))
        if override_index in _SETTINGS
        else section.overrides[override_index]
    )
    named = _named_algorithms(override, (override.algorithm,) if override.algorithm else None, key)
    _check_options(override, named or algorithms, key)
    if not named:
        return algorithm, _options(section) | _options(override)
    (chosen,) = named.values()
    if chosen.kv_cache != "none":
        raise Refusal(f"{key} names {override.algorithm}, but the KV cache has one format. Pass --kv-cache.")
    return chosen, section.model_dump(include={"negative_scales"}, exclude_none=True) | _options(override)


def _groups_by_override(
    section: QuantizationSection, architecture: Architecture
) -> tuple[dict[int | None, list[GroupId]], list[str]]:
    """Return the groups that each override decides, by its index, and warnings of patterns without effect.

    The last match wins. Groups that no override matches are under None, and ignored ones are left out.
    """
    named = [
        architecture.head,
        architecture.embedding,
        *architecture.towers,
        *architecture.mtp,
        *architecture.other_matrices,
    ]
    for index, layer in enumerate(architecture.by_layer):
        named += [architecture.module_name(index, path) for group, _ in layer.left_alone for path in group.linears]
    outside = [alias for name in named for alias in (name, *architecture.aliases(name))]
    heads = [architecture.head, *architecture.aliases(architecture.head)]
    if section.head and (both := [each for each in section.ignore if any(matches(each, head) for head in heads)]):
        raise Refusal(f"--head quantizes {architecture.head}, and --ignore '{both[0]}' names it. Leave one out.")
    ignored = select(section.ignore, architecture, "quantization.ignore")
    warnings = [
        f"the ignore pattern '{pattern}' matches no linear."
        for pattern in ignored.unmatched
        if not any(matches(pattern, module) for module in outside)
    ]
    override_of: dict[GroupId, int | None] = dict.fromkeys(architecture.group_ids())
    if section.non_experts:
        if not architecture.experts:
            raise Refusal("--non-experts is for a mixture of experts, and this model has none. Leave it out.")
        override_of |= {group: _NON_EXPERTS for group in override_of if architecture.group(group).expert is None}
    if section.head == SAME_ALGORITHM:
        override_of[architecture.head_entry] = None
    for index, override in enumerate(section.overrides):
        selection = select(override.match, architecture, _override_key(index))
        for pattern in selection.unmatched:
            if section.head == SAME_ALGORITHM and any(matches(pattern, head) for head in heads):
                override_of[architecture.head_entry] = index
                continue
            if module := next((module for module in outside if matches(pattern, module)), None):
                raise Refusal(
                    f"{_override_key(index)} selects {module}, but only the linears of decoder layers can be "
                    "quantized by an override, and not all of those."
                    + " For the head, pass --head same."
                    * (module in heads)
                )
            warnings.append(f"the pattern '{pattern}' of {_override_key(index)} matches no linear.")
        override_of |= dict.fromkeys(selection.groups, index)
    _check_experts_are_alike(
        {group: _IGNORED if group in ignored.groups else key for group, key in override_of.items()}, architecture
    )
    by_override: dict[int | None, list[GroupId]] = {
        key: [] for key in (None, _NON_EXPERTS, *range(len(section.overrides)))
    }
    for group, key in override_of.items():
        if group not in ignored.groups:
            by_override[key].append(group)
    warnings += [
        f"{_override_key(key)} decides no linear, so it has no effect."
        for key, groups in by_override.items()
        if key not in (None, _NON_EXPERTS) and not groups
    ]
    if section.head and section.head != SAME_ALGORITHM:
        by_override[_HEAD] = [architecture.head_entry]
    return by_override, warnings


def _check_experts_are_alike(choices: dict[GroupId, int | None], architecture: Architecture) -> None:
    firsts: dict[int, GroupId] = {}
    for group, choice in choices.items():
        if architecture.group(group).expert is not None:
            first = firsts.setdefault(group.layer, group)
            if choices[first] != choice:
                one, other = (architecture.linear_names(group_id)[0] for group_id in (first, group))
                raise Refusal(
                    f"the ignore patterns and overrides set {one} apart from {other}. Servers fuse a layer's experts, "
                    "so they need one scheme: select all of them or none."
                )


def _kv_cache(section: QuantizationSection, algorithm: Algorithm) -> str:
    if algorithm.kv_cache != "none" and section.kv_cache not in (None, algorithm.kv_cache):
        raise Refusal(f"kv_fp8 contradicts --kv-cache {section.kv_cache}. Use --algorithm no_quant with that flag.")
    return section.kv_cache or algorithm.kv_cache


def _has_free_group_size(weights: NumberFormat) -> bool:
    return weights.granularity in ("group", "block") and weights.group_size is None


def _plain_recipe(algorithm: Algorithm) -> Recipe | None:
    """Return the algorithm's recipe before any option is applied, or None if it quantizes no weights."""
    scheme = SCHEMES[algorithm.scheme]
    if scheme is None:
        if algorithm.method != "round":
            raise Refusal(f"the method {algorithm.method} needs a scheme other than 'none'.")
        return None
    recipe = Recipe(scheme, algorithm.method)
    # Where the Hessian is collected anyway, the scale search is nearly free.
    return replace(recipe, scale_search=recipe.needs_hessian and _APPLIES["scale_search"](recipe))


def effective_options(algorithm: Algorithm) -> list[str]:
    """Return the names of the options that have an effect on the algorithm."""
    recipe = _plain_recipe(algorithm)
    return [option for option, applies in _APPLIES.items() if recipe and applies(recipe)]


def option_value(recipe: Recipe, option: str) -> Any:
    """Return the value that a job would give the option to get this recipe."""
    weights = recipe.scheme.weights
    if option == "group_size" and weights.granularity == "channel":
        return "channel"
    return getattr(weights if hasattr(weights, option) else recipe, option)


def resolve_recipe(
    algorithm: Algorithm,
    options: dict[str, Any],
    architecture: Architecture,
    groups: Sequence[GroupId],
    serving_tp: int = 1,
) -> Recipe | None:
    """Return the recipe for `groups`, with those of the `options` that have an effect on it.

    None stands for an algorithm that quantizes no weights.
    """
    recipe = _plain_recipe(algorithm)
    if recipe is None:
        return None
    options = {option: options[option] for option in effective_options(algorithm) if option in options}
    if "input_range" in options and "input_headroom" in options:
        raise Refusal("input_range and input_headroom both set the scale of the inputs. Leave one out.")
    requested = options.pop("group_size", None)
    weights = replace(
        recipe.scheme.weights, **{key: options.pop(key) for key in ("bits", "symmetric") if key in options}
    )
    if requested == "channel":
        if weights.granularity == "block":
            raise Refusal("block_fp8 takes a number as its group size. For a scale per channel, use fp8_dynamic.")
        weights = replace(weights, granularity="channel")
    elif weights.granularity in ("group", "block"):
        size = _group_size(weights, requested, architecture, groups, serving_tp)
        weights = replace(weights, group_size=size)
    if (inputs := recipe.scheme.activations) and inputs.group_size not in (None, weights.group_size):
        _group_size(inputs, None, architecture, groups, serving_tp)
    may_be_negative = options.pop("negative_scales", _APPLIES["negative_scales"](recipe))
    recipe = replace(recipe, scheme=with_weights(recipe.scheme, weights), **options)
    gains = recipe.scale_search and weights.symmetric and weights.granularity == "group" and weights.bits <= 4
    return replace(recipe, negative_scales=may_be_negative and gains)


def _group_size(
    weights: NumberFormat, requested: int | None, architecture: Architecture, groups: Sequence[GroupId], serving_tp: int
) -> int:
    """Return the scheme's group size, the requested one, or else the largest usual one that divides every linear.

    If it does not fit, the refusal says what would.
    """
    distinct = architecture.distinct_groups(groups)

    def misfit(size: int, tp: int = serving_tp) -> str | None:
        lengths = grouped_lengths(weights, distinct, tp)
        return next((place for place, length in lengths.items() if length % size), None)

    given = weights.group_size or requested
    for size in (given,) if given else DEFAULT_GROUP_SIZES:
        if not misfit(size):
            return size
    tps = [str(tp) for tp in possible_tps(architecture) if not misfit(size, tp)]
    other_tp = f", or use --inference-tp {' or '.join(tps)}" if tps else ""
    if weights.group_size:
        raise Refusal(
            f"the scheme's groups of {size} do not divide the {misfit(size)}. Pass --ignore for it{other_tp}."
        )
    usual = [size for size in DEFAULT_GROUP_SIZES if not misfit(size)]
    working = usual or [max(size for size in range(1, DEFAULT_GROUP_SIZES[0]) if not misfit(size))]
    subject = f"--group-size {requested} does not divide" if requested else "no usual group size divides"
    raise Refusal(f"{subject} the {misfit(size)}. Use --group-size {' or '.join(map(str, working))}{other_tp}.")


@dataclass(frozen=True)
class Selection:
    """The fused groups that a list of patterns selects."""

    groups: set[GroupId]
    # Patterns that match no linear of a decoder layer.
    unmatched: list[str]


def matches(pattern: str, module: str) -> bool:
    """Whether a pattern selects a module by its name, its weight's name on disk, or a module that contains it."""
    if pattern.startswith("re:"):
        return any(re.match(pattern.removeprefix("re:"), name) for name in (module, f"{module}.weight"))
    return any(fnmatch.fnmatchcase(f"{module}.weight", glob) for glob in (pattern, f"{pattern}.*"))


def select(patterns: Sequence[str], architecture: Architecture, setting: str) -> Selection:
    """Find the groups that the patterns select, and refuse part of a group. `setting` is the job key, for refusals."""
    if not patterns:
        return Selection(set(), [])
    members = {group: architecture.linear_names(group) for group in architecture.group_ids()}
    spellings = dict[str, tuple[str, ...]]()
    for group, names in members.items():
        joined = architecture.stored_names(group) if architecture.group(group).joined_as else ()
        spellings |= {name: (name, *architecture.aliases(name), *joined) for name in names}
    found = {
        pattern: {name for name, aliases in spellings.items() if any(matches(pattern, alias) for alias in aliases)}
        for pattern in patterns
    }
    selected = set().union(*found.values())
    for names in members.values():
        left_out = [name for name in names if name not in selected]
        if left_out and len(left_out) < len(names):
            taken = next(name for name in names if name in selected)
            raise Refusal(
                f"{setting} selects {taken} but not {left_out[0]}. Servers fuse them, so they need one scheme: "
                "select all of the group or none."
            )
    return Selection(
        {group_id for group_id, names in members.items() if names[0] in selected},
        [pattern for pattern, names in found.items() if not names],
    )
