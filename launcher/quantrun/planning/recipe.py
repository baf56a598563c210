"""Settling one algorithm and its options against the model's shape."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from quantrun.algorithms import METHODS, Algorithm, Recipe
from quantrun.errors import Refusal
from quantrun.planning.layout import possible_tps
from quantrun.planning.serving import blocked_lengths
from quantrun.schemes import SCHEMES, NumberFormat
from quantrun.sources.architecture import Architecture

DEFAULT_GROUP_SIZES = (128, 64, 32)

# When each option has an effect, given the recipe as its algorithm defines it.
_APPLIES: dict[str, Callable[[Recipe], bool]] = {
    "bits": lambda recipe: recipe.scheme == SCHEMES["int4"],
    "symmetric": lambda recipe: recipe.scheme == SCHEMES["int4"],
    "group_size": lambda recipe: _has_free_group_size(recipe.scheme.weights),
    "scale_search": lambda recipe: recipe.scheme.weights.kind == "int" or recipe.scheme.weights.bits == 4,
    "damping": lambda recipe: recipe.uses_gptq,
    "activation_order": lambda recipe: recipe.uses_gptq,
    "alpha": lambda recipe: recipe.smoothing == "smoothquant",
}
OPTIONS = tuple(_APPLIES)


def _has_free_group_size(weights: NumberFormat) -> bool:
    return weights.granularity in ("group", "block") and weights.group_size is None


def _plain_recipe(algorithm: Algorithm) -> Recipe | None:
    scheme, method = SCHEMES[algorithm.scheme], METHODS[algorithm.method]
    if scheme is None:
        if algorithm.method != "round":
            raise Refusal(f"the method {algorithm.method} needs a scheme other than 'none'.")
        return None
    recipe = Recipe(scheme, algorithm.method)
    # Where H is gathered anyway, the search is nearly free.
    return replace(recipe, scale_search=(method.gptq or method.smoothing == "awq") and _APPLIES["scale_search"](recipe))


def effective_options(algorithm: Algorithm) -> list[str]:
    recipe = _plain_recipe(algorithm)
    return [option for option, applies in _APPLIES.items() if recipe and applies(recipe)]


def option_value(recipe: Recipe, option: str) -> Any:
    """What a job would set to get this recipe."""
    weights = recipe.scheme.weights
    if option == "group_size" and weights.granularity == "channel":
        return "channel"
    return getattr(weights if hasattr(weights, option) else recipe, option)


def resolve_recipe(
    algorithm: Algorithm,
    options: dict[str, Any],
    architecture: Architecture,
    linears: Sequence[str],
    serving_tp: int = 1,
) -> Recipe | None:
    """The recipe for `linears`, with those of the `options` that have an effect on it."""
    recipe = _plain_recipe(algorithm)
    if recipe is None:
        return None
    options = {option: options[option] for option in effective_options(algorithm) if option in options}
    requested = options.pop("group_size", None)
    weights = replace(
        recipe.scheme.weights, **{key: options.pop(key) for key in ("bits", "symmetric") if key in options}
    )
    if requested == "channel":
        if weights.granularity == "block":
            raise Refusal("block_fp8 takes a number as its group size. For a scale per channel, use fp8_dynamic.")
        weights = replace(weights, granularity="channel")
    elif weights.granularity in ("group", "block"):
        size = _group_size(weights, requested, architecture, linears, serving_tp)
        weights = replace(weights, group_size=size)
    return replace(recipe, scheme=replace(recipe.scheme, weights=weights), **options)


def _group_size(
    weights: NumberFormat, requested: int | None, architecture: Architecture, linears: Sequence[str], serving_tp: int
) -> int:
    def misfit(size: int, tp: int = serving_tp) -> str | None:
        lengths = blocked_lengths(weights, linears, architecture, tp)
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
