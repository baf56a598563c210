"""Every job measures its result, and publishes none that is ruined."""

import json

import pytest
import torch
import transformers

from quantrun import load
from quantrun.data.held_out import EVALUATED_TOKENS
from quantrun.errors import AccuracyMissed, Refusal
from quantrun.export.command import export_later
from quantrun.plan.forecast import forecast, this_machine
from quantrun.plan.plan import make_plan
from tests.support.accuracy import assert_same_figures, held_out_tokens, independent_figures
from tests.support.data import TEXTS, as_lines
from tests.support.encoders import save_encoder
from tests.support.families import noise, save_family
from tests.support.jobs import errors, fail, make_job, quantrun, read_report, run_here
from tests.support.models import edit_config, edit_tensors, load_model, save_model, tokenizer
from tests.support.other_decoders import load_decoder, save_decoder

DEFAULT = "evaluation.enabled=null"
_MARIAN = {"layers": 1, "attention_heads": 2, "ffn_dim": 64}


def origins(report):
    return {source["source"]: source["tokens"] for source in report["evaluation"]["sources"]}


@pytest.mark.slow
def test_a_job_without_data_is_measured_on_the_shipped_text(saved_model, tmp_path):
    job = make_job(saved_model(), tmp_path, DEFAULT, algorithm="int4", data="absent.txt")
    assert forecast(make_plan(job), this_machine("cpu")).proposal.seconds["evaluate"] > 0
    report, samples = run_here(job), held_out_tokens(tmp_path)
    assert origins(report) == {"quantrun's own text": EVALUATED_TOKENS}
    assert tokenizer().decode(samples[0]).startswith("<s>The ferry leaves")
    expected = independent_figures(load_model(saved_model()), load_model(tmp_path / "hf"), samples)
    assert_same_figures(report["evaluation"]["results"]["int4"], expected)


@pytest.mark.slow
def test_the_shipped_text_is_enough_for_a_real_tokenizer():
    from quantrun.data.held_out import job_samples

    real = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    job = make_job("unused", "unused", DEFAULT)
    assert job_samples(job, 2048, real, is_calibrated=False, vocabulary=0).held_out.tokens >= EVALUATED_TOKENS


@pytest.mark.slow
def test_short_records_are_held_out_until_they_have_enough_tokens(saved_model, tmp_path):
    (data := tmp_path / "data.jsonl").write_text(as_lines({"text": f"{n}: {TEXTS[n % 40]}"} for n in range(400)))
    report = run_here(make_job(saved_model(), tmp_path / "out", DEFAULT, algorithm="fp8", data=data))
    assert (
        EVALUATED_TOKENS <= origins(report)["held-out data"] == report["evaluation"]["tokens"] < EVALUATED_TOKENS + 64
    )


@pytest.mark.slow
def test_the_shipped_text_makes_up_for_data_that_runs_out(saved_model, tmp_path):
    (data := tmp_path / "data.jsonl").write_text(as_lines({"text": text} for text in TEXTS[:12]))
    report = run_here(make_job(saved_model(), tmp_path / "out", DEFAULT, algorithm="fp8", data=data))
    assert list(origins(report)) == ["held-out data", "quantrun's own text"] and report["data"]["samples"] == 10
    assert report["evaluation"]["tokens"] >= EVALUATED_TOKENS


@pytest.mark.parametrize(("algorithm", "origin"), [("int4", "random token ids"), ("fp8", "calibration samples")])
@pytest.mark.slow_after_first
def test_a_model_without_a_tokenizer_is_measured_too(algorithm, origin, tmp_path):
    model = save_model(tmp_path / "model", "mistral")
    for file in [*model.glob("tokenizer*"), *model.glob("chat_template*")]:
        file.unlink()
    (data := tmp_path / "ids.jsonl").write_text(as_lines({"input_ids": [*range(n, n + 30)]} for n in range(10)))
    report = run_here(make_job(model, tmp_path / "out", DEFAULT, algorithm=algorithm, data=data))
    assert list(origins(report)) == [origin] and report["evaluation"]["results"][algorithm]["kl"] > 0


def test_too_little_of_the_users_own_is_refused(saved_model, tmp_path):
    (few := tmp_path / "few.txt").write_text("Only a line.")
    job = make_job(saved_model(), tmp_path / "out", DEFAULT, f"evaluation.source={few}")
    fail(job, Refusal, r"few.txt gives only \d+ tokens to evaluate on")
    fail(make_job(saved_model(), tmp_path / "out", data=few), Refusal, r"few.txt gives only \d+ tokens to calibrate on")


