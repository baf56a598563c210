"""How much a job writes: its journal and each checkpoint."""

import math

from quantrun.algorithms import Candidate
from quantrun.families import GroupId
from quantrun.planning.plan import Plan
from quantrun.planning.targets import Target
from quantrun.schemes import Scheme
from quantrun.sources.architecture import Architecture
from quantrun.sources.headers import DTYPES

# A tensor's line in the header of its file.
_HEADER_BYTES = 105


def journal_bytes(plan: Plan) -> int:
    architecture, element = plan.source.architecture, DTYPES[plan.source.dtype].bytes
    return sum(
        copies * _linear_bytes(shape, candidate.recipes[group].scheme, "journal", element)
        for candidate in plan.candidates
        for group in candidate.recipes
        for shape, copies in _linears(architecture, group, 1)
    )


def checkpoint_bytes(plan: Plan, target: Target) -> int:
    architecture, element, tp = plan.source.architecture, DTYPES[plan.source.dtype].bytes, 1
    vocabularies = 1 if architecture.tied else 2
    if target.format == "trtllm":
        element, tp, vocabularies = 2, plan.job.output.inference_tp, 2
    # Each serving rank of a trtllm checkpoint holds these whole.
    vectors = [*architecture.norm_widths().values(), *(architecture.linear_shapes()[p][0] for p in architecture.biased)]
    small = tp * architecture.layers * sum(width * element + _HEADER_BYTES for width in vectors)
    plain = vocabularies * architecture.vocabulary * architecture.hidden + architecture.other_parameters
    plain += sum(map(math.prod, list(architecture.tables().values())[1:]))
    plain += len(architecture.expert_layers) * architecture.experts * architecture.hidden
    beside = sum(file.stat().st_size for file in plan.source.side_files().values())
    linears = _linears_bytes(architecture, target.candidate, target.format, element, tp)
    return linears + plain * element + small + beside


def _linears_bytes(architecture: Architecture, candidate: Candidate, format_name: str, element: int, tp: int) -> int:
    total = 0
    for group in architecture.group_ids():
        recipe = candidate.recipes.get(group)
        for shape, copies in _linears(architecture, group, tp):
            plain = math.prod(shape) * element + _HEADER_BYTES
            if format_name == "nemo":  # Decoded weights, and a float32 for each of their scales but NVFP4's.
                weights = recipe.scheme.weights if recipe and recipe.scheme.weights.scale_format == "model" else None
                total += copies * (plain + (4 * math.prod(weights.scale_shape(*shape)) if weights else 0))
                continue
            total += copies * (_linear_bytes(shape, recipe.scheme, format_name, element) if recipe else plain)
    return total


def _linears(architecture: Architecture, group_id: GroupId, tp: int) -> list[tuple[tuple[int, int], int]]:
    """The shape that a serving rank holds of each linear, and how many there are of it."""
    group = architecture.family.group(group_id.group)
    slices = [architecture.rank_slice(path, tp, 0) for path in group.linears]
    return [((len(rows), len(columns)), tp) for rows, columns in slices]


def _linear_bytes(shape: tuple[int, int], scheme: Scheme, format_name: str, element: int) -> int:
    weights = scheme.weights
    bits, scales = weights.bits, math.prod(weights.scale_shape(*shape))
    scale_bytes: float = {"hf": element, "journal": element, "gptq": 2}.get(format_name, 4)
    if weights.scale_format != "model":
        scale_bytes = 4 if (format_name, weights.scale_format) == ("journal", "e8m0") else 1
    if format_name == "journal":
        bits = 4 if weights.kind == "int" and bits <= 4 else 8
    if format_name == "gptq" or not weights.symmetric:
        scale_bytes += 1 if format_name == "journal" else bits / 8
    # g_idx, or a vector of ones that the engine expects.
    per_input = {"gptq": 4, "trtllm": 2 * (weights.kind == "int")}.get(format_name, 0)
    return int(math.prod(shape) * bits / 8 + scales * scale_bytes + shape[1] * per_input) + 3 * _HEADER_BYTES
