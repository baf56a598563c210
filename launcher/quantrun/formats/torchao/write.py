"""Writing the `torchao` format: each weight as a flattened Int8Tensor, which the files' metadata describes."""

import json
from collections.abc import Iterator
from typing import Any

import torch

from quantrun.formats.hub_style import HubStyle
from quantrun.models.architecture import LinearGroup
from quantrun.quant.schemes import Scheme
from quantrun.quant.tensors import QuantizedLinear
from quantrun.store.tensor_files import TensorSpec

_PREFIX = "_weight_"
# Loaders go by the metadata. The config only has to name a kind of quantization that they know.
_CONFIGS = {
    "int8": ("Int8StaticActivationInt8WeightConfig", 1),
    "int8_dynamic": ("Int8DynamicActivationInt8WeightConfig", 2),
    "int8_weight": ("Int8WeightOnlyConfig", 2),
}


class Torchao(HubStyle):
    """The writer of the `torchao` format."""

    def linear_specs(self, group: LinearGroup, path: str, scheme: Scheme) -> dict[str, TensorSpec]:
        return {_PREFIX + part: spec for part, spec in self._specs(group.stored_shapes[path], scheme).items()}

    def group_tensors(
        self, group: LinearGroup, linears: dict[str, QuantizedLinear], scheme: Scheme
    ) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        for path, linear in linears.items():
            parts = {"qdata": linear.unpacked().codes, "scale": linear.scale.float()}
            parts["zero_point"] = torch.zeros_like(linear.scale, dtype=torch.int8)
            if linear.input_scale is not None:
                parts["act_quant_scale"] = linear.input_scale.float().view(1, 1)
            if linear.input_multiplier is not None:
                parts["act_pre_scale"] = linear.input_multiplier
            yield path, {_PREFIX + part: tensor for part, tensor in parts.items()}

    def metadata(self) -> dict[str, str]:
        described = {
            f"{name}.weight": json.dumps(self._described(self.source.tensors[f"{name}.weight"].shape, scheme))
            for scheme, names in self.linears_by_scheme().items()
            for name in names
        }
        return {**described, "tensor_names": json.dumps(list(described))}

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        kind, version = _CONFIGS[self.candidate.schemes[0].name]
        config["quantization_config"] = {
            "quant_method": "torchao",
            "quant_type": {"default": {"_type": kind, "_version": version, "_data": {}}},
            "modules_to_not_convert": self.export.unquantized_linears() or None,
        }
        return {"config.json": config}

    def _specs(self, shape: tuple[int, ...], scheme: Scheme) -> dict[str, TensorSpec]:
        specs = {"qdata": TensorSpec("int8", shape), "scale": TensorSpec("float32", (shape[0], 1))}
        specs["zero_point"] = TensorSpec("int8", (shape[0], 1))
        if scheme.has_input_scale:
            specs["act_quant_scale"] = TensorSpec("float32", (1, 1))
        if any(recipe.caps_outliers for recipe in self.candidate.distinct_recipes if recipe.scheme == scheme):
            specs["act_pre_scale"] = TensorSpec("float32", shape[1:])
        return specs

    def _described(self, shape: tuple[int, ...], scheme: Scheme) -> dict[str, Any]:
        """Return the metadata from which torchao rebuilds one weight's `Int8Tensor`."""
        inputs = None
        if scheme.activations:
            granularity = _typed("PerTensor", {}) if scheme.has_input_scale else _typed("PerRow", {"dim": -1})
            settings = {"granularity": granularity, "mapping_type": _typed("MappingType", "SYMMETRIC")}
            inputs = _typed("QuantizeTensorToInt8Kwargs", settings)
        data = {
            "act_quant_kwargs": inputs,
            "block_size": [1, shape[1]],
            "dtype": _typed("torch.dtype", self.source.dtype),
        }
        return {**_typed("Int8Tensor", data), "_tensor_data_names": list(self._specs(shape, scheme))}


def _typed(kind: str, data: Any) -> dict[str, Any]:
    return {"_type": kind, "_data": data}
