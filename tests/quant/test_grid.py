"""Seeded properties of quantizing, packing and unpacking. compressed-tensors does the unpacking."""

import random

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.compressors.mxfp6.helpers import kE2M3ToFloat
from compressed_tensors.quantization import QuantizationScheme

from quantrun.formats.hf.write import linear_specs, linear_tensors, quantization_config
from quantrun.quant.algorithms import ALGORITHMS
from quantrun.quant.grid import rounded_activations
from quantrun.quant.schemes import SCHEMES
from tests.quant.problems import problem, recipe, smoothing_for, solve

FURTHER = "fp8_weight fp8_tensor_dynamic w4a8_dynamic w4a4 nvfp4_32_fp8 mxfp4_fp8 mxfp6_weight"
RECIPES = {
    **{name: recipe(name) for name, algorithm in ALGORITHMS.items() if algorithm.scheme != "none"},
    **{f"int{bits}": recipe("int4", bits=bits) for bits in (2, 3, 5, 7)},
    **{name: recipe(name) for name in FURTHER.split()},
    "w6a8": recipe("w4a8_int8", bits=6),
    **{f"int{bits}-asymmetric": recipe("int4", bits=bits, symmetric=False) for bits in (2, 3, 4, 6, 8)},
    "asymmetric-channel-gptq": recipe(symmetric=False, group_size="channel"),
    "mxfp4-gptq": recipe("mxfp4", "gptq", scale_search=True),
    "mxfp6-gptq": recipe("mxfp6_mxfp8", "gptq", scale_search=True),
    "nvfp4_32-gptq": recipe("nvfp4_32_weight", "gptq", scale_search=True),
    "fp8-gptq": recipe("fp8", "gptq"),
    "block-gptq": recipe("block_fp8", "gptq"),
}
each_recipe = pytest.mark.parametrize("settings", RECIPES.values(), ids=RECIPES)


def extreme_problem(seed, dtype):
    """Weights that are huge, tiny, zero or of one sign in places, and from one token on."""
    generator = random.Random(seed)
    weight, rows = problem(tokens=generator.choice([1, 3, 200]), seed=seed)
    huge = 1e4 if dtype == torch.float16 else 1e15
    weight *= generator.choice([1, 1, 0, 1e-7, 1e-30, huge])
    for _ in range(6):
        row, column = generator.randrange(64), 32 * generator.randrange(5)
        weight[row, column : column + 32] = generator.choice([0, 1e-38, -1e-8, 0.3, huge, -huge])
    return weight.to(dtype).float(), rows * generator.choice([1, 1, 0, 1e-20, 1e8])


@each_recipe
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_scale_is_finite_and_positive_unless_it_may_be_negative(settings, dtype):
    low, high = settings.scheme.weights.code_range
    for seed in range(12):
        weight, rows = extreme_problem(seed, dtype)
        linear, _ = solve(weight, rows, settings, dtype)
        scales = [tensor for name, tensor in linear_tensors(linear, settings.scheme).items() if "scale" in name]
        if settings.smoothing:
            scales.append(smoothing_for(weight, rows, settings, dtype))
        scales = [scale.abs() for scale in scales] if settings.negative_scales else scales
        assert all(scale.float().isfinite().all() and (scale.float() > 0).all() for scale in scales), seed
        assert linear.decode().isfinite().all(), seed
        assert low <= linear.codes.float().min() and linear.codes.float().max() <= high, seed
        assert linear.zero_point is None or linear.zero_point.min() > low, seed


@pytest.mark.parametrize("name", [name for name, settings in RECIPES.items() if settings.method == "round"])
def test_rounding_takes_the_nearest_value_of_a_grid_that_covers_the_weight(name):
    weights = RECIPES[name].scheme.weights
    low, high = weights.code_range
    if weights.kind == "int":
        codes = torch.arange(low, high + 1).float()
    elif weights.bits == 4:
        codes = torch.tensor([sign * value for sign in (1, -1) for value in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
    elif weights.bits == 6:
        codes = torch.cat([kE2M3ToFloat, -kE2M3ToFloat])
    else:
        codes = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).float().nan_to_num(0)
    for seed in range(3):
        weight, rows = problem(seed=seed)
        weight[0] = weight[0].abs()
        linear, _ = solve(weight, rows, RECIPES[name], torch.bfloat16)
        values = torch.stack([linear.values(torch.full_like(weight, code)) for code in codes.tolist()])
        error = (linear.decode() - weight).abs()
        torch.testing.assert_close(error, (values - weight).abs().amin(dim=0), atol=1e-7, rtol=1e-4)
        widest_step = values.sort(dim=0).values.diff(dim=0).amax(dim=0)
        assert (error <= widest_step).all()


@pytest.mark.parametrize(
    ("scheme", "element"),
    [("mxfp8", torch.float8_e4m3fn), ("mxfp6_weight", "fp6_e2m3"), ("mxfp6_e3m2", "fp6_e3m2")],
)
def test_mx_floats_round_as_in_torchao(scheme, element):
    from torchao.prototype.mx_formats.mx_tensor import MXTensor, ScaleCalculationMode

    rows = problem()[1].cpu()
    theirs = MXTensor.to_mx(rows, element, 32, ScaleCalculationMode.RCEIL).dequantize(torch.float32)
    assert torch.equal(rounded_activations(SCHEMES[scheme].weights, None)(rows), theirs)


def test_mxint8_has_the_least_power_of_two_under_which_127_covers_a_block():
    rows = torch.zeros(3, 32)
    rows[:, 0], rows[:, 1] = torch.tensor([127, 127.2, -31]), 1.3
    expected = torch.tensor([[127, 1], [128, 2], [-31, 1.25]])
    assert torch.equal(rounded_activations(SCHEMES["mxint8"].activations, None)(rows)[:, :2], expected)


@each_recipe
def test_compressed_tensors_unpacks_what_was_packed(settings):
    (group,) = quantization_config([(settings.scheme, ["Linear"])], [], None)["config_groups"].values()
    for seed in range(3):
        linear, _ = solve(*problem(seed=seed), settings)
        tensors = linear_tensors(linear.to("cpu"), settings.scheme)
        specs = linear_specs((64, 160), settings.scheme, "float32")
        assert {name: (str(t.dtype), t.shape) for name, t in tensors.items()} == {
            name: (f"torch.{spec.dtype}", spec.shape) for name, spec in specs.items()
        }
        compressor = BaseCompressor.get_value_from_registry(group["format"])
        unpacked = compressor.decompress(tensors, QuantizationScheme.model_validate(group))["weight"]
        # It expands FP4 to bfloat16.
        torch.testing.assert_close(unpacked, linear.decode().cpu().to(unpacked.dtype))
