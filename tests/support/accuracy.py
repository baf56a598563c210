"""The evaluation's figures, worked out from models that plain transformers has loaded."""

import json
import math

import pytest
import torch

FIGURES = ("kl", "perplexity", "source_perplexity", "top1_agreement")


def held_out_tokens(output):
    return [json.loads(line)["input_ids"] for line in (output / "work" / "held-out.jsonl").read_text().splitlines()]


@torch.no_grad()
def independent_figures(source, quantized, samples, image_token=-1):
    """`samples` are token ids, or the model's inputs."""
    divergences, agreements, losses = [], [], ([], [])
    for sample in samples:
        inputs = sample if isinstance(sample, dict) else {"input_ids": torch.tensor([sample])}
        ids = inputs["input_ids"][0]
        expected, got = (model(**inputs).logits[0].double().log_softmax(-1) for model in (source, quantized))
        is_text = torch.cat([ids[1:] != image_token, torch.tensor([True])])
        divergences += torch.nn.functional.kl_div(got, expected, log_target=True, reduction="none").sum(1)[is_text]
        agreements += (expected.argmax(1) == got.argmax(1))[is_text]
        for kept, scores in zip(losses, (got, expected), strict=True):
            kept += torch.nn.functional.nll_loss(scores[:-1], ids[1:], reduction="none")[is_text[:-1]]
    kl, agreement, *means = (
        float(torch.stack(values).double().mean()) for values in (divergences, agreements, *losses)
    )
    return dict(zip(FIGURES, (kl, *map(math.exp, means), agreement), strict=True))


def assert_same_figures(result, expected, tolerance=0.02):
    assert all(result[key] == pytest.approx(expected[key], rel=tolerance) for key in FIGURES), (result, expected)
