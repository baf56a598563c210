"""What solvers know of a linear's input X, which has a row per real token."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

# No channel counts for less than this fraction of the mean, so that a quiet one is not given up entirely.
_IMPORTANCE_FLOOR = 0.1


@dataclass(frozen=True)
class InputStatistics:
    """The calibration statistics of one fused group's input."""

    tokens: int
    # [inputs]: the largest |x| of each channel.
    channel_max: torch.Tensor
    # [inputs, inputs]: the Hessian H = XᵀX in float32, if the recipe asks for it.
    hessian: torch.Tensor | None

    def divided_by(self, smoothing: torch.Tensor) -> "InputStatistics":
        """Return the statistics of X / s."""
        hessian = None if self.hessian is None else (self.hessian / smoothing).div_(smoothing[:, None])
        return InputStatistics(self.tokens, self.channel_max / smoothing, hessian)


class CacheStatistics(NamedTuple):
    """The calibration statistics of one layer's keys and values."""

    tokens: int
    # [KV heads * head_dim]: the largest magnitude that is cached in each channel.
    key_max: torch.Tensor
    value_max: torch.Tensor


def output_energy(weight: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """Return ‖X wᵀ‖² = w H wᵀ for each row w. H is symmetric, so its lower block triangle is enough."""
    width = hessian.shape[0]
    step = max(128, width // 8)
    energy = torch.zeros(weight.shape[0], device=weight.device)
    for start in range(0, width, step):
        stop = min(start + step, width)
        block = weight[:, start:stop]
        product = (block @ hessian[start:stop, start:stop]).addmm_(
            weight[:, stop:], hessian[stop:, start:stop], alpha=2
        )
        energy += (product * block).sum(dim=1)
    return energy.clamp_(min=0)


def channel_importance(diagonal: torch.Tensor) -> torch.Tensor:
    """Return H's diagonal with a floor, to weigh each channel's error by.

    A dead channel thus keeps its weight, plainly rounded: other data may use it.
    """
    mean = diagonal.mean()
    return diagonal.clamp(min=_IMPORTANCE_FLOOR * mean) if mean > 0 else torch.ones_like(diagonal)
