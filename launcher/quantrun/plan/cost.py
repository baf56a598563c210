"""Estimates of a rank's memory and of a job's time, from counts of bytes and operations.

`scripts/benchmark plan` compares them with real runs.
"""

import math
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from quantrun.config.job import EngineSection
from quantrun.distributed.layout import Layout
from quantrun.models.architecture import Architecture
from quantrun.plan.workload import Group, Machine, Workload
from quantrun.quant.algorithms import Recipe
from quantrun.store.tensor_files import DTYPES

# What torch, Megatron and transformers take of a process before it does anything.
IMPORT_BYTES = 500 * 10**6
# What CUDA, cuBLAS and NCCL add to that in a rank on a GPU.
CUDA_HOST_BYTES = 2500 * 10**6
# NCCL's buffers on a GPU for each other GPU that it sends to. Those for GPUs of other nodes are small.
_PEER_BYTES, _MOST_PEERS = 475 * 10**6, 7
# The part of a rank's free host memory that may hold the activations between windows. A window takes at most 70%, which
# matters when it is on the CPU too.
_BOUNDARY_FRACTION = 0.25
# The part that may hold weights that are read ahead, on a CPU and on a GPU, and the most that ever does.
_READ_AHEAD_FRACTIONS, _MOST_READ_AHEAD = (0.05, 0.125), 8 * 10**9
# The part of a device's free memory that a window may take. The rest is for allocator slack and communication buffers.
_USABLE_FRACTION = 0.7
# A deeper stage saves under 5% in boundary traffic, and puts more unsaved work at risk. A CPU has no such traffic.
_USEFUL_LAYERS_PER_STAGE = {"cpu": 4, "cuda": 8}
# The weights and Hessians of a stack have at most so many elements, unless it has one member. On a CPU a larger stack
# is no faster. On a GPU this takes about 7 GB to solve.
_STACK_ELEMENTS = {"cpu": 2**23, "cuda": 2**29}
# More panels of a Hessian skip more of its upper triangle; narrower ones multiply less efficiently.
_MOST_PANELS = 16
_NARROWEST_PANEL = {"cpu": 96, "cuda": 1024}
_PANEL_ALIGNMENT = 8
# The number of positions whose logits an evaluation holds at once.
SCORED_POSITIONS = 128

START_SECONDS = 30
# Bytes a second: a node's storage, host to GPU, between a node's GPUs, and between nodes.
_STORAGE, _UPLOAD, _WITHIN_NODE, _BETWEEN_NODES = 2e9, 20e9, 150e9, 25e9
# Bytes of a checkpoint that one core writes and verifies in a second.
_EXPORT_RATE = 0.3e9
# A search for scales tries about this many grids.
_SEARCH_PASSES = 10


@dataclass(frozen=True)
class Rates:
    """What one rank gets done in a second."""

    forward_flops: float
    float32_flops: float
    rounded_weights: float
    # Steps of GPTQ, each of which rounds a column of a whole stack.
    gptq_columns: float
    # Bytes sent to another rank of the node.
    within_node: float
    # Bytes read from or written to the device's memory.
    memory: float


# An H100, estimated at about 40% of its data sheet; and one AVX2 core, as measured.
_GPU = Rates(400e12, 30e12, 30e9, 500e3, _WITHIN_NODE, 2e12)
_CORE = Rates(45e9, 45e9, 0.1e9, 20e3, 1e9, 10e9)


@dataclass(frozen=True)
class MemoryNeed:
    """Estimated bytes on one rank's device."""

    # The weights and the Hessians of one layer of its stage.
    weights: int
    hessians: int
    # The activations of one batch within a layer.
    forward: int
    # For the largest stack, which one rank solves whole on any layout.
    solving: int
    # The merged statistics of the largest dense group.
    largest_hessian: int
    # This rank's share of one layer's merged statistics, which wait to be solved.
    to_solve: int
    # A vision tower, which is unloaded before the first layer comes.
    tower: int = 0
    # For the evaluation, which takes one layer at a time and then the head.
    evaluating: int = 0
    # NCCL's buffers for sends between TP ranks and between stages, which last the whole job.
    connections: int = 0
    # In how many passes over the data the experts are measured. `hessians` and `to_solve` are those of one.
    expert_ranges: int = 1
    # Whether a layer runs again after some of it is solved.
    runs_again: bool = False

    def peak(self, depth: int) -> int:
        """Return the peak with `depth` layers on each stage.

        Weights are unloaded before the statistics are merged, unless the layer runs again.
        """
        running = depth * (self.weights + self.hessians) + self.forward
        merging = depth * self.hessians + max(self.largest_hessian, self.to_solve * (self.to_solve < self.hessians))
        solving = max(0, depth * self.to_solve - self.largest_hessian) + self.solving
        kept = depth * self.weights * self.runs_again
        return self.connections + max(self.tower, self.evaluating, running, kept + max(merging, solving))


