"""Reading ModelOpt's recipes and configs: as objects, as files, or by the name of a preset."""

import difflib
import io
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import modelopt.torch.quantization as mtq
from modelopt.recipe import load_recipe
from modelopt.torch.quantization.config import (
    NVFP4ActHeadroomCalibConfig,
    QuantizerAttributeConfig,
    SmoothQuantCalibConfig,
    normalize_quant_cfg_list,
)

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
from quantrun.quant.schemes import KV_CACHE_FORMATS, NumberFormat

# For each of ModelOpt's algorithms: quantrun's method, and whether it searches for scales.
_METHODS = {
    None: ("round", False),
    "max": ("round", False),
    "mse": ("round", True),
    "local_hessian": ("round", True),
    "awq_clip": ("round", True),
    "smoothquant": ("smoothquant", False),
    "awq_lite": ("awq", False),
    "awq_full": ("awq", True),
    "gptq": ("gptq", False),
}
# Options of an algorithm that quantrun's does anyway, with that value, and those that only spare ModelOpt memory.
_IMPLIED = {"alpha_step": 0.1, "anchor_percentile": 1, "upper_percentile": 99.99}
_OF_RESOURCES = ("layerwise", "block_size", "skip_forward_without_activation_calib")
# The search that puts a block's largest weight on 6 or on 4.
_FOUR_OVER_SIX = {"start_multiplier": 1.0, "stop_multiplier": 1.5, "step_size": 0.5}
_ATTRIBUTES = ("num_bits", "axis", "block_sizes", "type", "enable", "effective_bits")
_FLOATS, _SCALE_FORMATS = ((4, 3), (3, 2), (2, 3), (2, 1)), {None: "model", (4, 3): "e4m3", (8, 0): "e8m0"}
# A linear's quantizers until an entry changes them. All others are off.
_DEFAULTS = {"weight_quantizer": {"num_bits": 8, "axis": 0}, "input_quantizer": {"num_bits": 8, "axis": None}}
_OF_ATTENTION = ("q_bmm_quantizer", "p_bmm_quantizer", "softmax_quantizer")
_FP8_TENSOR = NumberFormat("float", 8, "tensor")


@dataclass(frozen=True)
class _Calibration:
    """What one of ModelOpt's algorithms stands for."""

    # quantrun's method and its options.
    settings: Settings
    # The algorithm's name if it searches for the weights' scales, and whether it does so only in NVFP4.
    search: str | None = None
    is_only_of_nvfp4: bool = False
    is_four_over_six: bool = False
    # Further options, where the inputs are in NVFP4.
    of_nvfp4_inputs: Settings = field(default_factory=dict)


def load_modelopt(name: str) -> Any:
    """Return the preset of this name, or the recipe in this file or in ModelOpt's own library."""
    if name in mtq.config.choices:
        return getattr(mtq, name)
    if name.upper().endswith("_CFG"):
        (closest,) = difflib.get_close_matches(name.upper(), mtq.config.choices, n=1, cutoff=0)
        raise Refusal(f"ModelOpt has no preset {name!r:.60}. Did you mean '{closest}'?")
    try:
        with redirect_stdout(io.StringIO()):
            return load_recipe(name)
    except (ValueError, OSError):
        if Path(name).exists():
            raise
        raise Refusal(
            f"there is no recipe {name}: neither a file, nor one of ModelOpt's presets and recipes."
        ) from None


