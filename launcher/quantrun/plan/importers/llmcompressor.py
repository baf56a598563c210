"""Reading llmcompressor's recipes: its modifiers as objects, or the content of a recipe's file."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from compressed_tensors.utils.match import match_name
from llmcompressor.modifiers.transform.awq.mappings import AWQ_MAPPING_REGISTRY
from llmcompressor.modifiers.transform.smoothquant.utils import MAPPINGS_REGISTRY
from llmcompressor.recipe import Recipe

from quantrun.errors import Refusal
from quantrun.plan.importers.base import (
    ForeignRecipe,
    ModuleClass,
    Settings,
    cache_name,
    cannot_honour,
    scheme_settings,
    searching,
)
from quantrun.quant.schemes import NumberFormat

_OF_SCHEMES = "config_groups targets ignore scheme kv_cache_scheme observer weight_observer input_observer"
# The fields that are translated, by the modifier's class.
_TRANSLATED = {
    "QuantizationModifier": _OF_SCHEMES,
    "GPTQModifier": f"{_OF_SCHEMES} dampening_frac actorder",
    "SmoothQuantModifier": "smoothing_strength",
    "AWQModifier": "duo_scaling",
}
# These keep a modifier's state, or its place in a recipe or in a training run.
_OF_ANY = "requires_calibration_data group index start end update initialized_ finalized_ started_ ended_"
# These change how much time and memory llmcompressor takes, and not its result.
_OF_RESOURCES = ("block_size", "batched_quantization", "offload_device", "sequential_targets", "offload_hessians")
_RANGES = (None, "minmax", "static_minmax", "memoryless_minmax")
_SEARCHES = ("mse", "memoryless_mse", "imatrix_mse", "nvfp4_expanded_mse")
_SCALE_FORMATS: dict[Any, Any] = {None: "model", torch.float8_e4m3fn: "e4m3", torch.uint8: "e8m0"}
_STAGE = re.compile(r".*_stage(_\d+)?")


def read_llmcompressor(recipe: Any) -> ForeignRecipe:
    """Read a `Recipe`, a modifier, a list of modifiers, or the mapping that a recipe's file holds."""
    modifiers = (_of_mapping(recipe) if isinstance(recipe, dict) else Recipe.create_instance(recipe)).modifiers
    notes: list[str] = []
    for modifier in modifiers:
        _check_fields(modifier, notes)
    smoothers = [each for each in modifiers if not hasattr(each, "resolved_config")]
    rounders = [each for each in modifiers if hasattr(each, "resolved_config")]
    if not rounders:
        raise Refusal("the recipe has no QuantizationModifier or GPTQModifier, and so quantizes nothing.")
    if len(smoothers) > 1 or (smoothers and modifiers[0] is not smoothers[0]):
        order = ", ".join(type(each).__name__ for each in modifiers)
        raise cannot_honour("its modifiers", order, "It smooths once, before it rounds.")
    caches = {
        cache_name(_number_format(scheme, "kv_cache_scheme", is_weight=False), "kv_cache_scheme")
        for each in rounders
        if (scheme := each.resolved_config.kv_cache_scheme)
    }
    if len(caches) > 1:
        raise cannot_honour("kv_cache_scheme", " and ".join(sorted(caches)))
    # Each scheme is translated now, so that one that selects no linear, such as the attention's, is refused too.
    by_modifier = [
        {
            target: _settings(scheme, name, modifier, _gptq_of(modifier, rounders), smoothers, notes)
            for name, scheme in modifier.resolved_config.config_groups.items()
            for target in scheme.targets
        }
        for modifier in rounders
    ]
    for target in (target for by_target in by_modifier for target in by_target):
        if re.fullmatch(r"[A-Z]\w+", target) and target not in ("Linear", "Embedding"):
            raise cannot_honour("targets", target, "Name the linears, or the class Linear.")

    def settings_of(names: Sequence[str], module_class: ModuleClass) -> Settings | None:
        def is_named(pattern: str) -> bool:
            return any(match_name(name, pattern) for name in names)

        found = []
        for modifier, by_target in zip(rounders, by_modifier, strict=True):
            if not any(pattern == module_class or is_named(pattern) for pattern in modifier.ignore):
                # As in compressed-tensors, a name comes before a pattern, and that before a class.
                targets = sorted(filter(is_named, by_target), key=lambda target: ("re:" in target, target))
                found += [by_target.get([*targets, module_class][0])]
        if len(chosen := list(filter(None, found))) > 1:
            raise Refusal(f"two of the recipe's modifiers have {names[0]} among their targets. Leave it to one.")
        return chosen[0] if chosen else None

    return ForeignRecipe(settings_of, lambda _: next(iter(caches), "none"), notes)