def memory_need(workload: Workload, layout: Layout, expert_ranges: int = 1) -> MemoryNeed:
    """Estimate what each phase of the job needs on one rank's device."""
    groups, tp, element = workload.groups, layout.tp, workload.element_bytes
    solving = max(
        _solving_bytes(group, workload) * _stack_size(group, workload, layout, expert_ranges) for group in groups
    )
    solving = max(solving, _solving_bytes(workload.head, workload) if workload.head else 0)
    evaluating = _evaluating_bytes(workload, layout)
    connections = workload.on_gpu * _PEER_BYTES * min(_MOST_PEERS, tp * layout.pp - 1)
    if not workload.samples:
        return MemoryNeed(0, 0, 0, solving, 0, 0, evaluating=evaluating, connections=connections)
    dense = [4 * _statistics_elements(group, workload, tp) for group in groups if group.copies == 1]
    of_experts = sum(
        4 * _statistics_elements(group, workload, tp) * math.ceil(group.copies / (tp * layout.ep * expert_ranges))
        for group in groups
        if group.copies > 1
    )
    pooled = sum(4 * hessian_elements(group, workload, tp) for group in groups if group.copies > 1 and not group.is_row)
    widest = max(group.inputs for group in groups)
    architecture = workload.architecture
    # A rank has room for each expert of all its EP group's tokens, as it does not wait to learn which it holds.
    routed = layout.ep * min(architecture.experts_per_token, math.ceil(architecture.experts / tp))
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
        weights=workload.rank_weights(tp, layout.ep) * element,
        hessians=sum(dense) // tp + of_experts + pooled,
        forward=workload.batch_tokens(layout.dp) * (element * widths + scores),
        solving=solving,
        largest_hessian=max(dense, default=0),
        to_solve=(sum(dense) // tp + of_experts * layout.ep) // layout.dp + pooled,
        tower=architecture.tower_parameters * element,
        evaluating=evaluating,
        connections=connections,
        expert_ranges=expert_ranges,
        runs_again=expert_ranges > 1 or workload.propagate,
    )


