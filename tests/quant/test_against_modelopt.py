"""Whole runs against modelopt's presets, calibrated on the same samples."""

import copy
from pathlib import Path

import modelopt.torch.quantization as mtq
import pytest
import torch
from modelopt.torch.quantization.qtensor import MXFP4QTensor, NVFP4QTensor

from quantrun.quant.algorithms import KV_CACHE, GroupId
from quantrun.store.journal import Journal
from tests.support.jobs import make_job, run_here, samples_of
from tests.support.models import load_model, read_tensors, save_model

PRESETS = {
    "int8": "INT8_DEFAULT_CFG",
    "int8_weight": "INT8_WEIGHT_ONLY_CFG",
    "fp8": "FP8_DEFAULT_CFG",
    "fp8_dynamic": "FP8_PER_CHANNEL_PER_TOKEN_CFG",
    "block_fp8": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG",
    "int4": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG",
}
GROUPS = [GroupId(layer, group) for layer in range(2) for group in ("qkv", "o", "gate_up", "down")]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Wide enough for the presets' groups of 128. With a KV head per query head, o can be smoothed freely."""
    scratch = tmp_path_factory.mktemp("modelopt")
    shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_key_value_heads": 4}
    algorithms = ",".join([*PRESETS, "int8_sq", "nvfp4", "mxfp4", "kv_fp8"])
    job = make_job(save_model(scratch / "model", "qwen3", **shape), scratch / "out", algorithm=algorithms)
    run_here(job)
    return job


def ours(job, algorithm, group):
    return Journal(Path(job.output.dir, "work", "journal")).read(algorithm, group)


def calibrated(job, preset, **changes):
    config = {**copy.deepcopy(getattr(mtq, preset)), **changes}
    batch = torch.tensor(samples_of(job))
    return mtq.quantize(load_model(job.model.source), config, lambda model: model(batch)).model.layers


@pytest.mark.parametrize("algorithm", PRESETS)
def test_scales_and_codes_equal_the_presets(algorithm, job):
    layers = calibrated(job, PRESETS[algorithm])
    largest_code = {"int8": 127, "int4": 7}.get(algorithm.removesuffix("_weight"), 448)
    for group in GROUPS:
        linears = ours(job, algorithm, group).linears
        modules = {path: layers[group.layer].get_submodule(path) for path in linears}
        if algorithm == "fp8":  # modelopt shares a fused group's scale when it exports.
            shared = max(module.weight_quantizer.amax for module in modules.values())
            for module in modules.values():
                module.weight_quantizer.amax = shared
        for path, module in modules.items():
            linear = linears[path]
            torch.testing.assert_close(linear.scale.flatten() * largest_code, module.weight_quantizer.amax.flatten())
            assert torch.isclose(linear.decode(), module.weight_quantizer(module.weight)).float().mean() > 0.9995
            if algorithm in ("int8", "fp8"):
                torch.testing.assert_close(linear.input_scale[0] * largest_code, module.input_quantizer.amax)


def test_fp4_equals_modelopts_packed_tensors(job):
    layers = load_model(job.model.source).model.layers
    for group in GROUPS:
        nvfp4, mxfp4 = (ours(job, algorithm, group).linears for algorithm in ("nvfp4", "mxfp4"))
        weights = {path: layers[group.layer].get_submodule(path).weight.data for path in nvfp4}
        shared = NVFP4QTensor.get_weights_scaling_factor_2(torch.cat(list(weights.values())))
        for path, weight in weights.items():
            packed, scale, _ = NVFP4QTensor.quantize(weight, 16, weights_scaling_factor_2=shared)
            decoded = packed.dequantize(torch.float32, scale=scale, double_scale=shared, block_sizes={-1: 16})
            torch.testing.assert_close(nvfp4[path].global_scale[0], shared)
            assert (nvfp4[path].scale.float() == scale.float()).float().mean() > 0.999
            assert torch.isclose(nvfp4[path].decode(), decoded).float().mean() > 0.999
            packed, exponents = MXFP4QTensor.quantize(weight, 32)
            assert torch.equal(mxfp4[path].scale.log2().flatten() + 127, exponents.flatten().float())
            decoded = packed.dequantize(torch.float32, scale=exponents, block_sizes={-1: 32})
            assert torch.equal(mxfp4[path].decode(), decoded)


def test_nvfp4s_input_scale_comes_from_the_same_maximum_as_fp8s(job):
    for group in GROUPS:
        fp8, nvfp4 = (next(iter(ours(job, name, group).linears.values())) for name in ("fp8", "nvfp4"))
        torch.testing.assert_close(nvfp4.input_scale * 6, fp8.input_scale)


def test_kv_scales_equal_modelopts(job):
    config = [{"quantizer_name": "*", "enable": False}, *copy.deepcopy(mtq.FP8_KV_CFG["quant_cfg"])]
    for index, layer in enumerate(calibrated(job, "FP8_KV_CFG", quant_cfg=config, algorithm="max")):
        scales = ours(job, "kv_fp8", GroupId(index, KV_CACHE)).tensors
        torch.testing.assert_close(scales["self_attn.k_scale"][0] * 448, layer.self_attn.k_bmm_quantizer.amax)
        torch.testing.assert_close(scales["self_attn.v_scale"][0] * 448, layer.self_attn.v_bmm_quantizer.amax)


@pytest.mark.parametrize("alpha", [0.5, 0.9])
def test_smoothquants_vector_equals_modelopts_where_a_group_is_one_linear(alpha, tmp_path):
    """The vector shows in the biases of v and up, which are divided by it."""
    model = save_model(tmp_path / "model", "llama-biased", num_key_value_heads=4)
    job = make_job(model, tmp_path / "out", f"quantization.alpha={alpha}", algorithm="int8_sq")
    run_here(job)
    before, after = read_tensors(model), read_tensors(tmp_path / "out" / "hf")
    for index, layer in enumerate(
        calibrated(job, "INT8_SMOOTHQUANT_CFG", algorithm={"method": "smoothquant", "alpha": alpha})
    ):
        for feeder, path in (("self_attn.v_proj", "self_attn.o_proj"), ("mlp.up_proj", "mlp.down_proj")):
            bias, quantizer = f"model.layers.{index}.{feeder}.bias", layer.get_submodule(path).input_quantizer
            torch.testing.assert_close(after[bias] / before[bias], quantizer.pre_quant_scale, rtol=1e-4, atol=0)
            torch.testing.assert_close(after[f"model.layers.{index}.{path}.input_scale"][0] * 127, quantizer.amax)
