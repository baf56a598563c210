"""How a server divides a model among its ranks, and which group and block sizes survive that."""

from collections.abc import Iterable

from quantrun.algorithms import Candidate
from quantrun.planning.layout import possible_tps, tp_problem
from quantrun.schemes import NumberFormat
from quantrun.sources.architecture import Architecture


def blocked_lengths(
    weights: NumberFormat, linears: Iterable[str], architecture: Architecture, tp: int
) -> dict[str, int]:
    """The lengths that the group size must divide, each with words for it."""
    where = "" if tp == 1 else f" on each of {tp} serving ranks"
    lengths = {}
    for path in linears:
        rows, columns = architecture.rank_slice(path, tp, rank=0)
        lengths[f"{len(columns)} inputs of {path}{where}"] = len(columns)
        if weights.granularity == "block":
            lengths[f"{len(rows)} outputs of {path}{where}"] = len(rows)
    return lengths


def split_problem(candidate: Candidate, architecture: Architecture, tp: int) -> str | None:
    """Why the candidate cannot be served at this TP. Completes '--inference-tp N ...'."""
    if problem := tp_problem(tp, architecture):
        return problem
    for weights, group in dict.fromkeys((r.scheme.weights, g.group) for g, r in candidate.recipes.items()):
        lengths = blocked_lengths(weights, architecture.family.group(group).linears, architecture, tp)
        for place, length in lengths.items():
            if weights.group_size and length % weights.group_size:
                return f"leaves {place}, which the group size {weights.group_size} does not divide"
    return None


def serving_tps(candidate: Candidate, architecture: Architecture) -> tuple[int, ...]:
    return tuple(tp for tp in possible_tps(architecture) if not split_problem(candidate, architecture, tp))
