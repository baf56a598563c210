"""A quantized linear in no file format: what solvers make, the journal keeps and exporters lay out."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class QuantizedLinear:
    # [outputs, inputs], int8 or float8_e4m3fn.
    codes: torch.Tensor
    # [row blocks, column blocks], in the dtype that checkpoints store it in.
    scale: torch.Tensor
    # [1], for schemes with static activations.
    input_scale: torch.Tensor | None = None

    def decode(self) -> torch.Tensor:
        """The float32 weight that a server computes with."""
        return (as_blocks(self.codes.float(), self.scale.shape) * per_block(self.scale)).view(self.codes.shape)


@dataclass(frozen=True)
class LinearRecord:
    """How a linear's quantization went."""

    tokens: int
    # ‖X (W - Q)ᵀ‖ / ‖X Wᵀ‖ over the calibration inputs X. Known only where H was gathered.
    relative_error: float | None = None
    fallbacks: tuple[str, ...] = ()


@dataclass(frozen=True)
class SolvedGroup:
    """The linears of one fused group, by their path within the layer."""

    linears: dict[str, QuantizedLinear]
    records: dict[str, LinearRecord]


def as_blocks(weight: torch.Tensor, blocks: tuple[int, ...]) -> torch.Tensor:
    """[outputs, inputs] -> [row blocks, rows in one, column blocks, columns in one]."""
    return weight.reshape(blocks[0], weight.shape[0] // blocks[0], blocks[1], weight.shape[1] // blocks[1])


def per_block(values: torch.Tensor) -> torch.Tensor:
    """[row blocks, column blocks], shaped to broadcast against `as_blocks`."""
    return values.float()[:, None, :, None]
