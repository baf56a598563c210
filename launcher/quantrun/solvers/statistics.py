"""What solvers know of a linear's input X, which has a row per real token."""

from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class InputStatistics:
    tokens: int
    # [inputs]: the largest |x| of each channel.
    channel_max: torch.Tensor
    # [inputs, inputs]: H = XᵀX in float32, if the recipe asks for it.
    gram: torch.Tensor | None


def output_energy(weight: torch.Tensor, gram: torch.Tensor) -> torch.Tensor:
    """‖X wᵀ‖² = w H wᵀ for each row w. H is symmetric, so its lower block triangle is enough."""
    width = gram.shape[0]
    step = max(128, width // 8)
    energy = torch.zeros(weight.shape[0], device=weight.device)
    for start in range(0, width, step):
        stop = min(start + step, width)
        block = weight[:, start:stop]
        product = (block @ gram[start:stop, start:stop]).addmm_(weight[:, stop:], gram[stop:, start:stop], alpha=2)
        energy += (product * block).sum(dim=1)
    return energy.clamp_(min=0)