def read_modelopt(recipe: Any) -> ForeignRecipe:
    """Read a recipe that `load_recipe` gave, or a config as `mtq.quantize` takes it."""
    if hasattr(recipe, "metadata"):
        if not getattr(recipe, "quantize", None) or hasattr(recipe, "auto_quantize"):
            raise Refusal(f"the recipe is a {type(recipe).__name__}. quantrun takes ModelOpt's plain PTQ recipes.")
        recipe = recipe.quantize
    config = recipe if isinstance(recipe, dict) else recipe.model_dump(exclude_unset=True)
    for key in config.keys() - {"quant_cfg", "algorithm"}:
        raise cannot_honour(key, config[key])
    entries, notes = normalize_quant_cfg_list(config["quant_cfg"]), list[str]()
    if all("bmm_quantizer" in entry["quantizer_name"] for entry in entries):
        # As ModelOpt's `update_quant_cfg_with_kv_cache_quant` completes such a config.
        entries = [*normalize_quant_cfg_list([{"quantizer_name": "*", "enable": False}]), *entries]
        notes.append("The recipe has only the KV cache, so the weights stay as they are.")
    calibration = _calibration(config.get("algorithm", "max"), notes)

    def state_of(names: Sequence[str], quantizer: str, module_class: str) -> tuple[str, Any]:
        """Return a quantizer's config after all entries, or None if it is off, and the pattern that gave it."""
        state = _DEFAULTS.get(quantizer) if module_class == "Linear" else None
        pattern, is_on = f"*{quantizer}", state is not None
        for entry in entries:
            is_of_class = entry.get("parent_class") in (None, f"nn.{module_class}")
            if is_of_class and any(fnmatch(f"{name}.{quantizer}", entry["quantizer_name"]) for name in names):
                is_on = entry["enable"]
                if entry["cfg"] is not None:
                    pattern, state = entry["quantizer_name"], entry["cfg"]
        return f"the quantizer {pattern}", (state or _DEFAULTS["input_quantizer"]) if is_on else None

    def settings_of(names: Sequence[str], module_class: ModuleClass) -> Settings | None:
        (where, of_weights), (input_where, of_inputs), (output_where, of_outputs) = (
            state_of(names, f"{part}_quantizer", module_class) for part in ("weight", "input", "output")
        )
        if of_outputs:
            raise cannot_honour(output_where, f"round the output of {names[0]}")
        if of_inputs and not of_weights and module_class == "Linear":
            raise cannot_honour(input_where, f"round the input of {names[0]} but not its weights")
        if not of_weights:
            return None
        of_search = ["four_over_six"] * calibration.is_four_over_six
        first, *later = (_weight_format(each, where, of_search, notes) for each in _listed(of_weights))
        inputs = _number_format(of_inputs, input_where, False, "constant_amax") if of_inputs else None
        if first.granularity == "block" and not inputs:
            inputs = NumberFormat("float", 8, "group", first.group_size)
            notes.append("Servers round the inputs of FP8 blocks, so they are declared and evaluated so.")
        settings = scheme_settings(first, inputs, where) | calibration.settings
        if settings["method"] == "smoothquant" and settings["scheme"] != "int8":
            settings = scheme_settings(first, inputs, where) | {"method": "round"}
            notes.append("As in ModelOpt, SmoothQuant is only for linears in static int8.")
        # W4A8's weights pass through FP8 after their 4 bits.
        if later != [_FP8_TENSOR] * (settings["scheme"] == "w4a8"):
            raise cannot_honour(where, " and then ".join(map(str, (first, *later))))
        if of_inputs and (constant := _attributes(of_inputs).constant_amax):
            settings["input_range"] = constant
        elif settings["scheme"] == "nvfp4":
            settings |= calibration.of_nvfp4_inputs
        # ModelOpt's searches pass over the MX formats, which have no amax.
        is_skipped = first.scale_format != "e4m3" if calibration.is_only_of_nvfp4 else first.scale_format == "e8m0"
        if not calibration.search or is_skipped:
            return settings
        if calibration.is_four_over_six and first.scale_format != "e4m3":
            raise cannot_honour("algorithm.start_multiplier", f"1.0 for weights in {first}")
        notes.append(f"The scales of {calibration.search} come from quantrun's own search.")
        return searching(settings, first, "algorithm", calibration.search)

    def cache_of(names: Sequence[str]) -> str:
        for where, state in (state_of(names, quantizer, "Attention") for quantizer in _OF_ATTENTION):
            if state:
                raise cannot_honour(where, "round attention's queries or scores")
        states = [state_of(names, f"{kind}_bmm_quantizer", "Attention") for kind in "kv"]
        keys, values = (_cache_name(state, where) if state else "none" for where, state in states)
        if keys != values:
            raise cannot_honour("[kv]_bmm_quantizer", f"{keys} for keys and {values} for values")
        return keys

    return ForeignRecipe(settings_of, cache_of, notes)


def _listed(config: Any) -> list[Any]:
    return list(config) if isinstance(config, list | tuple) else [config]


