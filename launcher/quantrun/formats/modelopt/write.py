"""Writing the `modelopt` format: NVIDIA's unified Hugging Face checkpoint, as for TensorRT-LLM's PyTorch backend."""

from collections.abc import Iterator
from typing import Any

import torch

from quantrun import __version__
from quantrun.formats.hub_style import HubStyle, mtp_modules
from quantrun.formats.modelopt import nvidia
from quantrun.models.architecture import LinearGroup
from quantrun.models.hints import hints_of
from quantrun.models.weights import torch_dtype
from quantrun.quant.schemes import NumberFormat, Scheme
from quantrun.quant.tensors import QuantizedLinear
from quantrun.store.tensor_files import TensorSpec

# Loaders recognize the format by the producer's name, so that must be modelopt and not quantrun.
_PRODUCER = {"name": "modelopt", "version": "0.49.0", "written_by": f"quantrun {__version__}"}


class Modelopt(HubStyle):
    """The writer of the `modelopt` format."""

    def linear_specs(self, group: LinearGroup, path: str, scheme: Scheme) -> dict[str, TensorSpec]:
        shape = group.stored_shapes[path]
        specs = nvidia.linear_specs(shape, scheme)
        if self._has_pre_quant_scale(group, scheme):
            specs["pre_quant_scale"] = TensorSpec(self.source.dtype, (shape[1],))
        return specs

    def group_tensors(
        self, group: LinearGroup, linears: dict[str, QuantizedLinear], scheme: Scheme
    ) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        for path, tensors in nvidia.group_tensors(linears, scheme):
            if self._has_pre_quant_scale(group, scheme):
                tensors["pre_quant_scale"] = torch.ones(linears[path].shape[1], dtype=torch_dtype(self.source.dtype))
            yield path, tensors

    def _has_pre_quant_scale(self, group: LinearGroup, scheme: Scheme) -> bool:
        """Whether the linear needs a `pre_quant_scale`, which TensorRT-LLM reads for each unfused INT4 linear.

        It is written as all ones, since smoothing is folded into the weights.
        """
        return nvidia.is_int4(scheme) and len(group.linears) == 1

    def cache_tensors(self, layer: int, key_scale: torch.Tensor, value_scale: torch.Tensor) -> dict[str, torch.Tensor]:
        attention, served = self.architecture.attention(layer), hints_of(self.architecture.model_type).served_attention
        # modelopt names them after K's and V's linears, also where there are none.
        key, value = (served or f"{attention.path}.{kind}_proj" for kind in "kv")
        return {f"{key}.k_scale": key_scale.float()[0], f"{value}.v_scale": value_scale.float()[0]}

    def documents(self, config: dict[str, Any]) -> dict[str, Any]:
        linears, kv_cache = self.linears_by_scheme(), self.candidate.kv_cache
        if not linears and not kv_cache:
            return {"config.json": config}
        by_scheme = {scheme: nvidia.settings(scheme, has_pre_quant_scale=True) for scheme in linears}
        weights: dict[str, Any]
        if len(linears) > 1:
            layers = {name: by_scheme[scheme] for scheme, names in linears.items() for name in names}
            weights = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
        else:
            weights = next(iter(by_scheme.values()), {"quant_algo": None})
        excluded = self._excluded() if linears else []
        config["quantization_config"] = {
            "quant_method": "modelopt",
            "producer": _PRODUCER,
            **weights,
            "ignore": excluded,
            "config_groups": {
                f"group_{index}": _config_group(scheme, names if len(linears) > 1 else ["Linear"])
                for index, (scheme, names) in enumerate(linears.items())
            },
            **({"kv_cache_scheme": _arguments(kv_cache)} if kv_cache else {}),
        }
        quantization = {**weights, "kv_cache_quant_algo": nvidia.kv_cache_algo(kv_cache), "exclude_modules": excluded}
        return {"hf_quant_config.json": {"producer": _PRODUCER, "quantization": quantization}, "config.json": config}

    def _excluded(self) -> list[str]:
        """Return the names and globs of all linears that are not quantized."""
        architecture, in_model = self.architecture, self.architecture.traits.in_model
        names = [architecture.head, in_model.get(architecture.head, architecture.head)]
        names += [f"{name}*" for tower in architecture.towers for name in (tower, in_model.get(tower, tower))]
        names += [f"{name}.*" for name in architecture.mtp] + [f"*{name}.*" for name in mtp_modules(architecture)]
        names += architecture.other_matrices
        return list(dict.fromkeys([*names, *self.served_names(self.export.unquantized_groups())]))


def _config_group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    activations = {"input_activations": _arguments(scheme.activations)} if scheme.activations else {}
    return {**activations, "weights": _arguments(scheme.weights), "targets": targets}


def _arguments(number_format: NumberFormat) -> dict[str, Any]:
    granularity, size = number_format.granularity, number_format.group_size
    shapes: dict[str, dict[str, Any]] = {
        "tensor": {},
        "group": {"group_size": size},
        "block": {"strategy": "block", "block_structure": [size, size]},
    }
    element = {"dynamic": granularity == "token", "num_bits": number_format.bits, "type": number_format.kind}
    return element | shapes.get(granularity, {"strategy": granularity})
