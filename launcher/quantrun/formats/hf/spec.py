"""What the `hf` format holds, and which engines load it."""

from quantrun.config.names import SGLANG, TRANSFORMERS, TRTLLM, VLLM
from quantrun.formats.base import GROUPS_OF_128, MARLIN_GROUPS, Format, Takes, any_variant
from quantrun.quant.schemes import Scheme

SPEC = Format(
    schemes={
        "none": any_variant(TRANSFORMERS, VLLM, TRTLLM, SGLANG),
        "fp8": any_variant(TRANSFORMERS, VLLM, SGLANG),
        "fp8_dynamic": any_variant(TRANSFORMERS, VLLM, TRTLLM, SGLANG),
        "block_fp8": {**any_variant(TRANSFORMERS), VLLM: GROUPS_OF_128},
        "int8": any_variant(TRANSFORMERS, VLLM, SGLANG),
        "int8_dynamic": any_variant(TRANSFORMERS, VLLM, SGLANG),
        "int8_weight": any_variant(TRANSFORMERS, VLLM, SGLANG),
        "int4": {
            **any_variant(TRANSFORMERS),
            VLLM: Takes(group_sizes=MARLIN_GROUPS),
            SGLANG: Takes((4, 8), MARLIN_GROUPS, asymmetric_bits=(4,)),
        },
        "w4a8": any_variant(TRANSFORMERS),
        "nvfp4": any_variant(TRANSFORMERS, VLLM, TRTLLM, SGLANG),
        "nvfp4_weight": any_variant(TRANSFORMERS, VLLM, SGLANG),
        "mxfp4": any_variant(TRANSFORMERS, VLLM, SGLANG),
    },
    kv_caches={"fp8": (TRANSFORMERS, VLLM, TRTLLM, SGLANG), "int8": (TRANSFORMERS,)},
    mixes=(TRANSFORMERS, VLLM),
    model_types=None,
    opens_in_transformers=True,
)


def is_packed(scheme: Scheme) -> bool:
    """Whether the hf format stores the scheme's codes as `weight_packed`, and not as `weight`."""
    if scheme.weights.kind == "float":
        return scheme.weights.bits == 4
    return not (scheme.activations and scheme.activations.kind == "int")
