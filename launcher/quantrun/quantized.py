"""A quantized linear in no file format: what solvers make, the journal keeps and exporters lay out."""

from dataclasses import dataclass, field, replace

import torch

from quantrun.schemes import NumberFormat


@dataclass(frozen=True, kw_only=True)
class Grid:
    """The values that a weight can take: (code - zero_point) * scale * global_scale."""

    # [row blocks, column blocks], in a dtype that checkpoints hold exactly.
    scale: torch.Tensor
    # int8, shaped like `scale` and in the range of the codes.
    zero_point: torch.Tensor | None = None
    # [1], float32.
    global_scale: torch.Tensor | None = None

    @property
    def step(self) -> torch.Tensor:
        return self.scale.float() if self.global_scale is None else self.scale.float() * self.global_scale

    def values(self, codes: torch.Tensor) -> torch.Tensor:
        """The float32 weight that a server computes with."""
        blocks = as_blocks(codes.float(), self.scale.shape)
        if self.zero_point is not None:
            blocks = blocks - per_block(self.zero_point)
        return (blocks * per_block(self.step)).view(codes.shape)


@dataclass(frozen=True, kw_only=True)
class QuantizedLinear(Grid):
    # [outputs, inputs]: int8, or float8_e4m3fn, which holds every FP4 value too.
    codes: torch.Tensor
    # [1], a multiplier: the scale of static activations, or the global scale of NVFP4 ones.
    input_scale: torch.Tensor | None = None
    # [inputs], float32: what the input is multiplied by before it is rounded.
    input_multiplier: torch.Tensor | None = None

    def decode(self) -> torch.Tensor:
        return self.values(self.codes)

    def to(self, device: torch.device) -> "QuantizedLinear":
        return QuantizedLinear(**{name: part.to(device) for name, part in vars(self).items() if part is not None})


def joined(linears: list[QuantizedLinear], has_one_scale: bool) -> QuantizedLinear:
    """A fused group as one linear. What is not by rows, its members share."""
    by_rows = ("codes",) if has_one_scale else ("codes", "scale", "zero_point")
    parts = {name: [getattr(linear, name) for linear in linears] for name in by_rows}
    return replace(linears[0], **{name: torch.cat(own) for name, own in parts.items() if own[0] is not None})


@dataclass(frozen=True)
class Rounding:
    """What a server does to a linear's input, or to the keys or values that it caches."""

    number_format: NumberFormat | None
    # The calibrated one, where the format has such.
    scale: float | None = None
    # For each channel, applied first. Other tools leave smoothing there.
    multiplier: torch.Tensor | None = None


@dataclass(frozen=True)
class LinearRecord:
    """How a linear's quantization went."""

    tokens: int
    # ‖X (W - Q)ᵀ‖ / ‖X Wᵀ‖ over the calibration inputs X. Known only where H was gathered.
    relative_error: float | None = None
    fallbacks: tuple[str, ...] = ()
    # ‖W - Q‖ / ‖W‖, on a sample of the rows.
    weight_error: float | None = None
    # Of the calibration inputs after any smoothing: the largest magnitude, and that of the median channel.
    input_max: float | None = None
    input_median: float | None = None


@dataclass(frozen=True)
class SolvedGroup:
    """One fused group, or a layer's KV cache. All keys are paths within the layer."""

    linears: dict[str, QuantizedLinear]
    records: dict[str, LinearRecord]
    # Norms and biases that smoothing changed, or the KV scales.
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


def as_blocks(weight: torch.Tensor, blocks: tuple[int, ...]) -> torch.Tensor:
    """[outputs, inputs] -> [row blocks, rows in one, column blocks, columns in one]."""
    return weight.reshape(blocks[0], weight.shape[0] // blocks[0], blocks[1], weight.shape[1] // blocks[1])


def per_block(values: torch.Tensor) -> torch.Tensor:
    """[row blocks, column blocks], shaped to broadcast against `as_blocks`."""
    return values.float()[:, None, :, None]
