"""What a rank needs to hold, and how many layers that allows in a window. `scripts/benchmark plan` checks it."""

import math
from dataclasses import dataclass
from itertools import pairwise

from quantrun.job import EngineSection
from quantrun.planning.layout import Layout
from quantrun.planning.workload import Group, Workload

# What torch, Megatron and transformers take of a process before it does anything.
IMPORT_BYTES = 500 * 10**6
# What CUDA, cuBLAS and NCCL add to that in a rank on a GPU.
CUDA_HOST_BYTES = 2500 * 10**6
# NCCL's buffers on a GPU for each other that it sends to. Those for other nodes are small.
_PEER_BYTES, _MOST_PEERS = 475 * 10**6, 7
# Of a rank's free host memory. Windows take at most 70%, which matters when they are on CPU too.
_BOUNDARY_SHARE = 0.25
# The rest is left to allocator slack and communication buffers.
_USABLE_SHARE = 0.7
# A deeper stage saves under 5% in boundary traffic, and puts more unsaved work at risk.
_USEFUL_LAYERS_PER_STAGE = 8
# More panels of H skip more of the lower triangle; narrower ones multiply less efficiently.
_MOST_PANELS = 16
_NARROWEST_PANEL = {"cpu": 96, "cuda": 1024}
_PANEL_ALIGNMENT = 8
# Whose logits an evaluation holds at once.
SCORED_POSITIONS = 128


