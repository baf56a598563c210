"""What only vision models have: a tower, a processor, and images that must reach every rank."""

import json
from unittest import mock

import pytest
from transformers import AutoProcessor
from transformers.models.qwen2_5_vl.modeling_qwen2_5_vl import Qwen2_5_VisionTransformerPretrainedModel as Tower

from quantrun.errors import Refusal, Stopped
from quantrun.formats.verify.checkpoint import verify_checkpoint
from quantrun.nemo import ExportConfig, QuantizationConfig, ptq
from quantrun.nemo.configs import Request
from quantrun.nemo.translation import job_of
from quantrun.plan.plan import make_plan
from quantrun.process.activity import Activity
from tests.support.exports import source_of
from tests.support.families import SEEING, noise, save_data, save_family
from tests.support.jobs import fail, make_job, read_report, run_here, weights
from tests.support.models import edit_config, edit_tensors, read_tensors
from tests.support.processors import processor


@pytest.fixture
def qwen(tmp_path):
    return save_family(tmp_path / "model", "qwen2_5_vl")


def seeing_job(model, output, *settings, algorithm="fp8"):
    data = save_data(model.parent / "data", with_images=True)
    return make_job(model, output, "data.seq_len=200", *settings, algorithm=algorithm, data=data)


def test_the_tower_runs_once_for_each_sample_in_a_run_and_a_stopped_job_continues(qwen, tmp_path):
    with mock.patch.object(Tower, "forward", autospec=True, side_effect=Tower.forward) as tower:
        run_here(seeing_job(qwen, tmp_path / "whole", "engine.window=1"))
        assert tower.call_count == 6
        job, activity = seeing_job(qwen, tmp_path / "stopped", "engine.window=1"), Activity()
        activity.on_begin = lambda: activity.current == "loading layer 2" and activity.stop.set()
        fail(job, Stopped, "2 of 3 layers", activity)
        run_here(job)
        assert tower.call_count == 3 * 6
    assert weights(tmp_path / "stopped") == weights(tmp_path / "whole")


@pytest.mark.parametrize("family", SEEING)
def test_the_tower_and_the_processor_arrive_and_are_verified(family, tmp_path):
    model = save_family(tmp_path / "model", family)
    run_here(make_job(model, tmp_path / "out", algorithm="int4"))
    folder = tmp_path / "out" / "hf"
    assert type(AutoProcessor.from_pretrained(folder)) is type(processor(family))
    name = next(name for name in sorted(read_tensors(model)) if "vis" in name and name.endswith("proj.weight"))
    assert read_tensors(folder)[name].equal(read_tensors(model)[name])

    def faults():
        return " ".join(map(str, verify_checkpoint(folder, source_of(model)).faults))

    edit_tensors(folder, lambda tensors: tensors[name].neg_())
    assert faults() == f"{name} is not the source's."
    settings = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=settings | {"ignore": ["lm_head"]})
    assert "the config's ignore list does not name it" in faults()


def test_the_flat_config_of_qwens_release_gives_the_same(qwen, tmp_path):
    run_here(seeing_job(qwen, tmp_path / "nested"))
    config = json.loads((qwen / "config.json").read_text())
    text = config.pop("text_config")
    rope = text.pop("rope_parameters")
    scaling = {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]},
    }
    (qwen / "config.json").write_text(json.dumps(text | config | scaling))
    run_here(seeing_job(qwen, tmp_path / "flat"))
    assert weights(tmp_path / "flat") == weights(tmp_path / "nested")


def test_the_defaults_are_images_at_a_length_that_holds_them(qwen, tmp_path):
    config = json.loads((qwen / "config.json").read_text())
    edit_config(qwen, text_config=config["text_config"] | {"max_position_embeddings": 4096})
    plain = make_job(qwen, tmp_path / "out", "data.source=null", "data.seq_len=null")
    for job in (plain, job_of(Request(str(qwen), ExportConfig(str(tmp_path / "out"), "hf")))):
        plan = make_plan(job, "estimate")
        assert plan.seq_len == 2048 and "Calibrating on flickr30k, as the job names no data." in plan.notes


def test_what_a_vision_model_cannot_have_is_refused(qwen, tmp_path):
    with pytest.raises(Refusal, match=r"no layout for qwen2_5_vl models\. Formats that work: hf, modelopt"):
        make_plan(make_job(qwen, tmp_path / "out", "output.formats=trtllm"))
    assert not make_plan(make_job(qwen, tmp_path / "out", "quantization.ignore=re:.*visual.*")).warnings
    next(qwen.glob("*processor_config.json")).unlink()
    fail(seeing_job(qwen, tmp_path / "out"), Refusal, "processor")


@pytest.mark.slow
def test_a_forward_loop_can_pass_images(qwen, tmp_path):
    (folder := tmp_path / "images").mkdir()
    for number in range(3):
        noise(84, 56 + 28 * number, number).save(folder / f"{number}.png")
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What does the image show?"}]}]
    text = "<s>" + processor().apply_chat_template(chat, add_generation_prompt=True)

    def loop(model):
        for number in range(3):
            image = noise(84, 56 + 28 * number, number)
            made = processor()(text=[text], images=[image], add_special_tokens=False, return_tensors="pt")
            model(made["input_ids"], None, None, images=made["pixel_values"], image_grid_thw=made["image_grid_thw"])

    ptq(qwen, ExportConfig(tmp_path / "loop", "hf"), forward_loop=loop)
    ptq(
        qwen, ExportConfig(tmp_path / "files", "hf"), quantization_config=QuantizationConfig(calibration_dataset=folder)
    )
    assert read_report(tmp_path / "loop.quantrun")["data"]["images"] == 3
    assert (tmp_path / "loop/model.safetensors").read_bytes() == (tmp_path / "files/model.safetensors").read_bytes()


def test_a_model_that_takes_images_says_that_it_needs_torchvision(tmp_path, monkeypatch):
    model, data = save_family(tmp_path / "model", "idefics3"), save_data(tmp_path / "data", with_images=True)
    monkeypatch.setattr("quantrun.models.auto.find_spec", lambda name: None)
    fail(make_job(model, tmp_path / "out", algorithm="fp8", data=data), Refusal, "need torchvision.*vision extra")
