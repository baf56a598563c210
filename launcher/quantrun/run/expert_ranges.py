"""One range for the inputs of all of a layer's experts, since servers keep one scale for them."""

from collections import defaultdict
from typing import NamedTuple

import torch

from quantrun.engine.collectives import World
from quantrun.families import GroupId
from quantrun.run.solving import Smoothings


class ExpertInput(NamedTuple):
    candidate: str
    group: GroupId
    # Which of the expert's two inputs it is.
    side: str
    # Its largest magnitude, before and after smoothing.
    raw: float
    smoothed: float


ExpertRanges = dict[tuple[str, GroupId], float]


def share_ranges(own: list[ExpertInput], smoothings: dict[str, Smoothings], world: World) -> ExpertRanges:
    """By candidate and group. Also gives a constant smoothing to each expert that had too few tokens for its own.

    Without it, that expert's input would be of the size that the others have before smoothing, and be clipped.
    """
    alike, ranges = defaultdict[tuple[str, int, str], list[ExpertInput]](list), ExpertRanges()
    for found in (found for of_rank in world.share(own) for found in of_rank):
        alike[found.candidate, found.group.layer, found.side].append(found)
    for (candidate, _, _), inputs in alike.items():
        vectors = smoothings[candidate]
        plain = [found for found in inputs if found.group in vectors and bool((vectors[found.group] == 1).all())]
        raw = max(found.raw for found in inputs)
        shared = max((found.smoothed for found in inputs if found not in plain), default=0) or raw
        for found in plain if shared else ():
            vectors[found.group] = torch.full_like(vectors[found.group], raw / shared)
        ranges |= {(candidate, found.group): shared for found in inputs}
    return ranges
