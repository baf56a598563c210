from dataclasses import replace
from itertools import pairwise

import pytest
import torch

from quantrun.algorithms import ALGORITHMS, GptqSettings
from quantrun.solvers.solve import solve_group
from quantrun.solvers.statistics import InputStatistics


def recipe(name="int4_gptq", **settings):
    recipe = ALGORITHMS[name]
    weights = recipe.scheme.weights
    weights = replace(weights, group_size=32) if weights.granularity == "group" else weights
    return replace(recipe, scheme=replace(recipe.scheme, weights=weights), gptq=GptqSettings(**settings))


def problem(tokens=1000, inputs=160, seed=0):
    """Correlated inputs with a few loud channels, as a trained model has."""
    torch.manual_seed(seed)
    rows = torch.randn(tokens, inputs) + torch.randn(tokens, 8) @ torch.randn(8, inputs)
    return torch.randn(48, inputs) * 0.05, rows * torch.empty(inputs).log_normal_(std=0.8)


def solve(weight, rows, recipe, dtype=torch.float32):
    statistics = InputStatistics(len(rows), rows.abs().amax(dim=0), rows.T @ rows)
    solved = solve_group({"w": weight}, statistics, recipe, dtype)
    return solved.linears["w"], solved.records["w"]


def test_the_reported_error_is_that_of_the_outputs():
    weight, rows = problem()
    linear, record = solve(weight, rows, recipe())
    measured = (rows @ (weight - linear.decode()).T).norm() / (rows @ weight.T).norm()
    assert record.relative_error == pytest.approx(float(measured), rel=1e-3)
    assert record.fallbacks == ()


def test_each_refinement_lowers_the_error():
    weight, rows = problem()
    steps = [
        replace(recipe(), method="round"),
        recipe(scale_search=False, activation_order=False),
        recipe(scale_search=False),
        recipe(),
    ]
    errors = [solve(weight, rows, step)[1].relative_error for step in steps]
    assert all(after < 0.97 * before for before, after in pairwise(errors)), errors


def test_codes_equal_llmcompressors():
    from compressed_tensors.quantization import QuantizationArgs
    from compressed_tensors.quantization.utils.helpers import calculate_qparams
    from llmcompressor.modifiers.gptq.gptq_quantize import quantize_weight

    weight, rows = problem()
    arguments = QuantizationArgs(num_bits=4, symmetric=True, strategy="group", group_size=32)
    scale, zero_point = calculate_qparams(*weight.view(48, -1, 32).aminmax(dim=-1), arguments)
    theirs, *_ = quantize_weight(
        weight[None].clone(), (rows.T @ rows)[None], scale[None], zero_point[None], None, arguments, percdamp=0.0
    )
    ours, _ = solve(weight, rows, recipe(damping=0.0, scale_search=False, activation_order=False))
    torch.testing.assert_close(ours.scale, scale)
    # A group's extreme lies exactly between two codes, and a row's later codes follow from that tie.
    assert torch.isclose(ours.decode(), theirs[0], atol=1e-6).float().mean() > 0.99


def test_dead_channels_keep_their_weights_and_are_reported():
    weight, rows = problem()
    rows[:, [3, 77]] = 0
    linear, record = solve(weight, rows, recipe(damping=0.0, scale_search=False))
    rounded, _ = solve(weight, rows, replace(recipe(), method="round"))
    assert torch.equal(linear.codes[:, [3, 77]], rounded.codes[:, [3, 77]])
    assert record.fallbacks == ("2 of 160 input channels were dead, and are plainly rounded",)


def test_an_input_that_is_always_zero_gives_plain_rounding():
    weight, rows = problem()
    linear, record = solve(weight, rows * 0, recipe(scale_search=False))
    assert torch.equal(linear.codes, solve(weight, rows, replace(recipe(), method="round"))[0].codes)
    assert record.relative_error is None and "160 of 160" in record.fallbacks[0]


def test_a_failed_factorization_is_retried_with_more_damping():
    weight, rows = problem(tokens=8)
    rows[:, 5] = rows[:, 4]
    linear, record = solve(weight, rows, recipe(damping=0.0))
    assert record.fallbacks == ("the Cholesky factorization failed, so damping rose from 0 to 0.0001",)
    assert linear.decode().isfinite().all() and record.relative_error < 0.05
