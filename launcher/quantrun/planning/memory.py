"""What a rank needs to hold, and how many layers that allows in a window."""

import math
from dataclasses import dataclass

from quantrun.errors import Refusal
from quantrun.planning.layout import Layout
from quantrun.sources.architecture import Architecture

# The rest is left to allocator slack and communication buffers.
_USABLE_SHARE = 0.7
# A deeper stage saves under 5% in boundary traffic, and puts more unsaved work at risk.
_USEFUL_LAYERS_PER_STAGE = 8
# An upper block triangle is a little more than half of its matrix.
_TRIANGLE_SHARE = 0.6


@dataclass(frozen=True)
class MemoryNeed:
    """Estimated bytes on one rank's device."""

    per_layer: int
    fixed: int


def memory_need(
    architecture: Architecture, tp: int, batch_tokens: int, element_bytes: int, with_gram: bool
) -> MemoryNeed:
    shapes = [architecture.group_shape(group) for group in architecture.family.groups]
    weights = sum(outputs * inputs for outputs, inputs in shapes) * element_bytes // tp
    widest = max(inputs for _, inputs in shapes)
    forward = batch_tokens * element_bytes * (6 * architecture.hidden + 3 * widest // tp + widest)
    if not with_gram:
        return MemoryNeed(weights, max(forward, max(3 * 4 * outputs * inputs for outputs, inputs in shapes)))
    grams = int(sum(4 * inputs**2 for _, inputs in shapes) * _TRIANGLE_SHARE) // tp
    # In float32: H, its damped copy and the factor; the weight, its errors, targets and codes.
    solving = max(4 * (3 * inputs**2 + 4 * outputs * inputs) for outputs, inputs in shapes)
    # Weights are unloaded before the merge, in which a rank holds its own share and those it will solve.
    return MemoryNeed(grams + max(weights, grams), max(forward, solving))


def choose_window(need: MemoryNeed, free_bytes: int, layers: int, layout: Layout) -> int:
    """The window that free memory allows, evened out so that the last one is not a sliver."""
    if need.fixed + need.per_layer > free_bytes:
        raise Refusal(
            f"one layer needs about {describe_bytes(need.fixed + need.per_layer)} on each rank, but "
            f"{describe_bytes(free_bytes)} is free. Raise --tp, or lower --batch-size or --seq-len; "
            f"a job that sets engine.window={layout.pp} is not checked."
        )
    fitting = max(1, int(free_bytes * _USABLE_SHARE - need.fixed) // need.per_layer)
    # With a layer for each rank of a stage, all have an equal amount to solve.
    per_stage = min(fitting, max(_USEFUL_LAYERS_PER_STAGE, layout.tp * layout.dp))
    windows = math.ceil(layers / (per_stage * layout.pp))
    return min(layers, math.ceil(layers / (windows * layout.pp)) * layout.pp)


def describe_bytes(count: float) -> str:
    unit, size = next(
        (unit, size)
        for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3))
        if count >= size or unit == "kB"
    )
    return f"{count / size:.1f} {unit}"
