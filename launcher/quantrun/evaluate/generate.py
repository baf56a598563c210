"""`output.generate_sample`: what the source and each quantized model make of one prompt."""

import logging

import torch

from quantrun.data.examples import Example
from quantrun.data.record_shapes import DEFAULT_IMAGE_PROMPT
from quantrun.data.samples import Samples
from quantrun.data.tokenize import Encoder
from quantrun.errors import first_line
from quantrun.evaluate.readers import JournalReader
from quantrun.forward.generation import StreamedModel
from quantrun.models.auto import load_preprocessor
from quantrun.models.weights import WeightReader, torch_dtype
from quantrun.plan.plan import Plan
from quantrun.plan.workload import compute_dtype_of
from quantrun.process.activity import Activity
from quantrun.report.model import SampleEntry
from quantrun.store.journal import Journal

log = logging.getLogger(__name__)

DEFAULT_PROMPT = "The three largest cities of Japan are"
_PROMPT_TOKENS, _NEW_TOKENS = 2048, 30


def generate_samples(plan: Plan, samples: Samples, device: torch.device, activity: Activity) -> SampleEntry:
    """Generate an answer to the prompt with the source and with each candidate, for the report.

    A failure is only logged and recorded, since the checkpoints are already published.
    """
    job, source = plan.job, plan.source
    image = next((shown.files[0] for shown in samples.pictures.values() if shown.files), None)
    activity.begin("generating a sample")
    prompt, answers = job.output.prompt or (DEFAULT_IMAGE_PROMPT if image else DEFAULT_PROMPT), dict[str, str]()
    dtype = torch_dtype(compute_dtype_of(job, source, device.type == "cuda"))
    try:
        encoder = Encoder(load_preprocessor(source, job.model.trust_remote_code), max(plan.seq_len, _PROMPT_TOKENS))
        tokenizer, asked = encoder.tokenizer, [{"type": "image"}, {"type": "text", "text": prompt}]
        example = Example("the prompt", [{"role": "user", "content": asked}] if image else prompt)
        tokens, _, pictures, _ = encoder.sample(example, [image] if image else [])
        journal = Journal(plan.output.journal)
        readers = {candidate.name: JournalReader(source, journal, candidate, device) for candidate in plan.candidates}
        for name, reader in {"original": WeightReader(source), **readers}.items():
            model = StreamedModel(reader, device, dtype, job.model.trust_remote_code)
            new = model.generate(tokens, pictures, _NEW_TOKENS, tokenizer.eos_token_id)
            answers[name] = tokenizer.decode(new, skip_special_tokens=True)
            log.info("Sample of %s: %r", name, prompt + answers[name])
            del model
    except Exception as error:
        log.debug("generating a sample failed", exc_info=True)
        log.warning("no sample could be generated, which leaves the checkpoint as it is: %s", first_line(error))
        return SampleEntry(prompt=prompt, answers=answers, error=first_line(error))
    return SampleEntry(prompt=prompt, answers=answers)