def test_without_the_evaluation_the_report_and_the_card_say_so(saved_model, tmp_path):
    report = run_here(make_job(saved_model(), tmp_path, algorithm="int4"))
    assert report["evaluation"] is None and "not measured" in " ".join(report["notes"])
    assert all("not measured" in (tmp_path / name).read_text() for name in ("report.html", "hf/README.md"))


@pytest.fixture(scope="module")
def fragile(tmp_path_factory):
    """A few large weights leave nothing of the others at 4 bits."""
    model = save_model(tmp_path_factory.mktemp("fragile"), "mistral", initializer_range=0.2, num_hidden_layers=2)
    edit_tensors(model, lambda tensors: [w[:, ::32].mul_(12) for name, w in tensors.items() if "proj" in name])
    return model


@pytest.mark.slow
def test_a_ruined_result_is_published_only_when_it_is_accepted(fragile, tmp_path):
    flags = "run", "--model", fragile, "--algorithm=int4", "--output", tmp_path
    result = quantrun(*flags)
    assert result.returncode == 1 and not (tmp_path / "hf").exists()
    assert "int4 misses the default limit of 0.5 on KL: KL" in (message := errors(result.stderr)[0])
    assert "Try more bits" in message and "--accept" in message
    assert quantrun(*flags, "--accept").returncode == 0
    assert read_report(tmp_path)["ranks"][0]["groups_solved"] == 0
    assert "Published although it misses | the default limit" in (tmp_path / "hf" / "README.md").read_text()


def test_only_a_limit_on_kl_replaces_the_default(fragile, tmp_path):
    def job(setting):
        return make_job(fragile, tmp_path, DEFAULT, "evaluation.samples=4", setting, algorithm="int4")

    fail(job("evaluation.max_perplexity_increase=900%"), AccuracyMissed, "the default limit")
    assert run_here(job("evaluation.max_kl=50"))["checkpoints"]


def test_a_report_from_before_the_default_limit_is_held_to_it(fragile, tmp_path):
    settings = DEFAULT, "evaluation.samples=4", "output.export=false"
    fail(make_job(fragile, tmp_path, *settings, algorithm="int4"), AccuracyMissed, "the default limit")
    report = json.loads((draft := tmp_path / "work" / "report.json").read_text())
    report["evaluation"]["results"]["int4"]["misses"] = []
    draft.write_text(json.dumps(report))
    with pytest.raises(AccuracyMissed, match="the default limit"):
        export_later(tmp_path, {})


