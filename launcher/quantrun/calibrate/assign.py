"""Dividing a window's work: which rank solves a group, in which pass over the data, and in which stack."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

from quantrun.distributed.collectives import Position
from quantrun.distributed.layout import Layout, Window, consecutive_ranges, even_split
from quantrun.models.architecture import Architecture
from quantrun.plan.cost import most_in_a_stack
from quantrun.quant.algorithms import KV_CACHE, GroupId

# Groups of one layer and shape that are measured or solved together: one dense group, or the same of several experts.
Stack = tuple[GroupId, ...]


def expert_of(architecture: Architecture, entry: GroupId) -> int | None:
    return None if entry.group == KV_CACHE else architecture.group(entry).expert


def deal(
    costs: dict[GroupId, int], architecture: Architecture, window: Window, layout: Layout, positions: list[Position]
) -> dict[GroupId, int]:
    """Assign each entry to the rank that will solve it. `positions` are those of all ranks.

    An expert goes to a rank that holds it, so its Hessians are sent nowhere. Of the others the costliest goes first, to
    the least loaded rank. In a tie, a rank of the stage that holds its layer wins.
    """
    ranks = {position: rank for rank, position in enumerate(positions)}
    loads, solving_ranks = [0] * len(positions), {}
    for entry in sorted(costs, key=lambda entry: (expert_of(architecture, entry) is None, -costs[entry])):
        home, experts = window.stage_of(entry.layer), architecture.by_layer[entry.layer].experts
        if experts and (expert := expert_of(architecture, entry)) is not None:
            rank = ranks[Position(expert % layout.tp, home, layout.expert_dp_rank(entry.layer, expert, experts.count))]
        else:
            _, _, rank = min((loads[rank], position.pp_rank != home, rank) for position, rank in ranks.items())
        loads[rank] += costs[entry]
        solving_ranks[entry] = rank
    return dict(sorted(solving_ranks.items()))


def by_expert_range(
    entries: Iterable[GroupId], ranges: int, architecture: Architecture, layout: Layout
) -> list[list[GroupId]]:
    """Divide entries among passes over the data, each of which takes an equal part of every rank's experts.

    The first also takes all that is no expert's.
    """
    holders, passes = layout.tp * layout.ep, [list[GroupId]() for _ in range(ranges)]
    for entry in entries:
        place = (expert_of(architecture, entry) or 0) // holders
        passes[place * ranges // max(1, math.ceil(architecture.experts / holders))].append(entry)
    return list(filter(None, passes)) or [[]]


def stacks_of(
    entries: Iterable[GroupId], architecture: Architecture, device_type: str, treatment: Callable[[GroupId], Hashable]
) -> list[Stack]:
    """Put the experts' groups that are alike and have the same `treatment` into stacks that fit in memory.

    The stacks come by layer, and in each the experts' come last.
    """
    stacks, alike = list[Stack](), defaultdict[Hashable, list[GroupId]](list)
    for entry in sorted(entries, key=lambda entry: expert_of(architecture, entry) or 0):
        if expert_of(architecture, entry) is None:
            stacks.append((entry,))
        else:
            alike[entry.layer, architecture.group(entry).kind, treatment(entry)].append(entry)
    for members in alike.values():
        most = most_in_a_stack(*architecture.group(members[0]).shape, device_type)
        sizes = even_split(len(members), math.ceil(len(members) / most))
        stacks += [tuple(members[part.start : part.stop]) for part in consecutive_ranges(sizes)]
    return sorted(stacks, key=lambda stack: stack[0].layer)
