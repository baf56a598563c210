"""What the `torchao` format holds, and which engines load it."""

from quantrun.config.names import QUANTRUN_LOAD, TRANSFORMERS
from quantrun.formats.base import LLAMA_LIKE, Format, any_variant
from quantrun.models.hints import ENCODERS

SPEC = Format(
    schemes={
        # transformers does not read a static input scale.
        "int8": any_variant(QUANTRUN_LOAD),
        "int8_dynamic": any_variant(QUANTRUN_LOAD, TRANSFORMERS),
        "int8_weight": any_variant(QUANTRUN_LOAD, TRANSFORMERS),
    },
    kv_caches={},
    mixes=(QUANTRUN_LOAD, TRANSFORMERS),
    model_types=(*LLAMA_LIKE, *ENCODERS),
    opens_in_transformers=True,
    holds_input_multipliers=True,
)
