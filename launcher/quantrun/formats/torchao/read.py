"""Reading the `torchao` format: what its files' metadata declares, and how a linear is decoded."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch

from quantrun.errors import Refusal
from quantrun.formats.verify.encoding import FLOATS, Declared, Encoding, Get, TensorRule, required
from quantrun.formats.verify.files import Findings
from quantrun.models.headers import read_metadata
from quantrun.quant.schemes import SCHEMES


def declared_by_torchao(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
    """Read how a `torchao` checkpoint's linears are stored, from the metadata of its safetensors files."""
    metadata = read_metadata(sorted(folder.glob("*.safetensors")))
    listed = set(json.loads(metadata["tensor_names"]))

    def encoding(module: str) -> Encoding:
        name = f"{module}.weight"
        described: Any = json.loads(metadata[name]) if name in listed else {"_type": "Tensor"}
        if described["_type"] == "Tensor":
            return Encoding()
        inputs = (described["_data"].get("act_quant_kwargs") or {}).get("_data")
        is_static = "act_quant_scale" in described["_tensor_data_names"]
        is_usual = not inputs or (
            (inputs["granularity"]["_type"], inputs["mapping_type"]["_data"], bool(inputs.get("reduce_range")))
            == ("PerTensor" if is_static else "PerRow", "SYMMETRIC", False)
        )
        if described["_type"] != "Int8Tensor" or not is_usual:
            raise Refusal(f"of torchao's tensors only the usual symmetric int8 can be verified, and {name} is another.")
        scheme = SCHEMES["int8" if is_static else "int8_dynamic" if inputs else "int8_weight"]
        assert scheme
        static, has_multiplier = (
            scheme.activations if is_static else None,
            "act_pre_scale" in described["_tensor_data_names"],
        )
        return TorchaoInt8(scheme.weights, static, has_multiplier=has_multiplier, inputs=scheme.activations)

    return Declared(encoding)


@dataclass(frozen=True)
class TorchaoInt8(Encoding):
    """A linear whose weight is torchao's symmetric `Int8Tensor`, flattened into plain tensors."""

    renamed: ClassVar[dict[str, str]] = {"pre_quant_scale": "_weight_act_pre_scale"}
    has_multiplier: bool = False

    def parts(self, outputs: int, inputs: int) -> dict[str, TensorRule]:
        parts = {
            "_weight_qdata": TensorRule(("int8",), ((outputs, inputs),)),
            "_weight_scale": TensorRule(FLOATS, ((outputs, 1),)),
            "_weight_zero_point": TensorRule(("int8",), ((outputs, 1),), optional=True),
        }
        parts |= {"pre_quant_scale": TensorRule(FLOATS, ((inputs,),))} if self.has_multiplier else {}
        return parts | ({"_weight_act_quant_scale": TensorRule(FLOATS, ((1, 1),))} if self.activations else {})

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        zero_point = get("_weight_zero_point")
        codes = required(get, "_weight_qdata", rows).float() - (0 if zero_point is None else zero_point[rows])
        return codes * required(get, "_weight_scale")[rows].float()

    def input_range(self, get: Get) -> tuple[str, float] | None:
        part = "_weight_act_quant_scale"
        return (part, self._covered(float(required(get, part)))) if self.activations else None
