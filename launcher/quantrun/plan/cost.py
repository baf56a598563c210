"""Estimates of a rank's memory and of a job's time, from counts of bytes and operations.

`scripts/benchmark plan` compares them with real runs.
"""

import math
from dataclasses import dataclass
from itertools import pairwise

from quantrun.config.job import EngineSection
from quantrun.distributed.layout import Layout
from quantrun.models.headers import DTYPES
from quantrun.plan.workload import Group, Machine, Workload
from quantrun.quant.algorithms import Recipe

# What torch, Megatron and transformers take of a process before it does anything.
IMPORT_BYTES = 500 * 10**6
# What CUDA, cuBLAS and NCCL add to that in a rank on a GPU.
CUDA_HOST_BYTES = 2500 * 10**6
# NCCL's buffers on a GPU for each other GPU that it sends to. Those for GPUs of other nodes are small.
_PEER_BYTES, _MOST_PEERS = 475 * 10**6, 7
# The part of a rank's free host memory that may hold the activations between windows. A window takes at most 70%, which
# matters when it is on the CPU too.
_BOUNDARY_FRACTION = 0.25
# The part of a device's free memory that a window may take. The rest is for allocator slack and communication buffers.
_USABLE_FRACTION = 0.7
# A deeper stage saves under 5% in boundary traffic, and puts more unsaved work at risk.
_USEFUL_LAYERS_PER_STAGE = 8
# More panels of a Hessian skip more of its lower triangle; narrower ones multiply less efficiently.
_MOST_PANELS = 16
_NARROWEST_PANEL = {"cpu": 96, "cuda": 1024}
_PANEL_ALIGNMENT = 8
# The number of positions whose logits an evaluation holds at once.
SCORED_POSITIONS = 128

START_SECONDS = 30
# Bytes a second: a node's storage, host to GPU, between a node's GPUs, between nodes, and of an export's output.
_STORAGE, _UPLOAD, _WITHIN_NODE, _BETWEEN_NODES, EXPORT_RATE = 2e9, 10e9, 150e9, 25e9, 0.25e9
# A search for scales tries about this many grids.
_SEARCH_PASSES = 10


@dataclass(frozen=True)
class Rates:
    """What one rank gets done in a second."""

    forward_flops: float
    float32_flops: float
    rounded_weights: float
    gptq_columns: float
    # Bytes sent to another rank of the node.
    within_node: float


# An H100 at about 40% of its data sheet, never measured; and one AVX2 core, as measured.
_GPU = Rates(400e12, 30e12, 30e9, 50e3, _WITHIN_NODE)
_CORE = Rates(45e9, 45e9, 0.1e9, 20e3, 1e9)


