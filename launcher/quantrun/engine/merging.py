"""Dealing a window's groups over all ranks, and bringing each one's statistics to its solver."""

from collections.abc import Callable

import torch

from quantrun.engine.collectives import Mesh, Position
from quantrun.engine.shares import Share, Sharing
from quantrun.journal import GroupId
from quantrun.planning.layout import Window


def deal(costs: dict[GroupId, int], rank_stages: list[int], stage_of_layer: Callable[[int], int]) -> dict[GroupId, int]:
    """A rank for each group: costliest first, to the least loaded rank, of its own stage if there is a tie."""
    loads = [0] * len(rank_stages)
    solvers = {}
    for group in sorted(costs, key=lambda group: -costs[group]):
        home = stage_of_layer(group.layer)
        _, _, rank = min((loads[rank], stage != home, rank) for rank, stage in enumerate(rank_stages))
        loads[rank] += costs[group]
        solvers[group] = rank
    return dict(sorted(solvers.items()))


def merge_to_solvers(
    shares: dict[GroupId, Share],
    solvers: dict[GroupId, int],
    sharings: dict[str, Sharing],
    window: Window,
    mesh: Mesh,
) -> dict[GroupId, list[list[torch.Tensor]]]:
    """Every shard's merged share of the groups that this rank solves. Empties `shares` as it goes.

    All ranks walk the groups in one order, with or without samples, so no two can wait for each other.
    Replicas merge by all-reduce: unlike a reduce, its rounding does not depend on who solves.
    """
    own_shard = mesh.position.shard
    for group in solvers:
        if group in shares:
            for tensor, part in zip(shares[group].tensors, sharings[group.group].parts(own_shard), strict=True):
                mesh.merge_replicas(tensor, part.merge)

    merged = {}
    for group, solver in solvers.items():
        own = shares.pop(group).tensors if group in shares else []
        stage, replica = window.stage_of(group.layer), mesh.positions[solver].replica
        holders = [mesh.rank_at(Position(shard, stage, replica)) for shard in range(mesh.layout.tp)]
        if solver == mesh.world.rank:
            merged[group] = [
                own
                if holder == solver
                else [mesh.receive(part.shape, part.dtype, holder) for part in sharings[group.group].parts(shard)]
                for shard, holder in enumerate(holders)
            ]
        elif mesh.world.rank in holders:
            for tensor in own:
                mesh.send(tensor, solver)
    return merged
