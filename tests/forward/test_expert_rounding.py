"""Rounding all experts' rows at once gives what rounding each expert's rows alone does."""

import pytest
import torch

from quantrun.forward import experts
from quantrun.forward.experts import rounded_by_expert
from quantrun.forward.fake_quant import rounded
from quantrun.forward.transfers import to_device
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.tensors import Rounding
from tests.support.simulated_gpu import GPU, simulated_gpu

WIDTH = 32
# The last rows are of no expert.
RUNS = 5, 0, 1, 9, 3
FP8, INT8 = NumberFormat("float", 8, "tensor"), NumberFormat("int", 8, "tensor")
NVFP4 = NumberFormat("float", 4, "group", 16, scale_format="e4m3")
BY_TOKEN = NumberFormat("int", 8, "token")
SMOOTHING = torch.linspace(0.5, 2, WIDTH)
CASES = {
    "none": [Rounding(None)] * 4,
    "one scale": [Rounding(FP8, 0.05)] * 4,
    "own scales": [Rounding(INT8, scale) for scale in (0.01, 1, 0.1, 0.3)],
    "own global scales": [Rounding(NVFP4, scale) for scale in (0.001, 1, 0.01, 0.02)],
    "by token": [Rounding(BY_TOKEN)] * 4,
    "own ranges": [Rounding(FP8)] * 4,
    "own global ranges": [Rounding(NVFP4)] * 4,
    "own asymmetric ranges": [Rounding(NumberFormat("int", 8, "tensor", symmetric=False))] * 4,
    "mixed": [Rounding(INT8, 0.1, SMOOTHING), Rounding(FP8), Rounding(None, None, 1 / SMOOTHING), Rounding(BY_TOKEN)],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("roundings", CASES.values(), ids=CASES)
def test_each_experts_rows_are_rounded_its_way_without_a_wait(roundings, dtype, monkeypatch):
    monkeypatch.setattr(experts, "_ELEMENTS_AT_ONCE", 4 * WIDTH)
    owners = torch.arange(len(RUNS)).repeat_interleave(torch.tensor(RUNS))
    values = torch.randn(sum(RUNS), WIDTH, generator=torch.Generator().manual_seed(0)) * (1 + 3 * owners[:, None])
    with simulated_gpu() as gpu:
        values, owners = to_device(values.to(dtype), GPU), to_device(owners, GPU)
        together = rounded_by_expert(values, owners, roundings)
        alone = torch.cat(
            [rounded(rows, rounding) for rows, rounding in zip(values.split(RUNS), roundings, strict=False)]
        )
    assert together[: -RUNS[-1]].equal(alone)
    assert not gpu.all_waits
