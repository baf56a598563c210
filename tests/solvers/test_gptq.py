from functools import partial
from itertools import pairwise
from unittest import mock

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs
from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

from quantrun.solvers.gptq import gptq_codes
from quantrun.solvers.gptq_blocks import FUSED, STEPWISE, fused_if_it_works
from quantrun.solvers.grid import fit_grid
from tests.solvers.problems import problem, recipe, solve

FORMATS = {
    "int4": ("int4_gptq", {}),
    "int2": ("int4_gptq", {"bits": 2}),
    "int3-asymmetric": ("int4_gptq", {"bits": 3, "symmetric": False}),
    "int8-channel": ("int4_gptq", {"bits": 8, "group_size": "channel"}),
    "nvfp4": ("nvfp4_gptq", {}),
}
each_format = pytest.mark.parametrize(("name", "options"), FORMATS.values(), ids=FORMATS)


def test_the_reported_error_is_that_of_the_outputs():
    weight, rows = problem()
    linear, record = solve(weight, rows, recipe())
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


@each_format
def test_the_fused_form_gives_the_stepwise_codes(name, options):
    """Without a GPU, llmcompressor runs the eager twin of its kernel."""
    weight, rows = problem()
    settings = recipe(name, **options)
    grid = fit_grid(weight, settings.scheme.weights, torch.bfloat16)
    stepwise, fused = (gptq_codes(weight, rows.T @ rows, grid, settings, form)[0].float() for form in (STEPWISE, FUSED))
    assert (stepwise == fused).float().mean() > 0.99


def test_a_kernel_that_cannot_be_built_gives_way_with_a_warning(monkeypatch, caplog):
    weight, _ = problem()
    choose = partial(fused_if_it_works.__wrapped__, weight.device, recipe().weight_format)
    assert choose() is FUSED and not caplog.messages
    failing = mock.Mock(side_effect=RuntimeError("Failed to find C compiler"))
    monkeypatch.setattr("llmcompressor.modifiers.gptq.gptq_quantize.gptq_block_update", failing)
    assert choose() is STEPWISE and "column by column" in caplog.text and "C compiler" in caplog.text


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
