"""Sums over positions from which KL, perplexity and agreement follow. They merge exactly across ranks."""

import math
import statistics
from collections.abc import Iterable
from typing import NamedTuple

import torch

from quantrun.report.accuracy import Accuracy

# The target of a position that has no next token to predict.
NO_TARGET = -100


class Score(NamedTuple):
    """One sample's sums over its positions."""

    positions: float
    divergence: float
    agreements: float
    targets: float
    source_loss: float
    loss: float
    # ‖quantized - source‖² and ‖source‖², for a model whose output is not logits.
    squared_error: float = 0
    energy: float = 0


def score_logits(source: torch.Tensor, quantized: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Compare two models' logits [positions, classes], and return a `Score`'s first six fields on the device.

    `targets` holds each position's next token, or NO_TARGET.
    """
    expected, got = (logits.float().log_softmax(-1) for logits in (source, quantized))
    losses = [
        torch.nn.functional.nll_loss(log_probs, targets, ignore_index=NO_TARGET, reduction="sum")
        for log_probs in (expected, got)
    ]
    agreements = (expected.argmax(-1) == got.argmax(-1)).sum()
    # A class with a log-probability of -inf in both models would give NaN.
    floor = torch.finfo(got.dtype).min
    divergence = got.clamp_(min=floor).neg_().add_(expected.clamp_(min=floor)).mul_(expected.exp_()).sum(-1).sum()
    parts = [divergence.new_full((), len(got)), divergence, agreements, (targets != NO_TARGET).sum(), *losses]
    return torch.stack([part.double() for part in parts])


def accuracy_of(scores: Iterable[Score]) -> Accuracy:
    """Combine samples' scores of logits into KL with its standard error, top-1 agreement and perplexities."""
    samples = [score for score in scores if score.positions]
    total = Score(*map(sum, zip(*samples, strict=True)))
    if not all(map(math.isfinite, total)):
        return Accuracy(None, None, None, None, None, int(total.positions), is_finite=False)
    kl, error = total.divergence / total.positions, None
    if len(samples) > 1:
        spread = statistics.stdev(score.divergence - kl * score.positions for score in samples)
        error = spread * math.sqrt(len(samples)) / total.positions
    source_perplexity, perplexity = (
        math.exp(min(loss / total.targets, 700)) if total.targets else None for loss in (total.source_loss, total.loss)
    )
    return Accuracy(
        max(0, kl), error, total.agreements / total.positions, perplexity, source_perplexity, int(total.positions)
    )


def score_values(source: torch.Tensor, quantized: torch.Tensor) -> torch.Tensor:
    """Compare two models' outputs that are not logits, and return a `Score`'s fields on the device."""
    error, energy = (values.double().square().sum() for values in (quantized - source, source))
    return torch.stack([error.new_full((), len(source)), *error.new_zeros(5), error, energy])


def accuracy_without_classes(scores: Iterable[Score]) -> Accuracy:
    """Combine samples' scores from `score_values` into the relative error of the output."""
    total = Score(*map(math.fsum, zip(*scores, strict=True)))
    error = math.sqrt(total.squared_error / max(total.energy, 1e-300))
    is_finite = math.isfinite(error)
    return Accuracy(None, None, None, None, None, int(total.positions), is_finite, error if is_finite else None)
