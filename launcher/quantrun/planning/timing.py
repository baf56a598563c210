"""Rough times, from counts of operations and bytes and from rates that the plan states."""

import math
from dataclasses import dataclass

from quantrun.algorithms import Recipe
from quantrun.planning.layout import Layout
from quantrun.planning.memory import gram_elements, memory_need
from quantrun.planning.workload import Group, Machine, Workload
from quantrun.sources.headers import DTYPES

START_SECONDS = 30
# Bytes a second: a node's storage, host to GPU, between a node's GPUs, between nodes, and of an export's output.
_STORAGE, _UPLOAD, _WITHIN_NODE, _BETWEEN_NODES, EXPORT_RATE = 2e9, 10e9, 150e9, 25e9, 0.25e9
# A search for scales tries about this many grids.
_SEARCH_PASSES = 10


@dataclass(frozen=True)
class Rates:
    """Of one rank."""

    forward_flops: float
    float32_flops: float
    rounded_weights: float
    gptq_columns: float
    within_node: float


# An H100 at about 40% of its data sheet, never measured; and one AVX2 core, as measured.
_GPU = Rates(400e12, 30e12, 30e9, 50e3, _WITHIN_NODE)
_CORE = Rates(45e9, 45e9, 0.1e9, 20e3, 1e9)


def describe_rates(machine: Machine) -> str:
    storage = f"storage at {_STORAGE / 1e9:g} GB/s a node, export at {EXPORT_RATE / 1e9:g} GB/s written"
    if not machine.gpus:
        return f"{_CORE.forward_flops / 1e9:g} GFLOP/s a core, {storage}"
    return (
        f"{_GPU.forward_flops / 1e12:g} TFLOP/s in 16 bits and {_GPU.float32_flops / 1e12:g} in float32 on each GPU, "
        f"links of {_WITHIN_NODE / 1e9:g} GB/s within a node and {_BETWEEN_NODES / 1e9:g} between nodes, {storage}"
    )


def window_seconds(workload: Workload, machine: Machine, layout: Layout, layers: int) -> dict[str, float]:
    """By phase, for a window of so many layers."""
    per_node = max(1, layout.ranks // machine.nodes)
    rates = _rates(workload, machine, per_node)
    depth, need = math.ceil(layers / layout.pp), memory_need(workload, layout)
    stored = workload.layer_weights * DTYPES[workload.stored_dtype].bytes
    solves = [_solve_seconds(workload, group, rates) for group in workload.groups]
    all_solves = layers * sum(seconds * group.copies for seconds, group in zip(solves, workload.groups, strict=True))
    # Solvers read their weights again, and write about a quarter as much.
    solve = max(all_solves / layout.ranks, *solves) + 1.25 * layers * stored / machine.nodes / _STORAGE
    if not workload.samples:
        return {"load": 0, "forward": 0, "merge": 0, "solve": solve}

    def link(span: int) -> float:
        return rates.within_node if span <= per_node else min(rates.within_node, _BETWEEN_NODES)

    # Megatron numbers shards first, then replicas, then stages.
    stage_ranks = layout.tp * layout.dp
    read = min(layers, depth * math.ceil(per_node / stage_ranks)) * stored * min(1, per_node / layout.tp)
    batches = math.ceil(workload.samples / layout.dp / workload.batch_size)
    token = _token_flops(workload) / layout.tp / rates.forward_flops
    token += _token_traffic(workload) * (layout.tp - 1) / layout.tp / link(layout.tp)
    passes = (batches + layout.pp - 1) * depth * workload.batch_tokens(layout.dp) * (1 + workload.propagate)
    return {
        "load": read / _STORAGE + depth * need.weights / _UPLOAD,
        "forward": passes * token + 2 * workload.activation_bytes / stage_ranks / _UPLOAD,
        "merge": depth * need.grams * (2 - 1 / layout.dp) / link(stage_ranks),
        "solve": solve,
    }


def evaluation_seconds(workload: Workload, machine: Machine, layout: Layout) -> float:
    own, architecture = workload.evaluation, workload.architecture
    window = window_seconds(own, machine, layout, layout.pp)
    load, forward = (math.ceil(architecture.layers / layout.pp) * window[phase] for phase in ("load", "forward"))
    bits = max((scheme.weights.bits for own in workload.candidates for scheme in own.schemes), default=16)
    # The source's pass rides along with the calibration. The others read the journal.
    loads = (not workload.samples) + (workload.evaluation_passes - 1) * bits / 8 / DTYPES[workload.stored_dtype].bytes
    head = 2 * own.samples * own.seq_len * architecture.vocabulary * architecture.hidden / (layout.tp * layout.dp)
    rates = _rates(own, machine, max(1, layout.ranks // machine.nodes))
    return loads * load + workload.evaluation_passes * (forward + head / rates.forward_flops)


def _rates(workload: Workload, machine: Machine, per_node: int) -> Rates:
    if machine.gpus:
        return Rates(**{**vars(_GPU), "forward_flops": _GPU.float32_flops}) if workload.element_bytes == 4 else _GPU
    cores = machine.cores / per_node
    scaled = (rate * cores for rate in (_CORE.forward_flops, _CORE.float32_flops, _CORE.rounded_weights))
    forward, float32, rounded = scaled
    return Rates(forward, float32, rounded, _CORE.gptq_columns, _CORE.within_node)


def _token_flops(workload: Workload) -> float:
    architecture = workload.architecture
    linears = sum(2 * group.passes * (group.weights + gram_elements(group, workload, 1)) for group in workload.groups)
    return linears + 2 * workload.seq_len * architecture.heads * architecture.head_dim


def _token_traffic(workload: Workload) -> int:
    """Two all-reduces of float32 in a layer, and for H the inputs of its row-parallel linears."""
    hidden, intermediate = workload.architecture.hidden, workload.architecture.intermediate
    return 4 * 4 * hidden + workload.element_bytes * workload.with_gram * (hidden + intermediate)


def _solve_seconds(workload: Workload, group: Group, rates: Rates) -> float:
    def of(recipe: Recipe) -> float:
        seconds = group.weights * (1 + _SEARCH_PASSES * recipe.scale_search) / rates.rounded_weights
        flops = 2 * group.weights * group.inputs * recipe.needs_gram
        if recipe.smoothing == "awq":
            flops += 2000 * group.inputs**2
        if recipe.uses_gptq:
            flops += group.inputs**3 // 3 + group.weights * group.inputs
            seconds += group.inputs / rates.gptq_columns
        return seconds + flops / rates.float32_flops

    return sum(max(map(of, candidate.distinct_recipes), default=0) for candidate in workload.candidates)
