"""What the `gptq` format holds, and which engines load it."""

from quantrun.config.job import OutputSection
from quantrun.config.names import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM
from quantrun.formats.base import LLAMA_LIKE, MARLIN_GROUPS, Format, Takes, any_variant
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate


def _problem(candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    for _, _, group in model.architecture.distinct_groups(candidate.recipes):
        for path, shape in group.shapes.items():
            if any(length % 32 for length in shape):
                return f"packs 32 values at a time, and {path} has the shape {list(shape)}"
    return None


SPEC = Format(
    schemes={
        "int8_weight": any_variant(GPTQMODEL, TRANSFORMERS, VLLM, SGLANG),
        "int4": {
            # gptqmodel trusts zero points in this layout only from its own exporter. transformers takes them.
            GPTQMODEL: Takes(asymmetric_bits=()),
            TRANSFORMERS: Takes(),
            **dict.fromkeys((VLLM, SGLANG), Takes((4, 8), MARLIN_GROUPS, asymmetric_bits=())),
        },
    },
    kv_caches={},
    mixes=(),
    model_types=(*LLAMA_LIKE, "gpt2"),
    problem=_problem,
)
