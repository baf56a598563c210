"""Linears with int8 weights and activations: torchao's, and oneDNN's for x86 CPUs without VNNI."""

import platform
from typing import Any

import torch

_HALF = 64


def lacks_int8_instructions() -> bool:
    """Without them torchao's product is a plain loop, some 30 times slower than float32."""
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return is_x86 and torch.backends.mkldnn.is_available() and not torch.cpu._is_vnni_supported()


class TorchaoLinear(torch.nn.Module):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(weight, requires_grad=False), bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # A static scale must have as many axes as the input, and it is stored with two.
        rows = inputs.reshape(-1, inputs.shape[-1])
        return torch.nn.functional.linear(rows, self.weight, self.bias).view(*inputs.shape[:-1], -1)


class Avx2Linear(torch.nn.Module):
    """AVX2 sums pairs of products in 16 bits, which 8-bit inputs can overflow and 7-bit ones cannot.

    So the positive and the negative inputs are multiplied apart, unless they are to be rounded to 7 bits.
    """

    def __init__(self, weight: Any, bias: torch.Tensor | None, reduce_range: bool) -> None:
        """`weight` is torchao's Int8Tensor."""
        super().__init__()
        self.bias, self._reduces_range, self._input_scale = bias, reduce_range, weight.act_quant_scale
        self._multiplier = weight.act_pre_scale
        self._packed = torch.ops.onednn.qlinear_prepack(weight.qdata.contiguous(), None)
        self._scales = weight.scale.float().flatten()
        self._zero_points = torch.zeros(len(self._scales), dtype=torch.long)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.detach().reshape(-1, inputs.shape[-1]).float()
        rows, step = rows if self._multiplier is None else rows * self._multiplier, self._input_scale
        if step is None:
            step = (rows.abs().amax(1, keepdim=True) / 127.5).clamp_(min=torch.finfo(torch.float32).eps)
        if self._reduces_range:
            step = 2 * step
            output = self._product((rows / step).round_().add_(_HALF).clamp_(0, 2 * _HALF), zero_point=_HALF)
        else:
            codes = (rows / step).round_()
            output = self._product(codes.clamp(0, 127)).sub_(self._product(codes.neg_().clamp_(0, 128)))
        output = output.mul_(step) if self.bias is None else output.mul_(step).add_(self.bias.detach())
        return output.to(inputs.dtype).view(*inputs.shape[:-1], -1)

    def _product(self, codes: torch.Tensor, zero_point: int = 0) -> torch.Tensor:
        operands = codes.to(torch.uint8), 1.0, zero_point, self._packed, self._scales, self._zero_points, None
        product: torch.Tensor = torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, torch.float32, "none", [], "")
        return product
