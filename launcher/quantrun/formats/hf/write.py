"""Writing the `hf` format: compressed-tensors' names, packing and config."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from quantrun.formats.experts import expert_schemes, stacks_in_transformers
from quantrun.formats.hf.spec import BLOCK_FLOATS, is_packed
from quantrun.formats.hub_style import HubStyle, mtp_modules
from quantrun.models.architecture import LinearGroup
from quantrun.models.hints import PLAIN_TYPES, cache_owner
from quantrun.quant.algorithms import HEAD, GroupId
from quantrun.quant.schemes import NumberFormat, Scheme
from quantrun.quant.tensors import QuantizedLinear, pack_fp6, pack_words, word_count
from quantrun.store.tensor_files import TensorSpec

# The release of compressed-tensors whose layout this is. Writing it does not need the library.
_FORMAT_VERSION = "0.20.1"
# The scheme of a placeholder config group, which matches no module.
_FP8_WEIGHTS = Scheme("placeholder", NumberFormat("float", 8, "tensor"))
_SCALE_DTYPES = {"e4m3": "float8_e4m3fn", "e8m0": "uint8", "source": "float32"}


class Hf(HubStyle):
    """The writer of the `hf` format."""

    def linear_specs(self, group: LinearGroup, path: str, scheme: Scheme) -> dict[str, TensorSpec]:
        return linear_specs(group.stored_shapes[path], scheme, self.source.dtype)

    def group_tensors(
        self, group: LinearGroup, linears: dict[str, QuantizedLinear], scheme: Scheme
    ) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        return ((path, linear_tensors(linear, scheme)) for path, linear in linears.items())

    def cache_tensors(self, layer: int, key_scale: torch.Tensor, value_scale: torch.Tensor) -> dict[str, torch.Tensor]:
        if self.export.target.legacy_kv_scale:
            attention = cache_owner(self.architecture, layer)
            return {f"{attention}.kv_scale": torch.maximum(key_scale, value_scale).float()[0]}
        return super().cache_tensors(layer, key_scale, value_scale)

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        if self.export.target.legacy_kv_scale:
            config["kv_cache_dtype"] = "float8_e4m3fn"
        elif self.candidate.recipes or self.candidate.kv_cache:
            by_scheme = self.groups_by_scheme()
            # transformers takes the experts' scheme from the first group with a pattern that has the word in it.
            of_experts = expert_schemes(self.candidate, self.architecture)
            schemes = sorted(by_scheme, key=lambda scheme: scheme not in of_experts)
            # vLLM's head is no `Linear`.
            every = ["Linear", *(self._head_patterns() if self.candidate.head else ())]
            groups = [(s, self._patterns(by_scheme[s]) if len(schemes) > 1 else every) for s in schemes]
            groups = [*self._group_for_experts(), *groups]
            ignored = [*self._patterns(self.export.unquantized_groups()), *self._ignored_outside_groups()]
            config["quantization_config"] = quantization_config(groups, ignored, self.candidate.kv_cache)
        return {"config.json": config}

    def _group_for_experts(self) -> list[tuple[Scheme, list[str]]]:
        """Return a placeholder group that makes transformers convert unquantized or int8 weights, if there are any.

        transformers dequantizes all that it converts, as experts into stacks, by the first group with a pattern that
        names experts. Under an FP8 group, it multiplies a `weight` by its scale, if it has one. Under any other it
        reads only `weight_packed`.
        """
        architecture = self.architecture
        schemes = expert_schemes(self.candidate, architecture) if stacks_in_transformers(architecture) else set()
        converts = schemes or architecture.traits.converts_weights
        if not converts or not self.candidate.recipes or any(map(is_packed, filter(None, schemes))):
            return []
        are_fp8 = schemes and all(scheme and scheme.weights.kind == "float" for scheme in schemes)
        return [] if are_fp8 else [(_FP8_WEIGHTS, ["re:no_experts_are_in_this_group$"])]

    def _patterns(self, group_ids: list[GroupId]) -> list[str]:
        """Return the names or regexes by which the config refers to these groups' linears.

        vLLM translates a stored name into its own, and takes a regex as it is. transformers translates neither, so
        where its name may differ, a regex matches the ends of both.
        """
        architecture, in_model, patterns = self.architecture, self.architecture.traits.in_model, list[str]()
        is_plain = architecture.model_type in PLAIN_TYPES and architecture.output == "tokens"
        for group_id in group_ids:
            if group_id.group == HEAD:
                patterns += self._head_patterns()
                continue
            group, layer = architecture.group(group_id), architecture.layer_names[group_id.layer]
            experts = architecture.by_layer[group_id.layer].experts if group.expert is not None else None
            for path in [experts.path] if experts else self.served_paths(group_id):
                names = f"{layer}.{path}", f"{in_model.get(layer, layer)}.{in_model.get(path, path)}"
                patterns += [] if experts else names[:1]
                if names[0] == names[1] and not experts and is_plain:
                    continue
                endings = "|".join(dict.fromkeys(map(self._ending, names)))
                patterns.append(rf"re:(.*\.)?({endings})" + (r"(\.|$)" if experts else "$"))
        return list(dict.fromkeys(patterns))

    def _head_patterns(self) -> list[str]:
        """Return the head's names. vLLM has it under `language_model` in a model with towers, wherever it is stored."""
        head = self.architecture.head
        patterns = [rf"re:(.*\.)?{re.escape(head)}$"] if self.candidate.head else []
        return list(dict.fromkeys([head, self.architecture.traits.in_model.get(head, head), *patterns]))

    def _ending(self, name: str) -> str:
        """Return a name from its list of layers on, as a regex. An encoder-decoder's two lists need a further part."""
        parts = name.split(".")
        number = next(place for place, part in enumerate(parts) if part.isdecimal())
        return re.escape(".".join(parts[max(0, number - 1 - (self.architecture.kind == "encoder_decoder")) :]))

    def _ignored_outside_groups(self) -> list[str]:
        """Return patterns for an unquantized head, the towers, the MTP layers and any other linears."""
        architecture, traits = self.architecture, self.architecture.traits
        heads = [] if self.candidate.head else self._head_patterns()
        towers = [name for tower in architecture.towers for name in (tower, traits.in_model.get(tower, tower))]
        wholes = [*(name.rpartition(".")[2] for name in towers), *mtp_modules(architecture)]
        patterns = [*heads, *(rf"re:(.*\.)?{re.escape(module)}(\.|$)" for module in wholes)]
        patterns += [*traits.other_linears, *architecture.other_matrices]
        if architecture.output != "tokens":
            # Such a model is often loaded with another head than it was saved with.
            patterns.append(rf"re:(?!(.*\.)?{architecture.layer_names[0].split('.')[-2]}\.\d+\.)")
        return list(dict.fromkeys(patterns))


