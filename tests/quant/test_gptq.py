from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

from benchmarks.gpu_check.interpreter import interpreted_kernels
from quantrun.quant import gptq_kernel
from quantrun.quant.gptq import fused, gptq, gptq_kernel_failure, stepwise
from quantrun.quant.grid import round_in_place
from quantrun.quant.schemes import NumberFormat
from tests.quant.problems import problem, recipe, solve, statistics
from tests.support.jobs import DEVICE
from tests.support.kernels import compiled_kernels

FORMATS = {
    "int4": ("int4_gptq", {}),
    "int2": ("int4_gptq", {"bits": 2}),
    "int3-asymmetric": ("int4_gptq", {"bits": 3, "symmetric": False}),
    "int8-channel": ("int4_gptq", {"bits": 8, "group_size": "channel"}),
    "nvfp4": ("nvfp4_gptq", {}),
}
each_format = pytest.mark.parametrize(("name", "options"), FORMATS.values(), ids=FORMATS)


@pytest.mark.parametrize("tokens", [1000, 40])
@pytest.mark.parametrize("settings", [recipe(), recipe(damping=1.0), recipe("nvfp4_gptq"), recipe(method="round")])
def test_the_reported_error_is_that_of_the_outputs(settings, tokens):
    weight, rows = problem(tokens)
    linear, record = solve(weight, rows, settings)
    measured = (rows @ (weight - linear.decode()).T).norm() / (rows @ weight.T).norm()
    assert record.relative_error == pytest.approx(float(measured), rel=1e-3)
    assert record.fallbacks == ()


@each_format
def test_each_refinement_lowers_the_error(name, options):
    weight, rows = problem()
    steps = [
        recipe(name, "round", scale_search=False, **options),
        recipe(name, scale_search=False, activation_order=False, **options),
        recipe(name, scale_search=False, **options),
    ]
    errors = [solve(weight, rows, step)[1].relative_error for step in steps]
    assert all(after < 0.97 * before for before, after in pairwise(errors)), errors
    assert solve(weight, rows, recipe(name, **options))[1].relative_error < 1.01 * errors[-1]


@each_format
@pytest.mark.parametrize("activation_order", [False, True])
def test_textbook_settings_give_llmcompressors_weights(name, options, activation_order):
    weight, rows = problem()
    textbook = recipe(name, damping=0.0, scale_search=False, activation_order=activation_order, **options)
    ours, _ = solve(weight, rows, textbook)
    weights = textbook.scheme.weights
    arguments = QuantizationArgs(
        num_bits=weights.bits,
        type=weights.kind,
        symmetric=weights.symmetric,
        strategy=weights.granularity,
        group_size=weights.group_size,
        actorder="weight" if activation_order else None,
    )
    zero_point = torch.zeros_like(ours.step) if weights.symmetric else ours.zero_point
    batch = [tensor[None].clone() for tensor in (weight, rows.T @ rows, ours.step, zero_point)]
    theirs, _, fell_back = quantize_weight(*batch, None, arguments, percdamp=0.0)
    # One value that lies on the edge between two codes changes the rest of its row.
    assert not fell_back.any() and torch.isclose(ours.decode(), theirs[0], atol=1e-6).float().mean() > 0.98


@pytest.fixture
def device():
    with nullcontext() if DEVICE == "cuda" else interpreted_kernels():
        yield torch.device(DEVICE)


@each_format
@pytest.mark.slow_after_first
def test_the_kernel_gives_the_stepwise_codes(name, options, device):
    """For a stack of two with 160 columns, so a whole block and a short one."""
    weights, inputs = zip(problem(seed=0), problem(seed=1), strict=True)
    settings, weight = recipe(name, **options), torch.stack(weights)[:, :24]
    hessian = statistics(*inputs).hessian
    expected, got = (gptq(weight, hessian, settings, torch.bfloat16, form).codes.float() for form in (stepwise, fused))
    assert (expected == got).float().mean() > 0.99


