"""Mixtral and Llama 4 through the `nemo` format and back."""

import json
import shutil
from functools import cache

import pytest
import torch

from quantrun.errors import Refusal
from quantrun.formats.verify.checkpoint import verify_checkpoint
from quantrun.plan.plan import make_plan
from tests.formats.nemo.test_reading import edit_graph
from tests.support.exports import journalled, source_of
from tests.support.families import load_family, save_data, save_family
from tests.support.jobs import make_job, run_here
from tests.support.models import edit_config, edit_tensors, read_tensors
from tests.support.served import logit_distance

NEMO = "output.formats=nemo"
MIXTURES = "mixtral", "llama4_text", "llama4"
DECODER = "<root>.model.config.language_transformer_config"


@pytest.fixture(scope="module")
def in_nemo(tmp_path_factory):
    @cache
    def convert(family):
        scratch = tmp_path_factory.mktemp(family)
        model = save_family(scratch / "model", family)
        run_here(make_job(model, scratch / "out", NEMO, algorithm="no_quant"))
        return model, scratch / "out" / "nemo"

    return convert


@pytest.mark.parametrize("family", MIXTURES)
@pytest.mark.slow_after_first
def test_the_way_there_and_back_changes_nothing(family, in_nemo, tmp_path):
    model, checkpoint = in_nemo(family)
    run_here(make_job(checkpoint, tmp_path, algorithm="no_quant"))
    torch.testing.assert_close(read_tensors(tmp_path / "hf"), read_tensors(model), rtol=0, atol=0)
    original, back = load_family(model), load_family(tmp_path / "hf")
    # NeMo has no setting for the length at which Llama 4's attention grows sharper.
    for module in original.modules():
        module.floor_scale = 8192
    assert logit_distance(back, original) < 1e-6


@pytest.mark.slow
def test_a_nemo_source_with_its_processor_is_calibrated_on_images_as_the_original_is(in_nemo, tmp_path):
    data, scales = save_data(tmp_path / "data", with_images=True), []
    for number, source in enumerate(in_nemo("llama4")):
        report = run_here(make_job(source, tmp_path / str(number), "data.seq_len=200", algorithm="fp8", data=data))
        assert report["data"]["images"]
        linears = journalled(tmp_path / str(number), "fp8")[0]
        scales.append([linear.input_scale for name, linear in linears.items() if ".layers.0." in name])
    assert scales[0] == scales[1]


def test_verification_finds_another_tower_or_expert(in_nemo, tmp_path):
    model, checkpoint = in_nemo("llama4")
    for name in ("vision_model.class_embedding", "language_model.model.layers.2.feed_forward.experts.down_proj"):
        other = shutil.copytree(model, tmp_path / name)
        edit_tensors(other, lambda tensors, name=name: tensors.update({name: tensors[name].flip(0)}))
        assert name.removesuffix("down_proj") in str(verify_checkpoint(checkpoint, source_of(other)).faults)


@pytest.mark.parametrize(
    ("path", "changes", "message"),
    [
        (DECODER, {"moe_router_topk": 2}, "sets moe_router_topk to 2"),
        (DECODER, {"moe_layer_freq": 2}, "every n-th of 3 layers"),
        (DECODER, {"moe_shared_expert_intermediate_size": 64}, "shared expert of another width"),
        (DECODER, {"num_moe_experts": 4}, r"router\.weight .* calls for \[4, 128\]"),
        (DECODER.replace("language", "vision"), {"img_w": 28}, "sets img_w to 28"),
        (DECODER.replace("language", "vision"), {"num_layers": 3}, r"vision_model\.decoder\.layers\.2.* lacks"),
    ],
)
def test_a_checkpoint_that_is_no_llama_4_is_refused(path, changes, message, in_nemo, tmp_path):
    edit_graph(checkpoint := shutil.copytree(in_nemo("llama4")[1], tmp_path / "checkpoint"), path, **changes)
    with pytest.raises(Refusal, match=message):
        source_of(checkpoint)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 1}, "two experts or more"),
        ("mixtral", {"sliding_window": 8}, "no sliding window"),
        ("llama4_text", {"num_experts_per_tok": 2}, "to one expert"),
        ("llama4_text", {"no_rope_layers": [0, 1, 1]}, "every n-th layer"),
    ],
)
def test_what_nemo_cannot_hold_is_refused(family, changes, message, in_nemo, tmp_path):
    edit_config(model := shutil.copytree(in_nemo(family)[0], tmp_path / "model"), **changes)
    with pytest.raises(Refusal, match=message):
        make_plan(make_job(model, tmp_path / "out", NEMO, algorithm="fp8"))


def test_what_is_lost_of_scouts_rope_scaling_is_said(in_nemo, tmp_path):
    rope = {"factor": 16.0, "low_freq_factor": 1.0, "high_freq_factor": 1.0, "original_max_position_embeddings": 8192}
    model = shutil.copytree(in_nemo("llama4_text")[0], tmp_path / "model")
    edit_config(model, rope_parameters={**rope, "rope_type": "llama3", "rope_theta": 5e5})
    with pytest.raises(Refusal, match=r"only the factor.*--engine nemo"):
        make_plan(make_job(model, tmp_path / "a", NEMO, algorithm="no_quant"))
    report = run_here(make_job(model, tmp_path / "a", NEMO, "output.engine=nemo", algorithm="no_quant"))
    assert "only the factor" in str(report["notes"])
    assert "taken from Llama 3" in str(run_here(make_job(tmp_path / "a/nemo", tmp_path / "b", algorithm="no_quant")))
    assert json.loads((tmp_path / "b/hf/config.json").read_text())["rope_scaling"]["factor"] == 16