def most_in_a_stack(outputs: int, inputs: int, device_type: str) -> int:
    """Return how many experts' groups of this shape are solved at once.

    It does not depend on free memory, so that a job gives the same bytes whenever it runs.
    """
    return max(1, _STACK_ELEMENTS[device_type] // (inputs * (outputs + inputs)))


def _stack_size(group: Group, workload: Workload, layout: Layout, expert_ranges: int = 1) -> int:
    solved_here = math.ceil(group.copies / (layout.tp * layout.dp * expert_ranges))
    return min(solved_here, most_in_a_stack(group.outputs, group.inputs, workload.device_type))


def hessian_panels(width: int, tp: int, device_type: str) -> list[range]:
    """Split a Hessian's columns into the bands in which its lower block triangle is kept.

    There is an even number of them for each TP rank. Some may be empty.
    """
    count = 2 * tp * max(1, min(_MOST_PANELS, width // _NARROWEST_PANEL[device_type]) // (2 * tp))
    edges = [width * index // count // _PANEL_ALIGNMENT * _PANEL_ALIGNMENT for index in range(count)]
    return [range(start, stop) for start, stop in pairwise([*edges, width])]


def hessian_elements(group: Group, workload: Workload, tp: int) -> int:
    """Return how many elements of a group's Hessian the TP group holds in all. An expert's is on a single TP rank."""
    panels = hessian_panels(group.inputs, tp if group.copies == 1 else 1, workload.device_type)
    return workload.with_hessian * sum(len(span) * (group.inputs - span.start) for span in panels)


def _statistics_elements(group: Group, workload: Workload, tp: int) -> int:
    """Return `hessian_elements`, and those of the drift if the job corrects errors."""
    return hessian_elements(group, workload, tp) + workload.propagate * group.inputs * group.drift_width


def _evaluating_bytes(workload: Workload, layout: Layout) -> int:
    if not workload.evaluated:
        return 0
    # Tuning measures sensitivity with all experts on each DP rank.
    need = memory_need(workload.evaluation, replace(layout, ep=1) if workload.tunes else layout)
    architecture = workload.architecture
    decoding = 9 * max(group.weights for group in workload.groups) // 2
    # A checkpoint brings a head of its own, and tuning holds a layer of two models at once.
    heads, models = 1 if workload.candidates and not workload.head else 2, 1 + workload.tunes
    # A CPU holds a 16-bit head as it is, and multiplies by a float32 copy of it.
    is_widened = not workload.on_gpu and workload.stored_dtype != "float32"
    bytes_per_weight = 2 * heads + 4 if is_widened else heads * workload.element_bytes
    # Two models' logits and their logarithms, in float32.
    head = architecture.vocabulary * (architecture.hidden * bytes_per_weight + 16 * SCORED_POSITIONS)
    head += 9 * workload.head.weights // 2 if workload.head else 0
    return max(need.tower, models * need.weights + max(need.forward, decoding), head)


def _solving_bytes(group: Group, workload: Workload) -> int:
    hessian, weight = 4 * group.inputs**2 * workload.with_hessian, 4 * group.weights
    recipes = [recipe for candidate in workload.candidates for recipe in candidate.distinct_recipes]
    smoothed_hessian = hessian * any(recipe.uses_gptq and recipe.smoothing for recipe in recipes)
    # NVFP4's search has the most scales to try.
    copies = 5.75 if any(r.scale_search and r.scheme.weights.scale_format == "e4m3" for r in recipes) else 4.5
    # The peaks while the Hessian is factorized, while codes are chosen, and while the error is measured.
    # A correction holds the drift, as merged and as assembled, and the corrected weight.
    correcting = workload.propagate * (8 * group.inputs * group.drift_width + weight)
    return (
        smoothed_hessian
        + correcting
        + int(
            max(3 * hessian + 2 * weight, 2 * hessian + 3.5 * weight, hessian + copies * weight * workload.with_hessian)
        )
    )


class HostBudget(NamedTuple):
    """The bytes of host memory that a rank may fill."""

    # With the activations between windows, and with weights that are read ahead.
    boundary: int
    read_ahead: int


def host_budget(engine: EngineSection, host_bytes: int, on_gpu: bool) -> HostBudget:
    """Divide a rank's part of the host memory."""
    free = max(0, host_bytes - CUDA_HOST_BYTES * on_gpu)
    boundary = int(free * _BOUNDARY_FRACTION) if engine.boundary_memory is None else engine.boundary_memory
    return HostBudget(boundary, min(_MOST_READ_AHEAD, int(free * _READ_AHEAD_FRACTIONS[on_gpu])))


def read_ahead_bytes(architecture: Architecture, depth: int, dtype: str) -> int:
    """Return the most that is worth holding ahead: a stage's weights of this window, to solve, and of the next."""
    return 2 * depth * architecture.largest_layer.weights * DTYPES[dtype].bytes


def boundary_bytes(workload: Workload, layout: Layout, window: int) -> int:
    """Return the size of a rank's activations between windows: a window's input, and on a lone stage its output."""
    both = layout.pp == 1 and window < workload.architecture.layers
    # With two streams, the source's is also kept at a layer's input and at each of its groups.
    copies = 2 * (1 + both) + 1 + len(workload.groups) if workload.propagate else 1 + both
    return copies * workload.activation_bytes // (layout.tp * layout.dp)


def choose_window(need: MemoryNeed, free_bytes: int, workload: Workload, layout: Layout) -> int:
    """Return how many layers to load at once: what free memory allows, evened out so that no window is a sliver."""
    layers = workload.architecture.layers
    # With a layer for each rank of a stage, all have an equal amount to solve.
    useful = min(layers, max(_USEFUL_LAYERS_PER_STAGE[workload.device_type], layout.tp * layout.dp))
    room = max(free_bytes * _USABLE_FRACTION, need.peak(1))
    depth = max(depth for depth in range(1, useful + 1) if need.peak(depth) <= room)
    windows = math.ceil(layers / (depth * layout.pp))
    return min(layers, math.ceil(layers / (windows * layout.pp)) * layout.pp)


def export_rate(machine: Machine) -> float:
    """Return the bytes of a checkpoint that are written and verified in a second.

    As much is read as is written, so on the many cores of a node with GPUs it is half the storage's rate.
    """
    return _STORAGE / 2 if machine.gpus else min(_STORAGE / 2, _EXPORT_RATE * machine.cores)


def describe_rates(machine: Machine) -> str:
    """Describe the speeds that the estimates of time assume."""
    storage = f"storage at {_STORAGE / 1e9:g} GB/s a node, export at {export_rate(machine) / 1e9:g} GB/s written"
    if not machine.gpus:
        return f"{_CORE.forward_flops / 1e9:g} GFLOP/s a core, {storage}"
    return (
        f"{_GPU.forward_flops / 1e12:g} TFLOP/s in 16 bits and {_GPU.float32_flops / 1e12:g} in float32 on each GPU, "
        f"links of {_WITHIN_NODE / 1e9:g} GB/s within a node and {_BETWEEN_NODES / 1e9:g} between nodes, {storage}"
    )


def window_seconds(
    workload: Workload, machine: Machine, layout: Layout, layers: int, expert_ranges: int = 1
) -> dict[str, float]:
    """Estimate the seconds that each phase takes for a window of so many layers.

    The storage works while the device does, so "load" counts only the time by which it falls behind.
    """
    per_node = max(1, layout.ranks // machine.nodes)
    rates = _rates(workload, machine, per_node)
    depth, need = math.ceil(layers / layout.pp), memory_need(workload, layout)
    solves = [_solve_seconds(workload, group, rates, _stack_size(group, workload, layout)) for group in workload.groups]
    of_layer = sum(seconds * group.copies for seconds, group in zip(solves, workload.groups, strict=True))
    stored = layers * workload.mean_layer * workload.layer_weights * DTYPES[workload.stored_dtype].bytes
    solve = max(layers * workload.mean_layer * of_layer / layout.ranks, *solves)
    if workload.propagate:  # One kind of group is solved after the other.
        solve = sum(each * math.ceil(g.copies / layout.ranks) for each, g in zip(solves, workload.groups, strict=True))
    solve += stored / layout.ranks / _UPLOAD
    # Each weight is read from the storage once, and what its solver reads again is in the node's cache.
    storage = (stored + _journal_fraction(workload) * stored) / machine.nodes / _STORAGE
    if not workload.samples:
        return {"load": max(0, storage - solve), "forward": 0, "merge": 0, "solve": solve}

    def link(span: int) -> float:
        return rates.within_node if span <= per_node else min(rates.within_node, _BETWEEN_NODES)

    # In Megatron's numbering the TP rank changes fastest, then the DP rank, then the PP rank.
    stage_ranks = layout.tp * layout.dp
    batches = math.ceil(workload.samples / layout.dp / workload.batch_size)
    token = _token_flops(workload, layout.tp) / rates.forward_flops
    token += _token_traffic(workload) * (layout.tp - 1) / layout.tp / link(layout.tp)
    # An EP group gathers every token's row, and sums its outputs in float32.
    token += (layout.ep - 1) * workload.architecture.hidden * (workload.element_bytes + 4) / link(layout.tp * layout.ep)
    # Each batch reads and writes all of a rank's Hessians, and reads its weights.
    batch = workload.batch_tokens(layout.dp) * token + (2 * need.hessians + need.weights) / rates.memory
    rounds: float = 2 * expert_ranges if expert_ranges > 1 else 1
    if workload.propagate:
        # Each stream has a whole pass. One that measures a kind of group ends there, on average halfway.
        rounds = 1 + sum(expert_ranges if group.copies > 1 else 1 for group in workload.groups) / 2
    passes = (batches + layout.pp - 1) * depth * rounds
    of_dense = memory_need(workload, replace(layout, ep=max(1, workload.architecture.experts))).hessians
    shared = need.hessians if layout.ep < layout.dp else of_dense
    seconds = {
        "load": depth * need.weights * (layout.ep / layout.dp / _UPLOAD + (layout.ep < layout.dp) / link(stage_ranks)),
        "forward": passes * batch + 2 * workload.activation_bytes / stage_ranks / _UPLOAD,
        "merge": depth * (2 * shared * (1 - 1 / layout.dp) + of_dense * (layout.tp > 1)) / link(stage_ranks),
        "solve": solve,
    }
    return seconds | {"load": seconds["load"] + max(0, storage - sum(seconds.values()))}


def head_seconds(workload: Workload, machine: Machine, layout: Layout) -> float:
    """Estimate the seconds that one rank takes to solve the head, or 0 if that stays unquantized."""
    rates = _rates(workload, machine, max(1, layout.ranks // machine.nodes))
    return _solve_seconds(workload, workload.head, rates, 1) if workload.head else 0


def _journal_fraction(workload: Workload) -> float:
    """Return the size of all candidates' entries, as a fraction of that of the source's weights."""
    bits = sum(min((scheme.weights.bits for scheme in each.schemes), default=0) for each in workload.candidates)
    return bits / 8 / DTYPES[workload.stored_dtype].bytes


def evaluation_seconds(workload: Workload, machine: Machine, layout: Layout) -> float:
    """Estimate the seconds that all passes of the held-out samples take, those of tuning included."""
    one_pass, architecture = workload.evaluation, workload.architecture
    window = window_seconds(one_pass, machine, layout, layout.pp)
    load, forward = (math.ceil(architecture.layers / layout.pp) * window[phase] for phase in ("load", "forward"))
    # The source's pass uses the layers that a calibration loads anyway. The other passes read the journal.
    fraction = _journal_fraction(workload) / len(workload.candidates) if workload.candidates else 1
    loads = (not workload.samples) + (workload.evaluation_passes - 1) * fraction
    head = 2 * one_pass.samples * one_pass.seq_len * architecture.vocabulary * architecture.hidden
    rates = _rates(one_pass, machine, max(1, layout.ranks // machine.nodes))
    return loads * load + workload.evaluation_passes * (forward + head / (layout.tp * layout.dp) / rates.forward_flops)


def _rates(workload: Workload, machine: Machine, per_node: int) -> Rates:
    if machine.gpus:
        return Rates(**{**vars(_GPU), "forward_flops": _GPU.float32_flops}) if workload.element_bytes == 4 else _GPU
    cores = machine.cores / per_node
    scaled = (rate * cores for rate in (_CORE.forward_flops, _CORE.float32_flops, _CORE.rounded_weights))
    forward, float32, rounded = scaled
    return Rates(forward, float32, rounded, _CORE.gptq_columns, _CORE.within_node, _CORE.memory)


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


def _solve_seconds(workload: Workload, group: Group, rates: Rates, stack_size: int) -> float:
    """Estimate the seconds that one such group takes, as a member of a stack of that size."""

    def of(recipe: Recipe) -> float:
        seconds = group.weights * (1 + _SEARCH_PASSES * recipe.scale_search) / rates.rounded_weights
        # The output's energy, and its error unless GPTQ gives that.
        flops = (2 - recipe.uses_gptq) * group.weights * group.inputs * recipe.needs_hessian
        if recipe.smoothing == "awq":
            flops += 2000 * group.inputs**2
        if recipe.corrects_errors:
            flops += group.inputs**3 // 3 + (4 - 2 * group.is_row) * group.weights * group.inputs
        if recipe.uses_gptq:
            flops += group.inputs**3 // 3 + group.weights * group.inputs
            seconds += group.inputs / stack_size / rates.gptq_columns
        return seconds + flops / rates.float32_flops

    return sum(max(map(of, candidate.distinct_recipes), default=0) for candidate in workload.candidates)
