import torch

from quantrun.quant.smoothing import fit_to_norm
from tests.quant.problems import problem, recipe, smoothing_for, solve


def test_awq_lowers_the_error_where_a_few_channels_are_loud():
    weight, rows = problem()
    rows[:, ::32] *= 20
    settings = recipe("int4_awq", scale_search=False)
    smoothing = smoothing_for(weight, rows, settings)
    plain, smoothed = (solve(weight * s, rows / s, settings)[1].relative_error for s in (1, smoothing))
    assert smoothed < 0.7 * plain


def test_without_duo_scaling_awq_takes_a_power_of_the_inputs_size_alone():
    weight, rows = problem()
    weight *= torch.linspace(0.3, 3, 160, device=weight.device)

    def correlation(duo_scaling):
        smoothing = smoothing_for(weight, rows, recipe("int4_awq", duo_scaling=duo_scaling))
        return torch.corrcoef(torch.stack([smoothing, rows.norm(dim=0)]).log())[0, 1]

    assert correlation(False) > 0.999 > 0.9 > correlation(True)


def test_alpha_moves_the_range_from_activations_to_weights():
    weight, rows = problem()
    all_moved, none_moved = (smoothing_for(weight, rows, recipe("int8_sq", alpha=alpha)) for alpha in (1, 0))
    torch.testing.assert_close((rows / all_moved).abs().amax(dim=0), torch.ones_like(all_moved))
    torch.testing.assert_close((weight * none_moved).abs().amax(dim=0), torch.ones_like(none_moved))


def test_a_norm_takes_only_what_its_dtype_can_hold():
    norm = torch.tensor([0.7, -0.3, 0.0, 1e-6, 100.0], dtype=torch.float16)
    folded, smoothing = fit_to_norm(torch.tensor([3.1, 3.1, 3.1, 1e4, 1e-4]), norm)
    torch.testing.assert_close(folded.float() * smoothing, norm.float(), rtol=1e-6, atol=0)
    torch.testing.assert_close(smoothing, torch.tensor([3.1, 3.1, 1, 1, 1]), rtol=1e-3, atol=0)
