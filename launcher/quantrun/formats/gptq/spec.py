"""What the `gptq` format holds."""

from quantrun.config.job import OutputSection
from quantrun.formats.base import LLAMA_LIKE, Format
from quantrun.formats.engines import Takes
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate


def _problem(candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    for _, _, group in model.architecture.distinct_groups(candidate.recipes):
        for path, shape in group.shapes.items():
            if any(length % 32 for length in shape):
                return f"packs 32 values at a time, and {path} has the shape {list(shape)}"
    return None


SPEC = Format(
    model_types=(*LLAMA_LIKE, "gpt2"),
    holds={"int4": Takes(bits=(2, 3, 4, 8))},
    problem=_problem,
)
