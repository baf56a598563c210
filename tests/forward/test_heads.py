"""Decoders with other heads than a language model's, against plain transformers."""

import pytest
import torch
import transformers

from tests.support.accuracy import held_out_tokens
from tests.support.jobs import make_job, read_report, run_on_ranks
from tests.support.marks import quick_only
from tests.support.models import build_model, edit_config, randomized, tokenizer

# Each with its class, its config's settings, and whether its output is a choice among classes.
HEADS = {
    "base": ("Qwen3Model", {}, False),
    "embedding": ("Qwen3Model", {"tie_word_embeddings": True}, False),
    "reward": ("Qwen3ForSequenceClassification", {"num_labels": 1}, False),
    "classification": ("Qwen3ForSequenceClassification", {"num_labels": 3}, True),
    "tagging": ("Qwen3ForTokenClassification", {"num_labels": 5}, True),
}


@pytest.mark.parametrize("head", quick_only(HEADS, ["reward"]))
@torch.no_grad()
def test_it_is_calibrated_and_measured_by_what_its_head_gives(head, ragged_data, tmp_path):
    name, settings, has_classes = HEADS[head]
    kind, model, out = getattr(transformers, name), tmp_path / "model", tmp_path / "out"
    randomized(kind(build_model("qwen3", pad_token_id=1, **settings).config)).save_pretrained(model)
    tokenizer().save_pretrained(model)
    if head == "embedding":
        edit_config(model, architectures=["Qwen3ForCausalLM"])
    evaluated = "evaluation.enabled=yes", "evaluation.samples=3", "evaluation.accept=yes", "data.samples=6"
    run_on_ranks(2, [make_job(model, out, "parallel.pp=2", *evaluated, data=ragged_data)], tmp_path)

    outputs = []
    for folder in (model, out / "hf"):
        loaded, info = kind.from_pretrained(folder, output_loading_info=True)
        assert not any(info.values())
        outputs.append(torch.cat([loaded(torch.tensor([ids]))[0].flatten(0, -2) for ids in held_out_tokens(out)]))
    (source, quantized), result = outputs, read_report(out)["evaluation"]["results"]["int4_gptq"]
    if has_classes:
        scores = source.log_softmax(1), quantized.log_softmax(1)
        assert result["kl"] == pytest.approx(float((scores[0].exp() * (scores[0] - scores[1])).sum(1).mean()), rel=0.01)
    else:
        assert result["output_error"] == pytest.approx(float((quantized - source).norm() / source.norm()), rel=0.01)
    assert result["perplexity"] is None and not quantized.equal(source)
