"""Settling a job's quantization settings against the model's shape."""

from dataclasses import fields, replace

from quantrun.algorithms import ALGORITHMS, GptqSettings, Recipe
from quantrun.errors import Refusal
from quantrun.job import QuantizationSection
from quantrun.sources.architecture import Architecture

DEFAULT_GROUP_SIZES = (128, 64, 32)


def resolve_recipe(settings: QuantizationSection, architecture: Architecture) -> Recipe:
    recipe = ALGORITHMS[settings.algorithm]
    gptq = settings.model_dump(include={field.name for field in fields(GptqSettings)}, exclude_none=True)
    unused = [] if recipe.method == "gptq" else list(gptq)
    weights = recipe.scheme.weights
    if weights.granularity == "group":
        weights = replace(weights, group_size=_group_size(settings.group_size, architecture))
    elif settings.group_size is not None:
        unused.append("group_size")
    if unused:
        raise Refusal(f"quantization.{unused[0]} has no effect on {settings.algorithm}. Leave it out.")
    return replace(recipe, scheme=replace(recipe.scheme, weights=weights), gptq=replace(recipe.gptq, **gptq))


def _group_size(requested: int | None, architecture: Architecture) -> int:
    widths = {linear: inputs for linear, (_, inputs) in architecture.linear_shapes().items()}

    def fits(size: int) -> bool:
        return all(width % size == 0 for width in widths.values())

    for size in (requested,) if requested else DEFAULT_GROUP_SIZES:
        if fits(size):
            return size
    linear = next(linear for linear, width in widths.items() if width % size)
    usual = [size for size in DEFAULT_GROUP_SIZES if fits(size)]
    working = usual or [max(size for size in range(1, DEFAULT_GROUP_SIZES[0]) if fits(size))]
    subject = f"--group-size {requested} does not divide" if requested else "no usual group size divides"
    raise Refusal(
        f"{subject} the {widths[linear]} inputs of {linear}. Use --group-size {' or '.join(map(str, working))}."
    )