def _of_mapping(content: dict[str, Any]) -> Any:
    """Parse a file's content. llmcompressor itself would pass over a key that it does not know."""
    for key, stage in content.items():
        if not _STAGE.fullmatch(str(key)) or not isinstance(stage, dict):
            raise Refusal(f"the recipe has the key {key!r:.60}, which is no stage of llmcompressor.")
        for group in stage:
            if not str(group).endswith("_modifiers") and (group, stage[group]) != ("run_type", "oneshot"):
                raise cannot_honour(f"{key}.{group}", stage[group])
    return Recipe.from_dict(content)


def _check_fields(modifier: Any, notes: list[str]) -> None:
    """Refuse a modifier, or any setting of it, that is not translated."""
    if (name := type(modifier).__name__) not in _TRANSLATED:
        raise Refusal(f"the recipe has a {name}, which quantrun cannot honour. It takes {', '.join(_TRANSLATED)}.")
    for key, field in type(modifier).model_fields.items():
        value = getattr(modifier, key)
        if key in f"{_TRANSLATED[name]} {_OF_ANY}".split() or value == field.default or value == []:
            continue
        if key == "mappings" and _are_default_mappings(value):
            continue
        if key not in _OF_RESOURCES:
            advice = "Leave it out: quantrun finds what feeds each linear by itself." * (key == "mappings")
            raise cannot_honour(f"{name}.{key}", value, advice)
        notes.append(f"{name}.{key} only spares llmcompressor time or memory.")
    if name == "SmoothQuantModifier":
        notes.append("quantrun smooths every input that it can fold, and not only those that follow a norm.")
    if name == "AWQModifier":
        notes.append("AWQ's scales come from quantrun's own search.")
    if name == "AWQModifier" and modifier.duo_scaling == "both":
        notes.append("That search allows for the weights, and takes the place of the two that duo_scaling asks for.")


def _are_default_mappings(mappings: list[Any]) -> bool:
    """Whether llmcompressor would choose these for some model by itself. A recipe that it has saved spells them out."""
    as_pairs = [tuple(mapping) if isinstance(mapping, list) else mapping for mapping in mappings]
    return as_pairs in (*AWQ_MAPPING_REGISTRY.values(), *MAPPINGS_REGISTRY.values())


def _gptq_of(modifier: Any, rounders: list[Any]) -> Any:
    """Return the GPTQModifier that rounds a modifier's weights, if any: itself, or a later one without a config."""
    place = next(place for place, each in enumerate(rounders) if each is modifier)
    if type(modifier).__name__ != "GPTQModifier":
        later = (each for each in rounders[place:] if type(each).__name__ == "GPTQModifier")
        return next((each for each in later if not each.has_config()), None)
    has_weights = any(scheme.weights for scheme in modifier.resolved_config.config_groups.values())
    if not has_weights and (modifier.has_config() or not place):
        raise Refusal("the recipe's GPTQModifier has no scheme for the weights. Give it one.")
    return modifier


