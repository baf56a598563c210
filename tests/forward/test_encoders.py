"""Encoders and encoder-decoder models against plain transformers, and the torchao format against torchao."""

from unittest import mock

import pytest
import torch
import transformers

import quantrun
from quantrun.api.load import TorchaoLinear
from quantrun.errors import Refusal
from quantrun.formats.verify.checkpoint import verify_checkpoint
from tests.support.accuracy import held_out_tokens, independent_figures
from tests.support.data import as_lines
from tests.support.encoders import SENTENCES, encoder_tokenizer, save_encoder
from tests.support.exports import export, journalled, source_of
from tests.support.jobs import ANY_ENGINE, fail, make_job, read_report, run_here, run_on_ranks
from tests.support.models import edit_config, edit_tensors
from tests.support.served import TOKENS, distance

ALGORITHMS = "int8", "int8_dynamic", "int8_weight"
HEADS = [
    "BertForSequenceClassification",
    "BertForMaskedLM",
    "BertForMultipleChoice",
    "BertModel",
    "DistilBertForQuestionAnswering",
    "RobertaForTokenClassification",
]
EVALUATING = "evaluation.enabled=null", "evaluation.samples=8"


@pytest.fixture(scope="module")
def sentences(tmp_path_factory):
    (file := tmp_path_factory.mktemp("sentences") / "data.jsonl").write_text(
        as_lines([{"text": sentence} for sentence in SENTENCES])
    )
    return file


@torch.no_grad()
def outputs(model, samples):
    def of(ids):
        result = model(torch.tensor([[ids]] if "Choice" in type(model).__name__ else [ids]))
        return torch.cat(result[:2]).flatten() if "start_logits" in result else result[0].flatten()

    return torch.cat(list(map(of, samples)))


def on_both_kernels(folder):
    """oneDNN's and torchao's, whichever this CPU would get."""
    for lacks in (True, False):
        with mock.patch("quantrun.api.load.lacks_int8_instructions", return_value=lacks):
            model = quantrun.load(folder)
        yield model


@torch.no_grad()
def assert_same_linears(model, expected):
    linears = {name: module for name, module in model.named_modules() if isinstance(module, TorchaoLinear)}
    assert len(linears) == 18
    for name, linear in linears.items():
        inputs = torch.randn(1, 64, linear.weight.shape[1], generator=torch.Generator().manual_seed(0))
        assert distance(linear(inputs), expected.get_submodule(name)(inputs)) < 2e-3


@pytest.mark.parametrize("head", HEADS)
@pytest.mark.slow
def test_each_head_in_both_formats(head, sentences, tmp_path):
    model, output = save_encoder(tmp_path / "model", head), tmp_path / "out"
    job = make_job(
        model, output, *EVALUATING, "output.formats=hf,torchao", algorithm=",".join(ALGORITHMS), data=sentences
    )
    report, samples = run_here(job), held_out_tokens(output)
    assert all((ids[0], ids[-1]) == (0, 2) for ids in samples) and len(report["layers"]) == 3 * 18
    original = outputs(quantrun.load(model), samples)
    for algorithm in ALGORITHMS:
        expected = outputs(plain := quantrun.load(output / algorithm / "hf"), samples)
        error, result = distance(expected, original), report["evaluation"]["results"][algorithm]
        assert 1e-4 < error < 0.15
        onednn, torchao = on_both_kernels(output / algorithm / "torchao")
        assert_same_linears(torchao, plain)
        # A dynamic scale puts a token's extreme exactly between two codes, and torchao may take the other one.
        # That changes all later layers, so its whole model is comparable only with static scales.
        for loaded in [onednn] if algorithm == "int8_dynamic" else [onednn, torchao]:
            assert distance(outputs(loaded, samples), expected) < 0.6 * error
        if result["kl"] is None:
            assert result["output_error"] == pytest.approx(error, rel=0.1)
        assert (result["kl"] is None) == (head in ("BertForMultipleChoice", "BertModel")) and not result["perplexity"]


