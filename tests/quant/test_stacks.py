"""Each member of a stack comes out as it would alone."""

import pytest
import torch

from quantrun.quant.algorithms import ALGORITHMS
from quantrun.quant.smoothing import choose_smoothing
from quantrun.quant.solve import solve_stack
from tests.quant.problems import problem, recipe, smoothing_for, solve, statistics

RECIPES = {
    **{name: recipe(name) for name, algorithm in ALGORITHMS.items() if algorithm.scheme != "none"},
    "asymmetric": recipe(symmetric=False, bits=3),
    "unordered": recipe(activation_order=False),
}


def unlike_problems():
    """Weights and inputs of very different sizes, so that a scale or floor that they shared would show."""
    problems = [problem(tokens, seed) for seed, tokens in enumerate((1000, 300, 500))]
    return [(weight * 8.0**n, rows / 16.0**n) for n, (weight, rows) in enumerate(problems)]


@pytest.mark.parametrize("settings", RECIPES.values(), ids=RECIPES)
def test_members_do_not_affect_each_other(settings):
    weights, inputs = zip(*(problems := unlike_problems()), strict=True)
    fused, records = solve_stack(torch.stack(weights), (64,), statistics(*inputs), settings, torch.float32)
    for member, (weight, rows) in enumerate(problems):
        alone, record = solve(weight, rows, settings)
        for name, expected in alone.tensors.items():
            are_equal = (fused.tensors[name][member].float() == expected.float()).float().mean()
            assert are_equal > 0.99 if settings.uses_gptq and name == "codes" else are_equal == 1, name
        assert records[member][0].relative_error == pytest.approx(record.relative_error, rel=0.01)
        assert (records[member][0].tokens, records[member][0].input_max) == (record.tokens, record.input_max)


@pytest.mark.parametrize("name", ["int4_awq", "int8_sq"])
def test_each_member_gets_its_own_smoothing(name):
    weights, inputs = zip(*(problems := unlike_problems()), strict=True)
    got = choose_smoothing(torch.stack(weights), statistics(*inputs), recipe(name), torch.arange(160), torch.float32)
    torch.testing.assert_close(got, torch.stack([smoothing_for(*each, recipe(name)) for each in problems]))


def test_only_the_member_without_a_factor_is_factorized_again(monkeypatch):
    weights, inputs = zip(problem(), problem(tokens=8, seed=1), problem(seed=2), strict=True)
    sizes, factorize = [], torch.linalg.cholesky_ex
    monkeypatch.setattr(torch.linalg, "cholesky_ex", lambda stack: sizes.append(len(stack)) or factorize(stack))
    fused, records = solve_stack(torch.stack(weights), (64,), statistics(*inputs), recipe(damping=0.0), torch.float32)
    assert sizes == [3, 1]
    retried = "the Cholesky factorization failed, so damping rose from 0 to 0.0001"
    assert [record.fallbacks for (record,) in records] == [(), (retried,), ()]
    for member, damping in enumerate((0.0, 1e-4, 0.0)):
        alone, _ = solve(weights[member], inputs[member], recipe(damping=damping))
        assert (fused.codes[member] == alone.codes).float().mean() > 0.99


@pytest.mark.parametrize("settings", RECIPES.values(), ids=RECIPES)
def test_packed_codes_decode_and_export_as_the_plain_ones(settings):
    plain, _ = solve(*problem(), settings)
    weights = settings.scheme.weights
    packed = plain.packed(weights)
    assert packed.codes.nbytes == plain.codes.nbytes // (2 if weights.bits <= 4 else 1) and packed.shape == (64, 160)
    assert packed.decode().equal(plain.decode())
    if weights.kind == "int":
        assert packed.words(weights.bits).equal(plain.words(weights.bits))
    elif weights.bits == 4:
        assert packed.fp4_pairs().equal(plain.fp4_pairs())
