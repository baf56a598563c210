"""What the `gptq` format holds, and which engines load it."""

from quantrun.config.job import OutputSection
from quantrun.config.names import GPTQMODEL, SGLANG, TRANSFORMERS, VLLM
from quantrun.formats.base import LLAMA_LIKE, MARLIN_GROUPS, Format, Takes, any_variant
from quantrun.models.source import ModelConfig
from quantrun.quant.algorithms import Candidate


def _problem(candidate: Candidate, options: OutputSection, model: ModelConfig) -> str | None:
    architecture = model.architecture
    for group in dict.fromkeys(group.group for group in candidate.recipes):
        for path in architecture.family.group(group).linears:
            if any(length % 32 for length in architecture.linear_shapes()[path]):
                return f"packs 32 values at a time, and {path} has the shape {list(architecture.linear_shapes()[path])}"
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
    families=(*LLAMA_LIKE, "gpt2"),
    problem=_problem,
)