@torch.no_grad()
@pytest.mark.slow
def test_kl_over_classes_is_that_of_transformers_on_any_layout(sentences, tmp_path):
    model = save_encoder(tmp_path / "model", "RobertaForTokenClassification", num_labels=5)
    job = make_job(model, tmp_path / "out", *EVALUATING, "parallel.pp=2", algorithm="int4_gptq", data=sentences)
    run_on_ranks(2, [job], tmp_path)
    samples = held_out_tokens(tmp_path / "out")
    source, got = (
        outputs(quantrun.load(folder), samples).view(-1, 5).log_softmax(1) for folder in (model, tmp_path / "out/hf")
    )
    kl = torch.nn.functional.kl_div(got, source, log_target=True, reduction="batchmean")
    assert read_report(tmp_path / "out")["evaluation"]["results"]["int4_gptq"]["kl"] == pytest.approx(
        float(kl), rel=1e-3
    )


@torch.no_grad()
def test_static_scales_are_those_of_unpadded_pairs_with_their_token_types(tmp_path):
    model = save_encoder(tmp_path / "model", "BertForSequenceClassification")
    pairs = [
        encoder_tokenizer()(a[:30], b[:50], return_token_type_ids=True)
        for a, b in zip(SENTENCES[:10], SENTENCES[10:], strict=False)
    ]
    (tmp_path / "pairs.jsonl").write_text(as_lines([{"input_ids": pair["input_ids"]} for pair in pairs]))
    run_here(make_job(model, tmp_path / "out", algorithm="int8", data=tmp_path / "pairs.jsonl"))
    linears, plain, largest = journalled(tmp_path / "out", "int8", "bert.encoder.layer")[0], quantrun.load(model), {}
    for name in linears:
        largest[name] = []
        plain.get_submodule(name).register_forward_pre_hook(
            lambda _, x, maxima=largest[name]: maxima.append(x[0].abs().max())
        )
    for pair in pairs:
        plain(**{name: torch.tensor([values]) for name, values in pair.items()})
    assert all(
        float(linear.input_scale) == pytest.approx(float(max(largest[name])) / 127, rel=1e-4)
        for name, linear in linears.items()
    )


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_torchao_runs_its_own_tensors_as_we_do(algorithm, saved_model, tmp_path, monkeypatch):
    from torchao.quantization import Int8Tensor

    settings = "output.formats=torchao", "output.shard_size=100kB", "quantization.ignore=*.1.mlp"
    (entry,) = run_here(make_job(saved_model(), tmp_path, *settings, algorithm=algorithm))["checkpoints"]
    loaded = {}
    for lacks in (True, False):
        monkeypatch.setattr("quantrun.api.load.lacks_int8_instructions", lambda lacks=lacks: lacks)
        loaded[lacks] = quantrun.load(tmp_path / "torchao")
    if "transformers" in entry["engines"]:
        loaded[False] = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "torchao")
    assert isinstance(loaded[False].model.layers[0].mlp.up_proj.weight, Int8Tensor)
    original, expected, *got = (
        outputs(model, TOKENS.tolist())
        for model in (quantrun.load(saved_model()), quantrun.load(export(tmp_path, "hf")), *loaded.values())
    )
    # In a whole model, one activation that is rounded the other way changes all later ones.
    assert all(distance(output, original) == pytest.approx(distance(expected, original), rel=0.15) for output in got)
    inputs = torch.linspace(-1, 2, 2 * 5 * 64).view(2, 5, 64)
    assert distance(*(model.model.layers[0].mlp.up_proj(inputs).detach() for model in loaded.values())) < 1e-3
    monkeypatch.setattr("quantrun.api.load.lacks_int8_instructions", lambda: True)
    reduced = outputs(quantrun.load(tmp_path / "torchao", reduce_range=True), TOKENS.tolist())
    assert distance(reduced, original) < 3 * distance(expected, original)