@pytest.mark.parametrize("setting", ["model.dtype=float16", "output.formats=trtllm"])
def test_what_overflows_in_the_checkpoints_dtype_fails_and_cannot_be_accepted(setting, model, tmp_path):
    """Every weight fits float16, and the product of an MLP does not."""
    mlp = [f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up")]
    edit_tensors(model, lambda tensors: [tensors[name].mul_(3000) for name in mlp])
    settings = DEFAULT, "evaluation.samples=2", "evaluation.accept=true"
    assert run_here(make_job(model, tmp_path / "wide", *settings, algorithm="no_quant"))["checkpoints"]
    job = make_job(model, tmp_path / "out", *settings, setting, algorithm="no_quant")
    fail(job, AccuracyMissed, "NaN or infinite values in float16. float16 overflows easily: pass --dtype bfloat16")
    with pytest.raises(AccuracyMissed, match="NaN"):
        export_later(tmp_path / "out", {"evaluation.accept": True})


def test_a_later_export_does_not_cast_to_a_dtype_that_was_not_measured(saved_model, tmp_path):
    run_here(make_job(saved_model(), tmp_path, DEFAULT, "evaluation.samples=2", algorithm="fp8"))
    with pytest.raises(Refusal, match="measured in float32, and a trtllm checkpoint is cast to float16"):
        export_later(tmp_path, {"output.formats": "trtllm"})
    assert export_later(tmp_path, {"output.formats": "trtllm", "evaluation.accept": True})[0].casts


def test_a_mix_with_a_small_part_can_be_evaluated_on(saved_model, tmp_path):
    job = make_job(saved_model(), tmp_path, DEFAULT, "evaluation.max_kl=1", "data.samples=64", algorithm="int4")
    mix = [{"source": job.data.source, "weight": weight} for weight in (39, 1)]
    assert run_here(job.changed(data={"source": None, "mix": mix}))["evaluation"]["samples"] >= 40


@pytest.mark.slow
def test_a_bfloat16_model_is_measured_as_transformers_runs_it(tmp_path):
    model = save_model(tmp_path / "model", dtype=torch.bfloat16)
    report = run_here(make_job(model, tmp_path / "out", DEFAULT, algorithm="int8_weight,no_quant"))
    results = report["evaluation"]["results"]
    assert report["evaluation"]["dtype"] == "bfloat16" and results["no_quant"]["kl"] == 0
    expected = independent_figures(
        load(model), load(tmp_path / "out/int8_weight/hf"), held_out_tokens(tmp_path / "out")
    )
    assert_same_figures(results["int8_weight"], expected, tolerance=0.1)


def test_layers_that_hand_on_float32_are_measured_whole(tmp_path):
    model = save_decoder(tmp_path / "model", "mamba")
    settings = DEFAULT, "evaluation.samples=4", "model.dtype=bfloat16", "quantization.ignore=*.dt_proj"
    report = run_here(make_job(model, tmp_path / "out", *settings, algorithm="fp8_dynamic"))
    models = load_decoder(model).bfloat16(), load(tmp_path / "out/hf")
    expected = independent_figures(*models, held_out_tokens(tmp_path / "out"))
    assert report["evaluation"]["results"]["fp8_dynamic"]["kl"] == pytest.approx(expected["kl"], rel=0.2)


@torch.no_grad()
@pytest.mark.slow
def test_an_encoder_decoder_is_measured_whole(tmp_path):
    model = save_encoder(tmp_path / "model", "BartForConditionalGeneration")
    report = run_here(make_job(model, tmp_path / "out", DEFAULT, "data.seq_len=32", algorithm="int8_dynamic"))
    models, divergences = (load(model), load(tmp_path / "out/hf")), []
    for ids in map(torch.tensor, held_out_tokens(tmp_path / "out")):
        expected, got = (loaded(ids[None], labels=ids[None]).logits[0].log_softmax(-1) for loaded in models)
        divergences += (expected.exp() * (expected - got)).sum(-1).tolist()
    assert len(divergences) >= EVALUATED_TOKENS
    kl = sum(divergences) / len(divergences)
    assert report["evaluation"]["results"]["int8_dynamic"]["kl"] == pytest.approx(kl, rel=0.05)


@pytest.mark.parametrize(
    ("variant", "setting"), [("llama", {"is_causal": False}), ("mistral", {"is_causal": False, "sliding_window": None})]
)
def test_a_decoder_that_looks_ahead_gets_no_padding(variant, setting, ragged_data, tmp_path):
    edit_config(model := save_model(tmp_path / "model", variant), **setting)
    scales = {}
    for size in (1, 4):
        job = make_job(model, tmp_path / f"{size}", f"data.batch_size={size}", algorithm="fp8", data=ragged_data)
        scales[size] = [layer["input_max"] for layer in run_here(job)["layers"]]
    assert scales[4] == pytest.approx(scales[1], rel=1e-4)


def test_the_stages_follow_a_setting_that_quantrun_does_not_know(model, tmp_path, monkeypatch):
    """As if a release of transformers gave Llama a factor on its logits."""
    forward = transformers.LlamaForCausalLM.forward

    def scaled(self, **inputs):
        output = forward(self, **inputs)
        output.logits *= getattr(self.config, "logit_factor", 1)
        return output

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", scaled)
    edit_config(model, logit_factor=0.5)
    report = run_here(make_job(model, tmp_path / "out", "evaluation.enabled=yes", "evaluation.samples=4"))
    models = load_model(model), load_model(tmp_path / "out/hf")
    expected = independent_figures(*models, held_out_tokens(tmp_path / "out"))
    assert_same_figures(report["evaluation"]["results"]["int4_gptq"], expected)


def test_a_translation_model_whose_positions_are_computed(tmp_path):
    sizes = {f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _MARIAN.items()}
    config = transformers.MarianConfig(vocab_size=384, d_model=64, pad_token_id=1, decoder_start_token_id=1, **sizes)
    transformers.MarianMTModel(config).save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    job = make_job(tmp_path / "model", tmp_path / "out", DEFAULT, "evaluation.samples=2", algorithm="fp8_dynamic")
    assert 0 < run_here(job)["evaluation"]["results"]["fp8_dynamic"]["kl"] < 0.01


@pytest.mark.slow
def test_an_images_tokens_do_not_count_as_measured(tmp_path):
    model, data = save_family(tmp_path / "model", "qwen2_5_vl"), tmp_path / "photos"
    data.mkdir()
    for number in range(24):
        noise(448, 448, number).save(data / f"{number}.png")
    job = make_job(model, tmp_path / "out", DEFAULT, "data.samples=2", "data.seq_len=500", algorithm="fp8", data=data)
    report = run_here(job)
    assert report["evaluation"]["results"]["fp8"]["positions"] >= EVALUATED_TOKENS and len(origins(report)) == 2