def _calibration(algorithm: Any, notes: list[str]) -> _Calibration:
    """Translate a config's `algorithm`."""
    if hasattr(algorithm, "model_dump"):
        algorithm = {**algorithm.model_dump(exclude_defaults=True), "method": algorithm.method}
    given = dict(algorithm) if isinstance(algorithm, dict) else {"method": algorithm}
    if (name := given.pop("method", None)) == "nvfp4_act_headroom":
        of_weights = _calibration(given.pop("weight_scale_algorithm", None), notes)
        headroom = given.pop("rho", NVFP4ActHeadroomCalibConfig().rho)
        _check_options(given, notes)
        return replace(of_weights, of_nvfp4_inputs={"input_headroom": headroom})
    if isinstance(name, list) or name not in _METHODS:
        raise cannot_honour("algorithm", name)
    (method, searches), options = _METHODS[name], dict[str, Any]()
    sweeps = name in ("mse", "local_hessian") and given.pop("fp8_scale_sweep", name == "local_hessian")
    if is_four_over_six := searches and given.items() >= _FOUR_OVER_SIX.items():
        given = {key: value for key, value in given.items() if key not in _FOUR_OVER_SIX}
        notes.append("quantrun's search tries further scales beside those for 6 and 4, under the usual global scale.")
    if method == "smoothquant":
        options["alpha"] = given.pop("alpha", SmoothQuantCalibConfig().alpha)
    if method == "gptq" and "perc_damp" in given:
        options["damping"] = given.pop("perc_damp")
        notes.append("perc_damp becomes quantization.damping, a fraction of each channel's own diagonal.")
    _check_options(given, notes)
    if method == "awq":
        notes.append(f"The scales of {name} come from quantrun's own search.")
    return _Calibration({"method": method} | options, name if searches else None, bool(sweeps), is_four_over_six)


def _check_options(given: dict[str, Any], notes: list[str]) -> None:
    """Refuse any of an algorithm's remaining options that would change the result."""
    for key, value in given.items():
        if key in _OF_RESOURCES:
            notes.append(f"algorithm.{key} only spares ModelOpt time or memory.")
        elif key not in _IMPLIED or value != _IMPLIED[key]:
            raise cannot_honour(f"algorithm.{key}", value)


def _attributes(config: Any) -> Any:
    return config if isinstance(config, QuantizerAttributeConfig) else QuantizerAttributeConfig(**config)


def _cache_name(config: Any, where: str) -> str:
    """Return the key of KV_CACHE_FORMATS for the quantizer of keys or values."""
    name = cache_name(_number_format(config, where, False, "use_constant_amax"), where)
    if not _attributes(config).use_constant_amax:
        return name
    if f"{name}_cast" not in KV_CACHE_FORMATS:
        raise cannot_honour(f"use_constant_amax of {where}", True)
    return f"{name}_cast"


def _weight_format(config: Any, where: str, of_search: list[str], notes: list[str]) -> NumberFormat:
    """Translate a weight's quantizer. `of_search` are the keys of its `block_sizes` that the scale search meets."""
    given = _attributes(config).model_dump(exclude_defaults=True)
    if (given.get("backend"), given.get("num_bits")) == ("ggml", "q8_0"):
        notes.append("Q8_0 becomes int8 in groups of 32, with scales in the model's dtype, and is not packed for GGML.")
        given |= {"backend": None, "num_bits": 8}
    if blocks := given.get("block_sizes"):
        given["block_sizes"] = {key: value for key, value in blocks.items() if key not in of_search}
    return _number_format(given, where, True)


def _number_format(config: Any, where: str, is_weight: bool, *handled: str) -> NumberFormat:
    """Translate one quantizer's attributes, but for those that the caller has `handled`."""
    if isinstance(config, list | tuple):
        raise cannot_honour(where, "a sequence of quantizers")
    attributes = _attributes(config)
    for key, value in attributes.model_dump(exclude_defaults=True).items():
        if key not in (*_ATTRIBUTES, *handled):
            raise cannot_honour(f"{key} of {where}", value)
    bits, blocks = attributes.num_bits, dict(attributes.block_sizes or {})
    is_dynamic, scale_bits = attributes.type == "dynamic", blocks.pop("scale_bits", None)
    blocks.pop("type", None)
    if not isinstance(bits, int) and bits not in _FLOATS:
        raise cannot_honour(f"num_bits of {where}", bits)
    if (
        scale_bits not in _SCALE_FORMATS
        or not blocks.keys() <= {-1, -2}
        or blocks.get(-2) not in (None, blocks.get(-1))
    ):
        raise cannot_honour(f"block_sizes of {where}", attributes.block_sizes)
    if attributes.axis not in (None, *[0] * is_weight):
        raise cannot_honour(f"axis of {where}", attributes.axis)
    granularity: Any = "tensor" if attributes.axis is None else "channel"
    if blocks:
        by_row = "channel" if is_weight else "token"
        granularity = by_row if blocks.get(-1) is None else "block" if -2 in blocks else "group"
    if (is_dynamic and granularity == "tensor") or (granularity == "token" and not is_dynamic):
        raise cannot_honour(f"type of {where}", f"{attributes.type} for a scale per {granularity}")
    kind, width = ("int", bits) if isinstance(bits, int) else ("float", sum(bits) + 1)
    fields: Any = kind, width, granularity, blocks.get(-1), True, _SCALE_FORMATS[scale_bits], bits == (3, 2)
    return NumberFormat(*fields)