@pytest.mark.slow
def test_torchao_alone_scales_down_an_encoders_outliers(sentences, tmp_path, monkeypatch):
    def add_outlier(tensors):
        for layer in range(3):
            tensors[f"bert.encoder.layer.{layer}.intermediate.dense.bias"][5] = 200
            tensors[f"bert.encoder.layer.{layer}.output.dense.weight"][:, 5] /= 200

    edit_tensors(model := save_encoder(tmp_path / "model", "BertForMaskedLM"), add_outlier)
    plain, capped = (
        run_here(
            make_job(
                model,
                tmp_path / format_name,
                *EVALUATING,
                f"output.formats={format_name}",
                algorithm="int8",
                data=sentences,
            )
        )
        for format_name in ("hf", "torchao")
    )
    assert "--format torchao alone" in plain["warnings"][0] and not capped["warnings"]
    kl = capped["evaluation"]["results"]["int8"]["kl"]
    assert kl < plain["evaluation"]["results"]["int8"]["kl"] / 10
    for lacks in (True, False):
        monkeypatch.setattr("quantrun.api.load.lacks_int8_instructions", lambda lacks=lacks: lacks)
        models = quantrun.load(model), quantrun.load(tmp_path / "torchao" / "torchao")
        assert independent_figures(*models, held_out_tokens(tmp_path / "torchao"))["kl"] == pytest.approx(kl, rel=0.02)
    with pytest.raises(Refusal, match="no place for the vectors"):
        export(tmp_path / "torchao", "hf")


def test_verification_reads_torchao(saved_model, tmp_path):
    run_here(make_job(saved_model(), tmp_path, "output.formats=torchao", algorithm="int8"))
    file = tmp_path / "torchao" / "model.safetensors"
    assert not verify_checkpoint(file.parent, source_of(saved_model())).faults
    file.write_bytes(file.read_bytes()[:-3000] + bytes(3000))
    assert "_weight_" in str(verify_checkpoint(file.parent, source_of(saved_model())).faults[0])


def test_old_names_of_norms(sentences, tmp_path):
    def rename(tensors):
        for name in [name for name in tensors if "LayerNorm" in name]:
            tensors[name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")] = tensors.pop(name)

    edit_tensors(model := save_encoder(tmp_path / "model", "BertForMaskedLM"), rename)
    run_here(make_job(model, tmp_path / "out", "output.formats=hf,torchao", algorithm="int8", data=sentences))
    original, *got = (
        outputs(quantrun.load(folder), TOKENS.tolist())
        for folder in (model, tmp_path / "out/hf", tmp_path / "out/torchao")
    )
    assert all(1e-4 < distance(output, original) < 0.1 for output in got)


@pytest.mark.parametrize("kind", ["T5ForConditionalGeneration", "BartForConditionalGeneration"])
@torch.no_grad()
@pytest.mark.slow_after_first
def test_an_encoder_decoder_takes_what_needs_no_data(kind, tmp_path):
    model = save_encoder(tmp_path / "model", kind)
    fail(
        make_job(model, tmp_path / "out", algorithm="int8"),
        Refusal,
        "encoder-decoder model, which cannot be calibrated",
    )
    report = run_here(make_job(model, tmp_path / "out", ANY_ENGINE, algorithm="int8_dynamic,fp8_dynamic,int4"))
    assert len(report["layers"]) == 3 * (2 * 6 + 3 * 10)
    original = quantrun.load(model)(TOKENS, decoder_input_ids=TOKENS).logits
    for name, entry in zip(report["algorithms"], report["checkpoints"], strict=True):
        if "transformers" not in entry["engines"]:
            edit_config(tmp_path / "out" / name / "hf", transformers_weights=None)
            with pytest.raises(AttributeError):
                quantrun.load(tmp_path / "out" / name / "hf")
        else:
            got = quantrun.load(tmp_path / "out" / name / "hf")(TOKENS, decoder_input_ids=TOKENS).logits
            assert 1e-4 < distance(got, original) < (0.4 if name == "int4" else 0.15), name


@pytest.mark.parametrize(
    ("head", "setting", "message"),
    [
        ("BertModel", "evaluation.max_kl=1", "has no KL"),
        ("BertForMaskedLM", "evaluation.max_perplexity_increase=1%", "no perplexity"),
        ("BertModel", "output.generate_sample=true", "a decoder alone"),
        ("RobertaModel", "data.seq_len=65", "64 positions"),
        ("T5ForConditionalGeneration", "tune.target_bits=9", "neither tuning nor quantrun eval"),
    ],
)
def test_refusals(head, setting, message, tmp_path):
    model = save_encoder(tmp_path / "model", head)
    fail(
        make_job(model, tmp_path / "out", "evaluation.enabled=null", setting, algorithm="int8_weight"), Refusal, message
    )
