"""Turning a small model's tensors into the quantized forms that models are released in."""

import re

import torch
from compressed_tensors.compressors import pack_to_int32

BLOCK = 32
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [BLOCK, BLOCK]}
_INT4_WEIGHTS = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": 32}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["re:.*\\.experts\\..*"], "weights": _INT4_WEIGHTS}},
}
_FP8_LINEAR = re.compile(r".*layers\.\d\.(?!.*(gate\.|norm|compressor|weights_proj|conv1d)).*\.weight")


def _exponents(*shape):
    return torch.randint(120, 123, shape, dtype=torch.uint8)


def _as_fp8(tensors, name, scale_name, block=BLOCK, in_powers_of_two=False):
    weight = tensors[name]
    padded = torch.nn.functional.pad(weight, (0, -weight.shape[1] % block, 0, -len(weight) % block))
    scale = padded.unflatten(0, (-1, block)).unflatten(2, (-1, block)).abs().amax(dim=(1, 3)) / 448
    scale = scale.log2().ceil().exp2() if in_powers_of_two else scale
    spread = scale.repeat_interleave(block, 0).repeat_interleave(block, 1)[: len(weight), : weight.shape[1]]
    tensors[name] = (weight / spread).to(torch.float8_e4m3fn)
    tensors[scale_name] = scale.to(torch.float8_e8m0fnu) if in_powers_of_two else scale


def in_block_fp8(tensors, block=BLOCK):
    for name in list(filter(_FP8_LINEAR.fullmatch, tensors)):
        _as_fp8(tensors, name, f"{name}_scale_inv", block)


def _in_fp8_with_fp4_experts(tensors):
    for name in list(filter(_FP8_LINEAR.fullmatch, tensors)):
        (outputs, inputs), scale_name = tensors[name].shape, name.replace(".weight", ".scale")
        if ".experts." in name:
            tensors[name] = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
            tensors[scale_name] = _exponents(outputs, inputs // 32).view(torch.float8_e8m0fnu)
        else:
            _as_fp8(tensors, name, scale_name, in_powers_of_two=True)


def _with_mxfp4_experts(tensors):
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = _exponents(experts, outputs, inputs // 32)


def _with_int4_experts(tensors):
    for name in [name for name in tensors if ".experts." in name]:
        outputs, inputs = tensors.pop(name).shape
        tensors[f"{name}_packed"] = pack_to_int32(torch.randint(-8, 8, (outputs, inputs), dtype=torch.int8), 4)
        tensors[f"{name}_scale"] = 0.01 + 0.01 * torch.rand(outputs, inputs // 32)
        tensors[f"{name}_shape"] = torch.tensor([outputs, inputs])


RELEASES = {
    "minimax_m2": (in_block_fp8, FP8),
    "deepseek_v3": (in_block_fp8, FP8),
    "deepseek_v4": (_in_fp8_with_fp4_experts, FP8 | {"scale_fmt": "ue8m0"}),
    "gpt_oss": (_with_mxfp4_experts, {"quant_method": "mxfp4"}),
    "kimi_k25": (_with_int4_experts, INT4),
}
