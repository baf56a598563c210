"""GPT-2, whose weights are transposed, and whose norms and joined linear have biases."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import GPT2LMHeadModel

from quantrun.formats.verify.checkpoint import verify_checkpoint
from tests.formats.test_real_readers import run_reader
from tests.support.exports import journalled, source_of
from tests.support.families import as_stored, load_family, save_family
from tests.support.jobs import ANY_ENGINE, make_job, run_here
from tests.support.models import edit_config, edit_tensors
from tests.support.served import TOKENS, distance


@pytest.fixture
def gpt2(tmp_path):
    return save_family(tmp_path / "gpt2", "gpt2")


@pytest.mark.parametrize("saved_again", [False, True])
def test_unquantized_it_reloads_in_transformers(gpt2, tmp_path, saved_again):
    if saved_again:
        load_family(gpt2).save_pretrained(gpt2 := tmp_path / "again")
    run_here(make_job(gpt2, tmp_path / "out", f"model.tokenizer={tmp_path / 'gpt2'}", algorithm="no_quant"))
    assert load_family(tmp_path / "out/hf")(TOKENS).logits.equal(load_family(gpt2)(TOKENS).logits)


def test_what_transformers_is_said_to_misread_it_does(gpt2, tmp_path):
    report = run_here(make_job(gpt2, tmp_path / "out", ANY_ENGINE, algorithm="int8_sq"))
    assert any("transformers skips the scales" in note for note in report["notes"])
    edit_config(tmp_path / "out/hf", transformers_weights=None)
    assert any("mlp.c_proj is not smoothed" in note for note in report["notes"])
    _, info = GPT2LMHeadModel.from_pretrained(tmp_path / "out/hf", output_loading_info=True)
    assert "transformer.h.0.attn.c_attn.weight_scale" in info["unexpected_keys"]


@pytest.mark.parametrize(
    "name", ["h.1.ln_1.bias", "h.1.attn.c_attn.bias", "ln_f.bias", "wpe.weight", "h.1.attn.c_proj.weight"]
)
def test_verification_finds_a_changed_tensor(gpt2, tmp_path, name):
    def change(tensors):
        tensor = tensors[f"transformer.{name}"]
        tensors[f"transformer.{name}"] = tensor.T.contiguous() if "c_proj" in name else -tensor

    run_here(make_job(gpt2, tmp_path / "out", ANY_ENGINE, algorithm="int8_sq"))
    edit_tensors(tmp_path / "out/hf", change)
    assert name in str(verify_checkpoint(tmp_path / "out/hf", source_of(gpt2)).faults)


def test_verification_finds_a_changed_setting(gpt2, tmp_path):
    run_here(make_job(gpt2, tmp_path / "out", algorithm="no_quant"))
    edit_config(tmp_path / "out/hf", activation_function="relu", layer_norm_epsilon=0.5, scale_attn_weights=False)
    assert len(verify_checkpoint(tmp_path / "out/hf", source_of(gpt2)).faults) == 3


@pytest.mark.slow
def test_gptqmodel_gives_the_expected_logits(gpt2, tmp_path):
    algorithms, settings = ("int4_gptq", "int4_awq"), ("output.formats=gptq", "quantization.ignore=*.1.attn")
    run_here(make_job(gpt2, tmp_path / "out", *settings, algorithm=",".join(algorithms)))
    cases = {name: f"gptqmodel:{tmp_path / 'out' / name / 'gptq'}" for name in algorithms}
    run_reader("gptqmodel", "gptqmodel_logits.py", tmp_path / "logits", json.dumps(TOKENS.tolist()), *cases.values())
    for name, case in cases.items():
        model, (linears, tensors) = load_family(gpt2), journalled(tmp_path / "out", name, "transformer.h")
        changed = as_stored(tensors | {f"{n}.weight": linear.decode() for n, linear in linears.items()}, "gpt2", gpt2)
        assert not model.load_state_dict(changed, strict=False).unexpected_keys
        with torch.no_grad():
            # It computes in 16 bits.
            assert distance(load_file(tmp_path / "logits")[case], model(TOKENS).logits) < 0.015