@dataclass(frozen=True)
class MemoryNeed:
    """Estimated bytes on one rank's device."""

    # The weights and the Hessians of one layer of its stage.
    weights: int
    hessians: int
    # The activations of one batch within a layer.
    forward: int
    # For the largest group, which one rank solves whole on any layout.
    solving: int
    # The merged statistics of the largest group.
    largest_hessian: int
    dp: int
    # A vision tower, which is unloaded before the first layer comes.
    tower: int = 0
    # For the evaluation, which takes one layer at a time and then the head.
    evaluating: int = 0
    # NCCL's buffers for sends between TP ranks and between stages, which last the whole job.
    connections: int = 0

    def peak(self, depth: int) -> int:
        """Return the peak with `depth` layers on each stage. Weights are unloaded before the statistics are merged."""
        running = depth * (self.weights + self.hessians) + self.forward
        merging = depth * self.hessians + self.largest_hessian
        waiting_to_be_solved = max(0, depth * self.hessians // self.dp - self.largest_hessian)
        solving = waiting_to_be_solved + self.solving
        return self.connections + max(self.tower, self.evaluating, running, merging, solving)


def memory_need(workload: Workload, layout: Layout) -> MemoryNeed:
    """Estimate what each phase of the job needs on one rank's device."""
    groups, tp, element = workload.groups, layout.tp, workload.element_bytes
    solving = max(_solving_bytes(group, workload) for group in groups)
    evaluating = _evaluating_bytes(workload, layout)
    connections = workload.on_gpu * _PEER_BYTES * min(_MOST_PEERS, tp * layout.pp - 1)
    if not workload.samples:
        return MemoryNeed(0, 0, 0, solving, 0, layout.dp, evaluating=evaluating, connections=connections)
    hessians = [4 * hessian_elements(group, workload, tp) for group in groups]
    widest = max(group.inputs for group in groups)
    architecture = workload.architecture
    # A TP rank has room for each of a token's experts, as it does not wait to learn which of them it holds.
    routed = min(architecture.experts_per_token, math.ceil(architecture.experts / tp))
    expert_width = experts.width if (experts := architecture.largest_layer.experts) else 0
    mlp = max(3 * widest // tp, 3 * routed * (architecture.hidden + expert_width))
    # The residual stream and attention, the MLP's three widths, and an input that is all-gathered for its Hessian.
    widths = (
        (6 + 2 * architecture.streams) * architecture.hidden + mlp + 2 * widest * (workload.with_hessian and tp > 1)
    )
    # An indexer, and attention without a fused kernel, hold each token's scores, in several copies and partly in
    # float32.
    is_split = all(layer.has_sharded_attention for layer in architecture.distinct_layers if layer.attention)
    eager_heads = architecture.has_eager_attention * architecture.heads // (tp if is_split else 1)
    scores = max(10 * eager_heads, 8 * architecture.index_heads) * workload.seq_len
    return MemoryNeed(
        weights=workload.rank_weights(tp) * element,
        hessians=sum(size * group.copies for size, group in zip(hessians, groups, strict=True)) // tp,
        forward=workload.batch_tokens(layout.dp) * (element * widths + scores),
        solving=solving,
        largest_hessian=max(hessians),
        dp=layout.dp,
        tower=architecture.tower_parameters * element,
        evaluating=evaluating,
        connections=connections,
    )


def hessian_panels(width: int, tp: int, device_type: str) -> list[range]:
    """Split a Hessian's rows into the bands in which its upper block triangle is kept.

    There is an even number of them for each TP rank. Some may be empty.
    """
    count = 2 * tp * max(1, min(_MOST_PANELS, width // _NARROWEST_PANEL[device_type]) // (2 * tp))
    edges = [width * index // count // _PANEL_ALIGNMENT * _PANEL_ALIGNMENT for index in range(count)]
    return [range(start, stop) for start, stop in pairwise([*edges, width])]


def hessian_elements(group: Group, workload: Workload, tp: int) -> int:
    """Return how many elements of a group's Hessian the TP group holds in all. An expert's is on a single TP rank."""
    panels = hessian_panels(group.inputs, tp if group.copies == 1 else 1, "cuda" if workload.on_gpu else "cpu")
    return workload.with_hessian * sum(len(rows) * (group.inputs - rows.start) for rows in panels)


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
    hessian, weight = 4 * group.inputs**2 * workload.with_hessian, 4 * group.weights
    recipes = [recipe for candidate in workload.candidates for recipe in candidate.distinct_recipes]
    smoothed_hessian = hessian * any(recipe.uses_gptq and recipe.smoothing for recipe in recipes)
    # NVFP4's search has the most scales to try.
    copies = 5.75 if any(r.scale_search and r.scheme.weights.scale_format == "e4m3" for r in recipes) else 4.5
    # The peaks while the Hessian is factorized, while codes are chosen, and while the error is measured.
    return smoothed_hessian + int(
        max(3 * hessian + 2 * weight, 2 * hessian + 3.5 * weight, hessian + copies * weight * workload.with_hessian)
    )


def boundary_budget(engine: EngineSection, host_bytes: int) -> int:
    """Return the bytes that a rank may keep of the activations between windows, given its part of the host memory."""
    return int(host_bytes * _BOUNDARY_FRACTION) if engine.boundary_memory is None else engine.boundary_memory


def boundary_bytes(workload: Workload, layout: Layout, window: int) -> int:
    """Return the size of a rank's activations between windows: a window's input, and on a lone stage its output."""
    both = layout.pp == 1 and window < workload.architecture.layers
    return (1 + both) * workload.activation_bytes // (layout.tp * layout.dp)


def choose_window(need: MemoryNeed, free_bytes: int, layers: int, layout: Layout) -> int:
    """Return how many layers to load at once: what free memory allows, evened out so that no window is a sliver."""
    # With a layer for each rank of a stage, all have an equal amount to solve.
    useful = min(layers, max(_USEFUL_LAYERS_PER_STAGE, layout.tp * layout.dp))
    room = max(free_bytes * _USABLE_FRACTION, need.peak(1))
    depth = max(depth for depth in range(1, useful + 1) if need.peak(depth) <= room)
    windows = math.ceil(layers / (depth * layout.pp))
    return min(layers, math.ceil(layers / (windows * layout.pp)) * layout.pp)


def describe_rates(machine: Machine) -> str:
    """Describe the speeds that the estimates of time assume."""
    storage = f"storage at {_STORAGE / 1e9:g} GB/s a node, export at {EXPORT_RATE / 1e9:g} GB/s written"
    if not machine.gpus:
        return f"{_CORE.forward_flops / 1e9:g} GFLOP/s a core, {storage}"
    return (
        f"{_GPU.forward_flops / 1e12:g} TFLOP/s in 16 bits and {_GPU.float32_flops / 1e12:g} in float32 on each GPU, "
        f"links of {_WITHIN_NODE / 1e9:g} GB/s within a node and {_BETWEEN_NODES / 1e9:g} between nodes, {storage}"
    )


def window_seconds(workload: Workload, machine: Machine, layout: Layout, layers: int) -> dict[str, float]:
    """Estimate the seconds that each phase takes for a window of so many layers."""
    per_node = max(1, layout.ranks // machine.nodes)
    rates = _rates(workload, machine, per_node)
    depth, need = math.ceil(layers / layout.pp), memory_need(workload, layout)
    stored = workload.mean_layer * workload.layer_weights * DTYPES[workload.stored_dtype].bytes
    solves = [_solve_seconds(workload, group, rates) for group in workload.groups]
    all_solves = (
        layers
        * workload.mean_layer
        * sum(seconds * group.copies for seconds, group in zip(solves, workload.groups, strict=True))
    )
    # Solvers read their weights again, and write about a quarter as much.
    solve = max(all_solves / layout.ranks, *solves) + 1.25 * layers * stored / machine.nodes / _STORAGE
    if not workload.samples:
        return {"load": 0, "forward": 0, "merge": 0, "solve": solve}

    def link(span: int) -> float:
        return rates.within_node if span <= per_node else min(rates.within_node, _BETWEEN_NODES)

    # In Megatron's numbering the TP rank changes fastest, then the DP rank, then the PP rank.
    stage_ranks = layout.tp * layout.dp
    read = min(layers, depth * math.ceil(per_node / stage_ranks)) * stored * min(1, per_node / layout.tp)
    batches = math.ceil(workload.samples / layout.dp / workload.batch_size)
    token = _token_flops(workload, layout.tp) / rates.forward_flops
    token += _token_traffic(workload) * (layout.tp - 1) / layout.tp / link(layout.tp)
    passes = (batches + layout.pp - 1) * depth * workload.batch_tokens(layout.dp) * (1 + workload.propagate)
    return {
        "load": read / _STORAGE + depth * need.weights / _UPLOAD,
        "forward": passes * token + 2 * workload.activation_bytes / stage_ranks / _UPLOAD,
        "merge": depth * need.hessians * (2 - 1 / layout.dp) / link(stage_ranks),
        "solve": solve,
    }


def evaluation_seconds(workload: Workload, machine: Machine, layout: Layout) -> float:
    """Estimate the seconds that all passes of the held-out samples take, those of tuning included."""
    one_pass, architecture = workload.evaluation, workload.architecture
    window = window_seconds(one_pass, machine, layout, layout.pp)
    load, forward = (math.ceil(architecture.layers / layout.pp) * window[phase] for phase in ("load", "forward"))
    bits = max((scheme.weights.bits for candidate in workload.candidates for scheme in candidate.schemes), default=16)
    # The source's pass uses the layers that a calibration loads anyway. The other passes read the journal.
    loads = (not workload.samples) + (workload.evaluation_passes - 1) * bits / 8 / DTYPES[workload.stored_dtype].bytes
    head = (
        2
        * one_pass.samples
        * one_pass.seq_len
        * architecture.vocabulary
        * architecture.hidden
        / (layout.tp * layout.dp)
    )
    rates = _rates(one_pass, machine, max(1, layout.ranks // machine.nodes))
    return loads * load + workload.evaluation_passes * (forward + head / rates.forward_flops)


def _rates(workload: Workload, machine: Machine, per_node: int) -> Rates:
    if machine.gpus:
        return Rates(**{**vars(_GPU), "forward_flops": _GPU.float32_flops}) if workload.element_bytes == 4 else _GPU
    cores = machine.cores / per_node
    scaled = (rate * cores for rate in (_CORE.forward_flops, _CORE.float32_flops, _CORE.rounded_weights))
    forward, float32, rounded = scaled
    return Rates(forward, float32, rounded, _CORE.gptq_columns, _CORE.within_node)


def _token_flops(workload: Workload, tp: int) -> float:
    """Return a TP rank's operations for one token in one layer: its linears, their Hessians, and attention."""
    architecture = workload.architecture
    linears = sum(
        2 * group.passes * (group.weights / (tp if group.is_split else 1) + hessian_elements(group, workload, 1) / tp)
        for group in workload.groups
    )
    attention = architecture.largest_layer.attention
    width = attention.heads * attention.head_dim or architecture.hidden if attention else 0
    return linears + 2 * workload.seq_len * width / tp


def _token_traffic(workload: Workload) -> int:
    """Return the bytes that a token sends through the TP group in one layer.

    They are two all-reduces in float32 and, for the Hessians, the inputs of the row-parallel linears.
    """
    layer = workload.architecture.largest_layer
    gathered = sum(
        group.inputs for group in layer.distinct_groups if group.split == "row" and group.linears[0] in layer.sharded
    )
    return 4 * 4 * workload.architecture.hidden + workload.element_bytes * workload.with_hessian * gathered


def _solve_seconds(workload: Workload, group: Group, rates: Rates) -> float:
    def of(recipe: Recipe) -> float:
        seconds = group.weights * (1 + _SEARCH_PASSES * recipe.scale_search) / rates.rounded_weights
        flops = 2 * group.weights * group.inputs * recipe.needs_hessian
        if recipe.smoothing == "awq":
            flops += 2000 * group.inputs**2
        if recipe.uses_gptq:
            flops += group.inputs**3 // 3 + group.weights * group.inputs
            seconds += group.inputs / rates.gptq_columns
        return seconds + flops / rates.float32_flops

    return sum(max(map(of, candidate.distinct_recipes), default=0) for candidate in workload.candidates)