def test_the_kernel_gives_llmcompressors_weights_for_a_stack(device):
    weights, inputs = zip(problem(seed=0), problem(seed=1), strict=True)
    textbook, weight = recipe(damping=0.0, scale_search=False), torch.stack(weights)[:, :24]
    codes, grid, *_ = gptq(weight, hessian := statistics(*inputs).hessian, textbook, torch.float32, fused)
    ours = grid.values(codes)
    arguments = QuantizationArgs(num_bits=4, strategy="group", group_size=32, actorder="weight")
    batch = weight.clone(), hessian, grid.step, torch.zeros_like(grid.step)
    assert (
        torch.isclose(ours, quantize_weight(*batch, None, arguments, percdamp=0.0)[0], atol=1e-6).float().mean() > 0.98
    )


@pytest.mark.parametrize(("kind", "bits"), [("int", 2), ("int", 8), ("float", 4), ("float", 6), ("float", 8)])
def test_the_kernel_rounds_each_value_and_each_tie_as_torch_does(kind, bits, device):
    number_format = NumberFormat(kind, bits, "channel")
    # Five significant bits reach every code of these formats and every midpoint of a float, subnormal ones too.
    magnitudes = (torch.arange(16, 32)[:, None] * 2.0 ** torch.arange(-15, 6)).flatten()
    values = torch.cat([magnitudes, -magnitudes, torch.zeros(1)]).to(device)[None, None]
    ones, errors = torch.ones_like(values), values.clone()
    codes = fused(errors, values.clone(), ones[:, :, :1], ones, None, number_format)
    assert codes.equal(round_in_place(values.clone(), number_format)) and errors.equal(values - codes)


def no_compiler(*arguments):
    raise RuntimeError("Failed to find C compiler")


def without_feedback(weights, targets, factor, *others):
    return stepwise(weights, targets, torch.zeros_like(factor), *others)


def without_errors(weights, *others):
    return stepwise(weights.clone(), *others)


def without_zero_points(weights, targets, factor, steps, zeros, number_format):
    return stepwise(weights, targets, factor, steps, None, number_format)


@pytest.mark.parametrize(
    ("kernel", "failure"),
    [
        (gptq_kernel.round_block, None),
        (no_compiler, "Failed to find C compiler"),
        (without_feedback, "it gave a wrong result in a trial with int4 per group"),
        (without_errors, "it gave a wrong result in a trial with int4 per group"),
        (without_zero_points, "it gave a wrong result in a trial with int3 asymmetric per group"),
    ],
)
@pytest.mark.slow_after_first
def test_the_trial_finds_a_kernel_that_is_wrong_or_cannot_be_built(kernel, failure, device, monkeypatch):
    monkeypatch.setattr(gptq_kernel, "round_block", kernel)
    assert gptq_kernel_failure.__wrapped__(device) == failure


@pytest.mark.slow
@pytest.mark.parametrize("capability", [80, 90, 100])
def test_the_kernel_builds_once_for_all_sizes_and_formats(capability, tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    with compiled_kernels(capability) as built:
        for shape, number_format in [
            ((1, 128, 40), NumberFormat("int", 4, "group")),
            ((16, 1, 4096), NumberFormat("float", 8, "channel")),
        ]:
            block = torch.ones(shape)
            for zeros in (None, block):
                fused(block, block, torch.ones(*shape[:2], shape[1]), block, zeros, number_format)
    assert len({kernel.asm["cubin"] for kernel in built}) == 2


def test_dead_channels_keep_their_weights_and_are_reported():
    weight, rows = problem()
    rows[:, [3, 77]] = 0
    linear, record = solve(weight, rows, recipe(damping=0.0, scale_search=False))
    rounded, _ = solve(weight, rows, recipe("int4"))
    assert torch.equal(linear.codes[:, [3, 77]], rounded.codes[:, [3, 77]])
    assert record.fallbacks == ("2 of 160 input channels were dead, and are plainly rounded",)


def test_an_input_that_is_always_zero_gives_plain_rounding():
    weight, rows = problem()
    linear, record = solve(weight, rows * 0, recipe(scale_search=False))
    assert torch.equal(linear.codes, solve(weight, rows, recipe("int4"))[0].codes)
    assert record.relative_error is None and "160 of 160" in record.fallbacks[0]


def test_a_failed_factorization_is_retried_with_more_damping():
    weight, rows = problem(tokens=8)
    rows[:, 5] = rows[:, 4]
    linear, record = solve(weight, rows, recipe(damping=0.0))
    assert record.fallbacks == ("the Cholesky factorization failed, so damping rose from 0 to 0.0001",)
    assert linear.decode().isfinite().all() and record.relative_error < 0.05
