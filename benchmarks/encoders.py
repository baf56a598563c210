"""A sentence classifier in int8 through the Python API: agreement with the original, and speed on this CPU."""

import random
import re
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any

import datasets
import torch
import transformers
import typer

import quantrun

_CALIBRATED, _EVALUATED, _BATCH = 256, 500, 16
_LEAST_AGREEMENT = 0.98


def encoder(
    data: Annotated[Path, typer.Option(help="Plain text, which is split into sentences.")],
    model: str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
) -> None:
    """Fails if a torchao checkpoint agrees on less than 98%."""
    found = {sentence.strip() for sentence in re.split(r"(?<=[.!?])\s+|\n", data.read_text(encoding="utf-8-sig"))}
    sentences = random.Random(0).sample(
        sorted(sentence for sentence in found if 30 < len(sentence) < 200), _CALIBRATED + _EVALUATED
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    original = transformers.AutoModelForSequenceClassification.from_pretrained(model)
    evaluated = sorted(sentences[_CALIBRATED:], key=len)
    batches = [
        tokenizer(evaluated[n : n + _BATCH], padding=True, return_tensors="pt") for n in range(0, _EVALUATED, _BATCH)
    ]
    expected, seconds = _classes(original, batches)
    print(f"original: {_EVALUATED / seconds:.1f} sentences/s, {expected.float().mean():.0%} in class 1", flush=True)
    calibration, agreements = datasets.Dataset.from_dict({"sentence": sentences[:_CALIBRATED]}), []
    with tempfile.TemporaryDirectory(prefix="quantrun-encoder-") as scratch:
        algorithms = "int8", "int8_dynamic", "int8_weight"
        result = quantrun.quantize(original, calibration, output=scratch, algorithm=algorithms, formats="torchao")
        for algorithm, folder in zip(algorithms, result.checkpoints, strict=True):
            for reduced in (False, True)[: 1 if algorithm == "int8_weight" else 2]:
                classes, seconds = _classes(quantrun.load(folder, reduce_range=reduced), batches)
                agreement = int((classes == expected).sum()) / _EVALUATED
                agreements += [] if reduced else [agreement]
                name = algorithm + ", reduced range" * reduced
                print(f"{name}: agrees on {agreement:.1%}, {_EVALUATED / seconds:.1f} sentences/s", flush=True)
        plain = transformers.AutoModelForSequenceClassification.from_pretrained(result.checkpoints[1])
        middle = batches[len(batches) // 2]
        print(f"int8_dynamic in plain transformers: {_BATCH / _classes(plain, [middle])[1]:.1f} sentences/s")
    with tempfile.TemporaryDirectory(prefix="quantrun-encoder-") as scratch:
        (folder,) = quantrun.quantize(original, calibration, output=scratch, algorithm="int8", formats="hf").checkpoints
        classes, _ = _classes(quantrun.load(folder), batches)
        print(f"int8 as hf, which cannot scale outliers down: agrees on {(classes == expected).float().mean():.1%}")
    if min(agreements) < _LEAST_AGREEMENT:
        raise SystemExit(f"The least agreement is {min(agreements):.1%}.")


@torch.no_grad()
def _classes(model: Any, batches: list[Any]) -> tuple[torch.Tensor, float]:
    """Return the class that the model predicts for each sentence, and the seconds that this took."""
    model(batches[0]["input_ids"][:1])
    started = time.perf_counter()
    logits = [model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits for batch in batches]
    return torch.cat(logits).argmax(1), time.perf_counter() - started
