"""`output.generate_sample`: what the source and each quantized model make of one prompt."""

import logging
from collections.abc import Sequence
from typing import Any

import torch

from quantrun.activity import Activity
from quantrun.algorithms import Candidate
from quantrun.errors import first_line
from quantrun.job import Job
from quantrun.journal import Journal
from quantrun.sources.source import Source
from quantrun.sources.weights import WeightReader, torch_dtype

log = logging.getLogger(__name__)

DEFAULT_PROMPT = "The three largest cities of Japan are"
_NEW_TOKENS = 30


def generate_samples(
    job: Job,
    source: Source,
    journal: Journal,
    candidates: Sequence[Candidate],
    device: torch.device,
    activity: Activity,
) -> dict[str, Any]:
    """For the report. The checkpoints are published by now, and no failure here takes them back."""
    from quantrun.data.tokenizer import load_tokenizer
    from quantrun.engine.generation import StreamedModel

    activity.begin("generating a sample")
    prompt, answers = job.output.prompt or DEFAULT_PROMPT, dict[str, str]()
    dtype = torch_dtype(source.dtype) if device.type == "cuda" else torch.float32
    try:
        tokenizer = load_tokenizer(source, job.model.trust_remote_code)
        for name, candidate in {"original": None, **{candidate.name: candidate for candidate in candidates}}.items():
            model = StreamedModel(WeightReader(source), journal, candidate, device, dtype)
            new = model.generate(tokenizer(prompt)["input_ids"], _NEW_TOKENS, tokenizer.eos_token_id)
            answers[name] = tokenizer.decode(new, skip_special_tokens=True)
            log.info("Sample of %s: %r", name, prompt + answers[name])
            del model
    except Exception as error:
        log.debug("generating a sample failed", exc_info=True)
        log.warning("no sample could be generated, which leaves the checkpoint as it is: %s", first_line(error))
        return {"prompt": prompt, "answers": answers, "error": first_line(error)}
    return {"prompt": prompt, "answers": answers, "error": None}
