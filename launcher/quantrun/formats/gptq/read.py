"""Reading the `gptq` format as a server does: what its config declares, and how a linear is decoded."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from quantrun.errors import Refusal
from quantrun.formats.verify.encoding import (
    FLOATS,
    Declared,
    Encoding,
    Get,
    TensorRule,
    bit_fields,
    required,
    scale_blocks,
)
from quantrun.formats.verify.files import Findings, read_document
from quantrun.quant.schemes import NumberFormat


def declared_by_gptq(folder: Path, config: dict[str, Any], findings: Findings) -> Declared:
    """Read how a `gptq` checkpoint's linears are stored, and report where its two config files disagree."""
    inline = config.get("quantization_config") or {}
    separate = read_document(folder / "quantize_config.json") if (folder / "quantize_config.json").exists() else {}
    for key in ("bits", "group_size", "sym", "desc_act", "checkpoint_format", "dynamic"):
        if inline and separate and (inline.get(key) or None) != (separate.get(key) or None) and key in inline:
            findings.fault("quantize_config.json", f"and config.json disagree on {key}")
    settings = {**separate, **inline}
    layout = settings.get("checkpoint_format") or "gptq"
    if layout not in ("gptq", "gptq_v2"):
        raise Refusal(f"GPTQ's checkpoint_format {layout!r:.40} cannot be verified.")
    listed = [path for paths in settings.get("modules_in_block_to_quantize") or () for path in paths]

    def encoding(module: str) -> Encoding:
        if not settings.get("lm_head") if module == "lm_head" else listed and not module.endswith(tuple(listed)):
            return Encoding()
        effective = settings
        for pattern, changes in (settings.get("dynamic") or {}).items():
            if re.match(pattern.removeprefix("-:").removeprefix("+:"), module):
                if pattern.startswith("-:"):
                    return Encoding()
                effective = {**settings, **changes}
                break
        size = int(effective["group_size"]) if effective["group_size"] > 0 else None
        weights = NumberFormat(
            "int", int(effective["bits"]), "group" if size else "channel", size, effective.get("sym", True)
        )
        return AutoGptq(weights, zero_offset=int(layout == "gptq"), reads_order=bool(effective.get("desc_act")))

    return Declared(encoding)


@dataclass(frozen=True)
class AutoGptq(Encoding):
    """A linear as AutoGPTQ stores it."""

    # Added to each stored zero point: the `gptq` layout stores them minus one, and `gptq_v2` as they are.
    zero_offset: int = 1

    def parts(self, outputs: int, inputs: int) -> dict[str, TensorRule]:
        assert self.weights
        bits, (_, groups) = self.weights.bits, scale_blocks(self.weights, outputs, inputs)
        return {
            "qweight": TensorRule(("int32",), ((math.ceil(inputs * bits / 32), outputs),)),
            "qzeros": TensorRule(("int32",), ((groups, math.ceil(outputs * bits / 32)),)),
            "scales": TensorRule(FLOATS, ((groups, outputs),)),
            "g_idx": TensorRule(("int32",), ((inputs,),), optional=not self.reads_order),
            # AutoGPTQ stores a bias of zeros even for a linear that has none.
            "bias": TensorRule(FLOATS, ((outputs,),), optional=True),
        }

    def decode(self, get: Get, rows: torch.Tensor, inputs: int) -> torch.Tensor:
        assert self.weights
        bits, scales = self.weights.bits, required(get, "scales")
        groups = torch.arange(inputs) // (self.weights.group_size or inputs)
        if self.reads_order:
            groups = required(get, "g_idx").long()
        codes = bit_fields(required(get, "qweight", rows, axis=1).T, bits, inputs)
        zeros = (bit_fields(required(get, "qzeros"), bits, scales.shape[1])[:, rows] + self.zero_offset) % (1 << bits)
        return (codes - zeros.T[:, groups]) * scales[:, rows].T.float()[:, groups]
