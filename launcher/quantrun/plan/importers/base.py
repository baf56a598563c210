"""What reading another library's recipe gives, and the step from its number formats to quantrun's schemes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from quantrun.errors import Refusal
from quantrun.quant.schemes import KV_CACHE_FORMATS, OF_ANY_BITS, SCHEMES, NumberFormat, with_weights

# Keys of a job's quantization section: a scheme, a method and their options.
Settings = dict[str, Any]
ModuleClass = Literal["Linear", "Embedding"]


@dataclass(frozen=True)
class ForeignRecipe:
    """Another library's recipe, as far as it does not depend on the model."""

    # Gives a module's settings from the names that it may have and its class, or None if it stays as it is.
    settings_of: Callable[[Sequence[str], ModuleClass], Settings | None]
    # Gives a key of KV_CACHE_FORMATS from the names that an attention module may have.
    cache_of: Callable[[Sequence[str]], str]
    # Sentences on settings that quantrun meets in a way of its own. The two functions add to them.
    notes: list[str]


def cannot_honour(setting: str, value: object, advice: str = "") -> Refusal:
    return Refusal(f"the recipe sets {setting} to {value!s:.200}, which quantrun cannot honour. {advice}".strip())


def scheme_settings(weights: NumberFormat, inputs: NumberFormat | None, where: str) -> Settings:
    """Return the scheme and options that have these formats. `where` names their place in the recipe, for a refusal."""
    for scheme in filter(None, SCHEMES.values()):
        # The job's group size settles any that the scheme leaves open.
        size = weights.group_size if scheme.weights.group_size is None else None
        fitted = with_weights(scheme, replace(scheme.weights, group_size=size)) if size else scheme
        if (fitted.weights, fitted.activations) == (weights, inputs):
            return {"scheme": scheme.name, **({"group_size": size} if size else {})}
    is_plain_int = weights.kind == "int" and weights.scale_format == "model" and 2 <= weights.bits <= 8
    for scheme in filter(None, map(SCHEMES.get, OF_ANY_BITS if weights.symmetric else ["int4"])):
        if is_plain_int and weights.granularity in ("group", "channel") and inputs == scheme.activations:
            options = {"bits": weights.bits} if weights.bits != 4 else {}
            options |= {} if weights.symmetric else {"symmetric": False}
            return {"scheme": scheme.name, "group_size": weights.group_size or "channel", **options}
    raise cannot_honour(where, f"weights in {weights} and {f'inputs in {inputs}' if inputs else 'plain inputs'}")


def cache_name(number_format: NumberFormat, where: str) -> str:
    """Return the key of KV_CACHE_FORMATS for this format, or refuse it."""
    if name := next((name for name, known in KV_CACHE_FORMATS.items() if known == number_format), None):
        return name
    raise cannot_honour(where, number_format)


def searching(settings: Settings, weights: NumberFormat, setting: str, value: str) -> Settings:
    """Return the settings with the scale search on, which 8-bit floats do not have."""
    if (weights.kind, weights.bits) == ("float", 8):
        raise cannot_honour(setting, f"{value} for FP8 weights")
    return settings | {"scale_search": True}
