"""A source is what its files hold: when they change under a job, and when its config says otherwise."""

import json
import os
import shutil

import pytest
import torch
from PIL import Image

from quantrun import load
from quantrun.errors import Refusal, RunFailure
from quantrun.export.command import export_later
from quantrun.process.activity import Activity
from tests.support.data import TEXT
from tests.support.families import save_data, save_family
from tests.support.jobs import fail, make_job, run_here, weights
from tests.support.models import edit_config, edit_tensors, load_model


def save_over(file):
    """With the same bytes, so that only its time shows it."""
    shutil.copyfile(file, other := file.with_name("next"))
    os.utime(other, ns=(0, file.stat().st_mtime_ns + 10**9))
    other.replace(file)


@pytest.mark.parametrize(
    ("step", "name", "change"),
    [
        ("loading layer 2", "model.safetensors", save_over),
        ("loading layer 2", "model.safetensors", lambda file: file.write_bytes(b"half written")),
        ("solving mlp.down_proj of layer 4", "model.safetensors", lambda file: file.unlink()),
        ("exporting hf", "model.safetensors", save_over),
        ("loading layer 2", "config.json", save_over),
        ("verifying hf", "tokenizer.json", save_over),
    ],
)
@pytest.mark.slow_after_first
def test_a_source_that_changes_fails_the_job_which_continues_once_it_is_back(
    step, name, change, model, reference, tmp_path
):
    job, activity = make_job(model, tmp_path / "out", "engine.window=2"), Activity()
    original = shutil.copy2(model / name, tmp_path / "original")
    activity.on_begin = lambda: activity.current == step and change(model / name)
    fail(job, RunFailure, f"the source changed while the job ran: .*{name}", activity)
    assert not (tmp_path / "out/hf").exists()
    shutil.copy2(original, model / name)
    assert run_here(job)["ranks"][0]["groups_reused"] >= 8 and weights(tmp_path / "out") == weights(reference())


def test_a_later_export_takes_a_changed_tokenizer_only_if_it_is_named(model, tmp_path):
    run_here(make_job(model, tmp_path / "out", algorithm="int4"))
    (model / "chat_template.jinja").write_text("{{ messages }}")
    with pytest.raises(Refusal, match="has changed since the job ran"):
        export_later(tmp_path / "out", {"output.formats": "gptq"})
    export_later(tmp_path / "out", {"output.formats": "gptq", "model.tokenizer": str(model)})
    assert (tmp_path / "out/gptq/chat_template.jinja").read_text() == "{{ messages }}"
    with pytest.raises(Refusal, match="was made otherwise"):
        export_later(tmp_path / "out", {"output.formats": "hf", "model.tokenizer": str(model)})


def test_data_that_changes_stops_a_run_a_resume_and_a_later_export(saved_model, tmp_path):
    (data := tmp_path / "text.txt").write_text(TEXT)
    job, activity = make_job(saved_model(), tmp_path / "out", data=tmp_path / "*.txt"), Activity()
    activity.on_begin = lambda: activity.current == "loading layer 2" and data.write_text(TEXT.upper())
    fail(job, RunFailure, "the data changed while the job ran", activity)
    assert not (tmp_path / "out/hf").exists()
    fail(job, Refusal, "the data file or the tokenizer has changed")
    data.write_text(TEXT + "\n\n")
    fail(job, Refusal, r"differs in its data \(a file of it has changed\)")
    data.write_text(TEXT)
    assert run_here(job)["ranks"][0]["groups_solved"] == 0
    data.write_text(TEXT.upper())
    with pytest.raises(Refusal, match=r"the data in .* has changed since the job ran"):
        export_later(tmp_path / "out", {"output.formats": "gptq"})
    data.rename(tmp_path / "text.old")
    assert export_later(tmp_path / "out", {"output.formats": "gptq"})


def test_an_image_that_changes_stops_a_run_and_a_later_export(tmp_path):
    model, data = save_family(tmp_path / "model", "gemma3"), save_data(tmp_path / "data", with_images=True)
    image, activity = data.parent / "1-0.png", Activity()
    original = image.read_bytes()
    job = make_job(model, tmp_path / "out", "data.seq_len=200", algorithm="fp8", data=data)
    activity.on_begin = lambda: activity.current == "loading layer 1" and Image.new("RGB", (9, 9)).save(image)
    fail(job, RunFailure, "the data changed while the job ran: .*1-0.png", activity)
    image.write_bytes(original)
    run_here(job)
    Image.new("RGB", (9, 9)).save(image)
    with pytest.raises(Refusal, match=r"1-0.png has changed since the job ran"):
        export_later(tmp_path / "out", {"output.formats": "modelopt"})


STALE = {"quant_method": "awq", "bits": 4, "group_size": 128}


def test_a_quantization_config_over_plain_tensors_is_ignored(model, tmp_path):
    run_here(make_job(model, tmp_path / "clean", algorithm="fp8,no_quant"))
    edit_config(model, quantization_config=STALE)
    report = run_here(make_job(model, tmp_path / "stale", algorithm="fp8,no_quant"))
    assert any("quantization_config" in note for note in report["notes"])
    for name in ("fp8", "no_quant"):
        clean, stale = (
            json.loads((tmp_path / run / name / "hf/config.json").read_text()) for run in ("clean", "stale")
        )
        assert clean == stale and weights(tmp_path / "clean" / name) == weights(tmp_path / "stale" / name)
    assert load(model).lm_head.weight.equal(load_model(tmp_path / "stale/no_quant/hf").lm_head.weight)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("self_attn.k_scale", torch.float32),
        ("mlp.up_proj.weight.absmax", torch.float32),
        ("mlp.up_proj.input_quantizer._amax", torch.float32),
        ("mlp.up_proj.qweight", torch.int32),
    ],
)
def test_one_that_the_tensors_bear_out_is_refused(name, dtype, model, tmp_path):
    edit_config(model, quantization_config=STALE)
    edit_tensors(model, lambda tensors: tensors.update({f"model.layers.1.{name}": torch.ones(2, dtype=dtype)}))
    fail(make_job(model, tmp_path / "out"), Refusal, "already quantized")
