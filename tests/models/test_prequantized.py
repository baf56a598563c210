"""Sources that are released with quantized weights, against transformers' own dequantizing of them."""

import json
from functools import cache

import pytest
import torch
import transformers

import quantrun
from benchmarks.census.oracle import without_rounded_inputs
from quantrun.errors import Refusal
from quantrun.plan.plan import make_plan
from tests.support.current_types import load_current, save_current
from tests.support.jobs import make_job, run_here, run_on_ranks
from tests.support.marks import quick_only
from tests.support.models import edit_config, edit_tensors, read_tensors
from tests.support.prequantized import FP8, RELEASES, in_block_fp8
from tests.support.served import distance, logit_distance

each_release = pytest.mark.parametrize("model_type", quick_only(RELEASES, ["minimax_m2"]))


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    @cache
    def save(model_type):
        # transformers dequantizes no block that the edge of a matrix cuts short.
        sizes = {"qk_rope_head_dim": 32, "head_dim": 32} if model_type == "deepseek_v3" else {}
        folder, (quantize, settings) = tmp_path_factory.mktemp(model_type), RELEASES[model_type]
        edit_tensors(save_current(folder, model_type, **sizes), quantize)
        edit_config(folder, quantization_config=settings)
        return folder

    return save


def dequantized_by_transformers(folder):
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    kind = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}.get(settings["quant_method"])
    # It expands MXFP4 to bfloat16, whatever dtype is asked for.
    return load_current(folder, quantization_config=kind(dequantize=True)).float() if kind else load_current(folder)


@each_release
def test_the_weights_expand_as_in_transformers(model_type, released, tmp_path):
    report = run_here(make_job(released(model_type), tmp_path, algorithm="no_quant"))
    assert "is expanded as it is read" in " ".join(report["notes"])
    assert logit_distance(load_current(tmp_path / "hf"), dequantized_by_transformers(released(model_type))) < 1e-5


@each_release
@pytest.mark.slow
def test_tp_ranks_read_their_slices_of_it(model_type, released, tmp_path):
    run_here(make_job(released(model_type), tmp_path / "expanded", algorithm="no_quant"))
    settings = "output.engine=quantrun", "data.samples=4"
    run_here(make_job(tmp_path / "expanded/hf", tmp_path / "alone", *settings, algorithm="fp8"))
    job = make_job(released(model_type), tmp_path / "split", *settings, "parallel.tp=2", algorithm="fp8")
    run_on_ranks(2, [job], tmp_path)
    got, expected = (read_tensors(tmp_path / name / "hf") for name in ("split", "alone"))
    assert got.keys() == expected.keys()
    assert max(distance(got[name].float(), tensor.float()) for name, tensor in expected.items()) < 1e-4


@pytest.mark.parametrize("model_type", quick_only(["minimax_m2", "deepseek_v3", "deepseek_v4"], ["minimax_m2"]))
def test_all_but_the_routed_experts_can_stay_in_the_sources_fp8(model_type, released, tmp_path):
    settings = "quantization.non_experts=source", "output.engine=quantrun", "evaluation.enabled=yes"
    report = run_here(make_job(released(model_type), tmp_path, *settings, "evaluation.samples=2", algorithm="nvfp4"))
    source, stored = read_tensors(released(model_type)), read_tensors(tmp_path / "hf")
    kept = [name for name, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn and name.endswith("weight")]
    assert len(kept) >= 4 * 4 and not any(".experts." in name for name in kept)
    for name in kept:
        scale = source.get(f"{name}_scale_inv", source.get(name.replace(".weight", ".scale")))
        assert stored[name].float().equal(source[name].float()) and stored[f"{name}_scale"].equal(scale.float())
    assert all(".experts." in name for name in stored if name.endswith("weight_packed"))
    without_rounded_inputs(reloaded := quantrun.load(tmp_path / "hf"))
    assert 0 < logit_distance(reloaded, dequantized_by_transformers(released(model_type))) < 0.3
    assert report["checkpoints"][0]["verification"]


def test_one_setting_gives_all_but_the_routed_experts_another_algorithm(tmp_path):
    model = save_current(tmp_path / "model", "glm4_moe")
    settings = "quantization.non_experts=fp8_dynamic", "output.engine=vllm"
    plan = make_plan(make_job(model, tmp_path / "out", *settings, algorithm="nvfp4"))
    schemes = {(group.group.startswith("expert"), r.scheme.name) for group, r in plan.candidates[0].recipes.items()}
    assert schemes == {(True, "nvfp4"), (False, "fp8_dynamic")}


@pytest.mark.parametrize(("model_type", "algorithm"), [("kimi_k25", "int4"), ("minimax_m2", "block_fp8")])
@pytest.mark.slow_after_first
def test_a_checkpoint_of_quantruns_is_no_source(model_type, algorithm, tmp_path):
    """Not even one in the form of its type's release."""
    settings = "quantization.non_experts=no_quant", "quantization.group_size=32", "output.engine=quantrun"
    run_here(make_job(save_current(tmp_path / "model", model_type), tmp_path / "out", *settings, algorithm=algorithm))
    with pytest.raises(Refusal, match="already quantized"):
        make_plan(make_job(tmp_path / "out/hf", tmp_path / "again"))


def test_codes_without_their_scales_are_refused(tmp_path):
    edit_tensors(model := save_current(tmp_path / "model", "minimax_m2"), in_block_fp8)
    edit_config(model, quantization_config=FP8)
    edit_tensors(model, lambda tensors: tensors.pop("model.layers.1.self_attn.o_proj.weight_scale_inv"))
    with pytest.raises(Refusal, match=r"o_proj\.weight in .* is FP8, and lacks .*weight_scale_inv of \[4, 4\]"):
        make_plan(make_job(model, tmp_path / "out"))