@dataclass(frozen=True)
class MemoryNeed:
    """Estimated bytes on one rank's device."""

    # For each layer of its stage.
    weights: int
    grams: int
    forward: int
    # For the largest group, which one rank solves whole on any layout.
    solving: int
    # The merged statistics of the largest group.
    largest_gram: int
    replicas: int
    # A vision tower, which is unloaded before the first layer comes.
    tower: int = 0
    # For the evaluation, which takes one layer at a time and then the head.
    evaluating: int = 0
    # NCCL's buffers for sends between shards and stages, which last the whole job.
    connections: int = 0

    def peak(self, depth: int) -> int:
        """With `depth` layers on each stage. Their weights are unloaded before the statistics are merged."""
        running = depth * (self.weights + self.grams) + self.forward
        merging = depth * self.grams + self.largest_gram
        waiting_to_be_solved = max(0, depth * self.grams // self.replicas - self.largest_gram)
        solving = waiting_to_be_solved + self.solving
        return self.connections + max(self.tower, self.evaluating, running, merging, solving)


def gram_panels(width: int, tp: int, device_type: str) -> list[range]:
    """The bands of rows in which H's upper block triangle is kept, an even number for each shard. Some may be empty."""
    count = 2 * tp * max(1, min(_MOST_PANELS, width // _NARROWEST_PANEL[device_type]) // (2 * tp))
    edges = [width * index // count // _PANEL_ALIGNMENT * _PANEL_ALIGNMENT for index in range(count)]
    return [range(start, stop) for start, stop in pairwise([*edges, width])]


def gram_elements(group: Group, workload: Workload, tp: int) -> int:
    """How much of a group's H all shards hold together. An expert's is on a single one."""
    panels = gram_panels(group.inputs, tp if group.copies == 1 else 1, "cuda" if workload.on_gpu else "cpu")
    return workload.with_gram * sum(len(rows) * (group.inputs - rows.start) for rows in panels)


def memory_need(workload: Workload, layout: Layout) -> MemoryNeed:
    groups, tp, element = workload.groups, layout.tp, workload.element_bytes
    solving = max(_solving_bytes(group, workload) for group in groups)
    evaluating = _evaluating_bytes(workload, layout)
    connections = workload.on_gpu * _PEER_BYTES * min(_MOST_PEERS, tp * layout.pp - 1)
    if not workload.samples:
        return MemoryNeed(0, 0, 0, solving, 0, layout.dp, evaluating=evaluating, connections=connections)
    grams = [4 * gram_elements(group, workload, tp) for group in groups]
    widest = max(group.inputs for group in groups)
    architecture = workload.architecture
    # A shard has room for each of a token's experts, as it does not wait to learn which are its own.
    routed = min(architecture.experts_per_token, math.ceil(architecture.experts / tp))
    mlp = max(3 * widest // tp, 3 * routed * (architecture.hidden + architecture.expert_width))
    # The residual stream and attention, the MLP's three widths, and an input that is gathered for its H.
    widths = 8 * architecture.hidden + mlp + 2 * widest * (workload.with_gram and tp > 1)
    # Attention without a fused kernel holds each token's scores, in several copies and partly in float32.
    is_eager = architecture.family.attention_kernel == "eager"
    scores = 10 * architecture.heads // tp * workload.seq_len * is_eager
    return MemoryNeed(
        weights=workload.layer_weights * element // tp,
        grams=sum(size * group.copies for size, group in zip(grams, groups, strict=True)) // tp,
        forward=workload.batch_tokens(layout.dp) * (element * widths + scores),
        solving=solving,
        largest_gram=max(grams),
        replicas=layout.dp,
        tower=architecture.other_parameters * element,
        evaluating=evaluating,
        connections=connections,
    )


def _evaluating_bytes(workload: Workload, layout: Layout) -> int:
    if not workload.evaluated:
        return 0
    need, architecture = memory_need(workload.evaluation, layout), workload.architecture
    decoding = 9 * max(group.weights for group in workload.groups) // 2
    # A checkpoint brings a head of its own, and tuning holds a layer of two models at once.
    heads, models = 1 if workload.candidates else 2, 1 + workload.tunes
    # Two models' logits and their logarithms, in float32.
    head = architecture.vocabulary * (heads * architecture.hidden * workload.element_bytes + 16 * SCORED_POSITIONS)
    return max(need.tower, models * need.weights + max(need.forward, decoding), head)


def _solving_bytes(group: Group, workload: Workload) -> int:
    gram, weight = 4 * group.inputs**2 * workload.with_gram, 4 * group.weights
    recipes = [recipe for candidate in workload.candidates for recipe in candidate.distinct_recipes]
    smoothed_gram = gram * any(recipe.uses_gptq and recipe.smoothing for recipe in recipes)
    # NVFP4's search has the most scales to try.
    copies = 5.75 if any(own.scale_search and own.scheme.weights.scale_format == "e4m3" for own in recipes) else 4.5
    # While H is factorized, while codes are chosen, and while the error is taken.
    return smoothed_gram + int(
        max(3 * gram + 2 * weight, 2 * gram + 3.5 * weight, gram + copies * weight * workload.with_gram)
    )


def boundary_budget(engine: EngineSection, host_bytes: int) -> int:
    """What a rank may keep of the activations between windows, given its share of the host's memory."""
    return int(host_bytes * _BOUNDARY_SHARE) if engine.boundary_memory is None else engine.boundary_memory


def boundary_bytes(workload: Workload, layout: Layout, window: int) -> int:
    """What a rank keeps of the activations between windows: a window's input, and on a lone stage its output."""
    both = layout.pp == 1 and window < workload.architecture.layers
    return (1 + both) * workload.activation_bytes // (layout.tp * layout.dp)


def choose_window(need: MemoryNeed, free_bytes: int, layers: int, layout: Layout) -> int:
    """The window that free memory allows, evened out so that the last one is not a sliver."""
    # With a layer for each rank of a stage, all have an equal amount to solve.
    useful = min(layers, max(_USEFUL_LAYERS_PER_STAGE, layout.tp * layout.dp))
    room = max(free_bytes * _USABLE_SHARE, need.peak(1))
    depth = max(depth for depth in range(1, useful + 1) if need.peak(depth) <= room)
    windows = math.ceil(layers / (depth * layout.pp))
    return min(layers, math.ceil(layers / (windows * layout.pp)) * layout.pp)
