"""Static input scales that do not follow the largest input: `input_range` and `input_headroom`."""

import pytest
import torch

from quantrun.errors import Refusal
from quantrun.plan.plan import make_plan
from quantrun.quant.statistics import HISTOGRAM_BINS, histogram_bins, range_with_headroom
from tests.support.families import save_family
from tests.support.jobs import ANY_ENGINE, make_job, run_here, run_on_ranks, samples_of
from tests.support.models import load_model, read_tensors, save_model

HEADROOM = "quantization.input_headroom=16384"


def covered(output):
    """The range that each linear's NVFP4 input scale covers, by its name."""
    scales = {name: each for name, each in read_tensors(output / "hf").items() if name.endswith("input_global_scale")}
    return {name.rpartition(".")[0]: 6 * 448 / float(scale) for name, scale in scales.items()}


@pytest.mark.parametrize("headroom", [2, 16384])
def test_the_range_is_that_of_modelopts_calibrator(headroom):
    from modelopt.torch.quantization.calib import NVFP4ActHeadroomCalibrator

    torch.manual_seed(0)
    rows = torch.randn(4000, 64) * torch.empty(4000, 1).log_normal_(0, 1)
    rows[:500], rows[500:700], rows[-1, 0] = 0, 1e-9, 1e5
    calibrator = NVFP4ActHeadroomCalibrator(rho=headroom)
    calibrator.collect(rows)
    histogram = torch.bincount(histogram_bins(rows).flatten(), minlength=HISTOGRAM_BINS)
    assert range_with_headroom(histogram, headroom) == pytest.approx(float(calibrator.compute_amax()), rel=1e-5)
    assert range_with_headroom(histogram_bins(rows[:9]).flatten().bincount(minlength=HISTOGRAM_BINS), headroom) == 0


@pytest.mark.slow
@torch.no_grad()
def test_a_run_has_modelopts_ranges_in_linears_experts_and_the_head(tmp_path):
    from modelopt.torch.quantization.calib import NVFP4ActHeadroomCalibrator

    source = save_family(tmp_path / "model", "qwen3_moe")
    job = make_job(source, tmp_path / "out", HEADROOM, "quantization.head=same", ANY_ENGINE, algorithm="nvfp4")
    run_here(job)
    model, found, inputs = load_model(source), covered(tmp_path / "out"), {}
    for name, module in model.named_modules():
        if name in found or name.endswith(".experts"):
            module.register_forward_pre_hook(lambda _, arguments, name=name: inputs.update({name: arguments}))
    model(torch.tensor(samples_of(job)))

    def theirs(rows):
        (calibrator := NVFP4ActHeadroomCalibrator()).collect(rows)
        return float(calibrator.compute_amax())

    assert "lm_head" in inputs and any(name.endswith(".experts") for name in inputs)
    for name, (rows, *routing) in inputs.items():
        if routing:
            # A layer's experts have one scale, which is the largest of theirs.
            expected = max(theirs(rows[(routing[0] == expert).any(dim=1)]) for expert in routing[0].unique())
            assert found[f"{name}.0.gate_proj"] == pytest.approx(expected, rel=1e-4), name
        else:
            assert found[name] == pytest.approx(theirs(rows), rel=1e-4), name


@pytest.mark.slow
def test_headroom_is_the_same_on_any_layout_and_with_propagate(tmp_path):
    source = save_family(tmp_path / "model", "qwen3_moe")

    def job(name, *settings):
        return make_job(source, tmp_path / name, HEADROOM, ANY_ENGINE, *settings, algorithm="nvfp4_gptq")

    run_here(job("alone"))
    layouts = {
        "tp": ["parallel.tp=2"],
        "ep": ["parallel.dp=2", "parallel.ep=2", "engine.expert_ranges=2"],
        "propagate": ["parallel.tp=2", "quantization.propagate=true"],
    }
    run_on_ranks(2, [job(name, *settings) for name, settings in layouts.items()], tmp_path)
    for name in layouts:
        assert covered(tmp_path / name) == covered(tmp_path / "alone"), name


@pytest.mark.parametrize("method", ["round", "awq"])
def test_a_given_range_is_every_inputs(method, tmp_path):
    settings = "quantization.algorithm=null", "quantization.scheme=nvfp4", f"quantization.method={method}"
    source = save_family(tmp_path / "model", "qwen3_moe")
    run_here(make_job(source, tmp_path / "out", *settings, "quantization.input_range=2688", ANY_ENGINE))
    assert {*covered(tmp_path / "out").values()} == {2688}


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("nvfp4", [HEADROOM, "quantization.input_range=100"], "both set the scale"),
        ("fp8", [HEADROOM], "input_headroom has no effect on fp8"),
        ("fp8_dynamic", ["quantization.input_range=100"], "input_range has no effect on fp8_dynamic"),
    ],
)
def test_a_setting_without_effect_is_refused(algorithm, settings, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        make_plan(make_job(save_model(tmp_path / "model"), tmp_path / "out", *settings, algorithm=algorithm))
