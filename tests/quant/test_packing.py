"""The packers against compressed-tensors' and modelopt's, on seeded shapes."""

import pytest
import torch
from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from modelopt.torch.export.quant_utils import pack_int4_in_uint8

from quantrun.quant import tensors


@pytest.fixture(params=range(8))
def shape(request, monkeypatch):
    monkeypatch.setattr(tensors, "_RUN_ELEMENTS", 500)
    torch.manual_seed(request.param)
    return (2 * torch.randint(1, 70, (2,))).tolist()


@pytest.mark.parametrize("bits", range(2, 9))
def test_words(bits, shape):
    codes = torch.randint(-(2 ** (bits - 1)), 2 ** (bits - 1), (shape[0], shape[1] - 1), dtype=torch.int8)
    assert torch.equal(tensors.pack_words(codes, bits), pack_to_int32(codes, bits))


def test_nibbles(shape):
    codes = torch.randint(-8, 8, shape, dtype=torch.int8)
    assert torch.equal(tensors.unpack_nibbles(tensors.pack_offset(codes, 4)), codes)
    assert torch.equal(tensors.pack_row_pairs(codes), pack_int4_in_uint8(codes.float(), torch.ones(shape), 1))


def test_fp4(shape):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])[torch.randint(8, shape)] * (torch.randint(2, shape) * 2 - 1)
    assert torch.equal(tensors.pack_fp4(values.to(torch.float8_e4m3fn)), pack_fp4_to_uint8(values.bfloat16()))