def _settings(
    scheme: Any, group: str, modifier: Any, gptq: Any, smoothers: list[Any], notes: list[str]
) -> Settings | None:
    """Translate one of a modifier's `config_groups`. None stands for one that quantizes nothing."""
    where = f"scheme {modifier.scheme}" if isinstance(modifier.scheme, str) else f"config_groups.{group}"
    for key in ("output_activations", "format", *["input_activations"] * (scheme.weights is None)):
        if getattr(scheme, key) is not None:
            raise cannot_honour(f"{where}.{key}", getattr(scheme, key))
    if scheme.weights is None:
        return None
    weights = _number_format(scheme.weights, f"{where}.weights", is_weight=True)
    inputs = scheme.input_activations and _number_format(scheme.input_activations, f"{where}.input_activations", False)
    settings = scheme_settings(weights, inputs, where)
    if (observer := scheme.weights.observer) in _SEARCHES:
        settings = searching(settings, weights, f"{where}.weights.observer", observer)
        notes.append(f"The {observer} observer becomes quantrun's scale search.")
    steps = ["awq" if type(each).__name__ == "AWQModifier" else "smoothquant" for each in smoothers]
    if steps == ["smoothquant"]:
        settings["alpha"] = smoothers[0].smoothing_strength
    if steps == ["awq"] and not smoothers[0].duo_scaling:
        settings["duo_scaling"] = False
    if (order := getattr(scheme.weights.actorder, "value", scheme.weights.actorder)) not in (None, "weight", "static"):
        raise cannot_honour("actorder", order, "Its groups stay contiguous, as with actorder 'weight'.")
    if gptq:
        steps.append("gptq")
        settings |= {} if order else {"activation_order": False}
        if gptq.dampening_frac != type(gptq).model_fields["dampening_frac"].default:
            settings["damping"] = gptq.dampening_frac
            notes.append("dampening_frac becomes quantization.damping, a fraction of each channel's own diagonal.")
    return settings | {"method": "_".join(steps) or "round"}


def _number_format(arguments: Any, where: str, is_weight: bool) -> NumberFormat:
    """Translate a `QuantizationArgs`."""
    given = {key: getattr(value, "value", value) for key, value in arguments}
    if arguments.observer not in (*_RANGES, *_SEARCHES * is_weight):
        raise cannot_honour(f"{where}.observer", arguments.observer)
    if arguments.observer_kwargs:
        raise cannot_honour(f"{where}.observer_kwargs", arguments.observer_kwargs)
    if given["type"] == "float" and given["num_bits"] not in (4, 6, 8):
        raise cannot_honour(f"{where}.num_bits", given["num_bits"])
    strategy, block = given["strategy"], given["block_structure"]
    if strategy not in ("tensor", "channel", "token", "group", "tensor_group", "block"):
        raise cannot_honour(f"{where}.strategy", strategy)
    if block and block[0] != block[1]:
        raise cannot_honour(f"{where}.block_structure", block)
    # Of an input's scales, servers compute all but the one for the whole tensor as they go.
    if given["dynamic"] != (False if is_weight else {"tensor": False, "tensor_group": "local"}.get(strategy, True)):
        raise cannot_honour(f"{where}.dynamic", f"{given['dynamic']} with the strategy {strategy}")
    if arguments.scale_dtype not in _SCALE_FORMATS:
        raise cannot_honour(f"{where}.scale_dtype", arguments.scale_dtype)
    if not given["symmetric"] and arguments.zp_dtype not in (None, torch.int8):
        raise cannot_honour(f"{where}.zp_dtype", arguments.zp_dtype)
    size = block[0] if block else given["group_size"] if "group" in strategy else None
    # An input's block scales are not stored, so a recipe need not give their dtype.
    is_nvfp4_input = strategy == "tensor_group" and not is_weight
    scale_format: Any = "e4m3" if is_nvfp4_input else _SCALE_FORMATS[arguments.scale_dtype]
    granularity = strategy.removeprefix("tensor_")
    return NumberFormat(given["type"], given["num_bits"], granularity, size, given["symmetric"], scale_format)
