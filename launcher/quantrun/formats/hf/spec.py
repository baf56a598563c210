"""What the `hf` format holds."""

from quantrun.formats.base import Format
from quantrun.quant.schemes import Scheme

SPEC = Format(
    model_types=None,
    opens_in_transformers=True,
)
# compressed-tensors' `format` for floats whose scales are not in the model's dtype, by their bits and scale format.
BLOCK_FLOATS = {
    (4, "e4m3"): "nvfp4-pack-quantized",
    (4, "e8m0"): "mxfp4-pack-quantized",
    (6, "e8m0"): "mxfp6-pack-quantized",
    (8, "e8m0"): "mxfp8-quantized",
}


def is_packed(scheme: Scheme) -> bool:
    """Whether the hf format stores the scheme's codes as `weight_packed`, and not as `weight`."""
    if scheme.weights.kind == "float":
        return scheme.weights.bits < 8
    return scheme.name not in ("int8", "int8_dynamic")