def quantization_config(
    groups: list[tuple[Scheme, list[str]]], ignored: list[str], kv_cache: NumberFormat | None
) -> dict[str, Any]:
    """Build compressed-tensors' `quantization_config`. Each of `groups` is a scheme with its `targets`."""
    # transformers fails on a config without groups, and vLLM on a group without weights. So with KV scales
    # alone there is a placeholder group, all of whose members are on the ignore list.
    groups = groups or [(_FP8_WEIGHTS, ["Linear"])]
    storages = {_storage(scheme) for scheme, _ in groups if scheme != _FP8_WEIGHTS} or {_storage(_FP8_WEIGHTS)}
    return {
        "quant_method": "compressed-tensors",
        "version": _FORMAT_VERSION,
        "format": storages.pop() if len(storages) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "ignore": ignored,
        "kv_cache_scheme": _arguments(kv_cache, False) if kv_cache else None,
        "config_groups": {
            f"group_{index}": {
                "targets": targets,
                "format": _storage(scheme),
                "weights": _arguments(scheme.weights, False),
                "input_activations": _activation_arguments(scheme.activations) if scheme.activations else None,
                "output_activations": None,
            }
            for index, (scheme, targets) in enumerate(groups)
        },
    }


def linear_specs(shape: tuple[int, int], scheme: Scheme, dtype: str) -> dict[str, TensorSpec]:
    """Declare the dtype and shape of each tensor that `linear_tensors` returns. `dtype` is the model's."""
    (outputs, inputs), weights = shape, scheme.weights
    scale_shape = (1,) if weights.granularity == "tensor" else weights.scale_shape(outputs, inputs)
    specs = {"weight_scale": TensorSpec(_SCALE_DTYPES.get(weights.scale_format, dtype), scale_shape)}
    if _storage(scheme) == "pack-quantized":
        specs["weight_packed"] = TensorSpec("int32", (outputs, word_count(inputs, weights.bits)))
        specs["weight_shape"] = TensorSpec("int64", (2,))
    elif is_packed(scheme):
        specs["weight_packed"] = TensorSpec("uint8", (outputs, inputs * weights.bits // 8))
    else:
        specs["weight"] = TensorSpec("int8" if weights.kind == "int" else "float8_e4m3fn", (outputs, inputs))
    if not weights.symmetric:
        specs["weight_zero_point"] = TensorSpec("int32", (word_count(outputs, weights.bits), scale_shape[-1]))
    if weights.scale_format == "e4m3":
        specs["weight_global_scale"] = TensorSpec("float32", (1,))
    if _has_global_input_scale(scheme):
        specs["input_global_scale"] = TensorSpec("float32", (1,))
    elif scheme.has_input_scale:
        specs["input_scale"] = TensorSpec(dtype, (1,))
    return specs


def linear_tensors(linear: QuantizedLinear, scheme: Scheme) -> dict[str, torch.Tensor]:
    """Pack a quantized linear into compressed-tensors' tensors, keyed by the last part of their names."""
    weights, scale = scheme.weights, linear.scale
    if weights.scale_format == "e8m0":  # The scale is a power of two, stored as its float32 exponent field.
        scale = (scale.float().view(torch.int32) >> 23).to(torch.uint8)
    tensors = {"weight_scale": scale.view(1) if weights.granularity == "tensor" else scale}
    if _storage(scheme) == "pack-quantized":
        tensors["weight_packed"] = linear.words(weights.bits)
        tensors["weight_shape"] = torch.tensor(linear.shape)
    elif is_packed(scheme):
        tensors["weight_packed"] = linear.fp4_pairs() if weights.bits == 4 else pack_fp6(linear.codes)
    else:
        tensors["weight"] = linear.unpacked().codes
    if linear.zero_point is not None:
        tensors["weight_zero_point"] = pack_words(linear.zero_point.T.contiguous(), weights.bits).T
    # This format divides by its global scales.
    if linear.global_scale is not None:
        tensors["weight_global_scale"] = 1 / linear.global_scale
    if linear.input_scale is not None and _has_global_input_scale(scheme):
        tensors["input_global_scale"] = 1 / linear.input_scale
    elif linear.input_scale is not None:
        tensors["input_scale"] = linear.input_scale
    return tensors


def _storage(scheme: Scheme) -> str:
    """Return compressed-tensors' name for the way that it stores the scheme: the config's `format`."""
    weights = scheme.weights
    if weights.kind == "float":
        return BLOCK_FLOATS.get((weights.bits, weights.scale_format), "float-quantized")
    return "pack-quantized" if is_packed(scheme) else "int-quantized"


def _has_global_input_scale(scheme: Scheme) -> bool:
    return scheme.activations is not None and scheme.activations.scale_format == "e4m3"


def _activation_arguments(activations: NumberFormat) -> dict[str, Any]:
    return _arguments(activations, "local" if activations.scale_format == "e4m3" else not activations.has_tensor_scale)


def _arguments(number_format: NumberFormat, dynamic: bool | str) -> dict[str, Any]:
    is_block = number_format.granularity == "block"
    arguments = {
        "num_bits": number_format.bits,
        "type": number_format.kind,
        "strategy": "tensor_group" if number_format.scale_format == "e4m3" else number_format.granularity,
        "group_size": None if is_block else number_format.group_size,
        "block_structure": [number_format.group_size] * 2 if is_block else None,
        "symmetric": number_format.symmetric,
        "dynamic": dynamic,
    }
    if number_format.scale_format in _SCALE_DTYPES:
        arguments["scale_dtype"] = f"torch.{_SCALE_DTYPES[number_format.scale_format]}"
    return arguments
