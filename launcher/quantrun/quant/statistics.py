"""What solvers know of a linear's input X, which has a row per real token."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

# No channel counts for less than this fraction of the mean, so that a quiet one is not given up entirely.
_IMPORTANCE_FLOOR = 0.1
# An expert's statistics count for as much as their prior once it has seen this many tokens.
PRIOR_TOKENS = 128
# The histogram of the largest |x| in each of NVFP4's blocks. Its bins are ModelOpt's: equally wide from 2^-40 to 2^40.
HISTOGRAM_BINS, _HISTOGRAM_BLOCK, _OCTAVES = 512, 16, 80


@dataclass(frozen=True)
class InputStatistics:
    """The calibration statistics of the inputs of a stack of fused groups."""

    tokens: tuple[int, ...]
    # [members, inputs]: the largest |x| of each channel.
    channel_max: torch.Tensor
    # [members, inputs, inputs]: the Hessian H = XᵀX in float32, if the recipe asks for it.
    hessian: torch.Tensor | None
    # [members, inputs, width]: XᵀΔ in float32, where X is the quantized stream's input, and Δ is what that stream lacks
    # of the source's. Δ is taken at the linear's input, or else at its output.
    drift: torch.Tensor | None = None
    drift_is_of_outputs: bool = False

    def divided_by(self, smoothing: torch.Tensor) -> "InputStatistics":
        """Return the statistics of X / s, given s as [members, inputs]."""
        rows, columns = smoothing[:, :, None], smoothing[:, None]
        hessian = None if self.hessian is None else (self.hessian / columns).div_(rows)
        drift = None if self.drift is None else (self.drift / rows).div_(1 if self.drift_is_of_outputs else columns)
        return replace(self, channel_max=self.channel_max / smoothing, hessian=hessian, drift=drift)


def add_prior(hessian: torch.Tensor, tokens: torch.Tensor, pooled: torch.Tensor | None) -> None:
    """Add to each expert's Hessian as much of a prior as `PRIOR_TOKENS` more of its `tokens` would have added.

    The prior is the `pooled` Hessian of all the layer's tokens. For an input that the experts do not share, it is the
    identity.
    """
    power, counts = diagonals(hessian).mean(dim=1), tokens.clamp(min=1)
    added = torch.where(power > 0, power * PRIOR_TOKENS / counts, 1)
    if pooled is None:
        diagonals(hessian).add_(added[:, None])
    else:
        hessian.addcmul_(added[:, None, None], pooled / pooled.diagonal().mean().clamp(min=1e-30))


def with_prior_maxima(channel_max: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """Return experts' channel maxima, drawn towards their median by the prior's share of their `tokens`."""
    return channel_max.lerp(medians(channel_max), (PRIOR_TOKENS / (tokens + PRIOR_TOKENS))[:, None])


class CacheStatistics(NamedTuple):
    """The calibration statistics of one layer's keys and values."""

    tokens: int
    # [KV heads * head_dim]: the largest magnitude that is cached in each channel.
    key_max: torch.Tensor
    value_max: torch.Tensor


def histogram_bins(inputs: torch.Tensor) -> torch.Tensor:
    """Return the bin of each block of `inputs` [tokens, channels], as [tokens, blocks]. Zeros fall into the first."""
    largest = torch.unflatten(inputs, 1, (-1, _HISTOGRAM_BLOCK)).abs().amax(dim=2).float()
    places = (largest.log2() / _OCTAVES + 0.5) * HISTOGRAM_BINS
    return places.nan_to_num_().clamp_(0, HISTOGRAM_BINS - 1).long()


def range_with_headroom(histogram: torch.Tensor, headroom: float) -> float:
    """Return `headroom` times the 1st percentile of the blocks' maxima, or their 99.99th percentile if that is more.

    Blocks that are zero, or a million times less than the latter, are not counted. If all are zero, so is the result.
    """
    centres = (((torch.arange(HISTOGRAM_BINS) + 0.5) / HISTOGRAM_BINS - 0.5) * _OCTAVES).exp2()

    def percentile(share: float, first_bin: int) -> float:
        counts = histogram[first_bin:].double().cumsum(0)
        return float(centres[first_bin + torch.searchsorted(counts, share * counts[-1])])

    if not histogram[1:].any():
        return 0.0
    upper = percentile(0.9999, 1)
    floor = int(histogram_bins(torch.full((1, _HISTOGRAM_BLOCK), upper / 1e6)))
    return max(headroom * percentile(0.01, max(1, floor)), upper)


def diagonals(matrices: torch.Tensor) -> torch.Tensor:
    """Return a view of each matrix's diagonal: [members, n, n] -> [members, n]."""
    return matrices.diagonal(dim1=1, dim2=2)


def medians(values: torch.Tensor) -> torch.Tensor:
    """Return each row's median, as a column. CUDA refuses `median` to a caller who has asked for determinism."""
    return values.sort(dim=1).values[:, (values.shape[1] - 1) // 2, None]


def output_energy(weight: torch.Tensor, hessian: torch.Tensor) -> torch.Tensor:
    """Return ‖X wᵀ‖² = w H wᵀ for each row w of a stack. H is symmetric, so its lower block triangle is enough."""
    width = hessian.shape[1]
    step = max(128, width // 8)
    energy = torch.zeros(weight.shape[:2], device=weight.device)
    for start in range(0, width, step):
        block, later = slice(start, start + step), slice(start + step, width)
        product = (weight[:, :, block] @ hessian[:, block, block]).baddbmm_(
            weight[:, :, later], hessian[:, later, block], alpha=2
        )
        energy += product.mul_(weight[:, :, block]).sum(dim=2)
    return energy.clamp_(min=0)


def channel_importance(diagonal: torch.Tensor) -> torch.Tensor:
    """Return the diagonals of H with a floor, to weigh each channel's error by.

    A dead channel thus keeps its weight, plainly rounded: other data may use it.
    """
    mean = diagonal.mean(dim=1, keepdim=True)
    return torch.where(mean > 0, diagonal.clamp(min=_IMPORTANCE_FLOOR * mean), 1).contiguous()
