"""Dealing a window's groups over all ranks, and bringing each one's statistics to its solver."""

from collections.abc import Callable

import torch

from quantrun.engine.collectives import Mesh, Position
from quantrun.engine.shares import MergedShares, Share, Sharing
from quantrun.families import GroupId
from quantrun.planning.layout import Window
from quantrun.solvers.statistics import CacheStatistics


def deal(costs: dict[GroupId, int], rank_stages: list[int], stage_of_layer: Callable[[int], int]) -> dict[GroupId, int]:
    """A rank for each group: costliest first, to the least loaded rank, of its own stage if there is a tie."""
    loads = [0] * len(rank_stages)
    solving_ranks = {}
    for group in sorted(costs, key=lambda group: -costs[group]):
        home = stage_of_layer(group.layer)
        _, _, rank = min((loads[rank], stage != home, rank) for rank, stage in enumerate(rank_stages))
        loads[rank] += costs[group]
        solving_ranks[group] = rank
    return dict(sorted(solving_ranks.items()))


def merge_to_solvers(
    shares: dict[GroupId, Share],
    sharings: dict[GroupId, Sharing],
    solving_ranks: dict[GroupId, int],
    window: Window,
    mesh: Mesh,
) -> dict[GroupId, MergedShares]:
    """The statistics of the groups that this rank solves. Empties `shares` as it goes.

    All ranks walk the groups in one order, with or without samples, so no two can wait for each other.
    Replicas merge by all-reduce: unlike a reduce, its rounding does not depend on who solves.
    """
    for group in sorted(shares):
        parts = sharings[group].parts(mesh.position.shard - sharings[group].first_shard)
        for tensor, part in zip(shares[group].tensors, parts, strict=True):
            mesh.merge_replicas(tensor, part.merge)

    merged = {}
    for group, sharing in sorted(sharings.items()):
        own = shares.pop(group).tensors if group in shares else []
        solver = solving_ranks[group]
        stage, replica = window.stage_of(group.layer), mesh.positions[solver].replica
        holders = [mesh.rank_at(Position(sharing.first_shard + n, stage, replica)) for n in range(sharing.shards)]
        if solver == mesh.world.rank:
            received = [
                own
                if holder == solver
                else [mesh.receive(part.shape, part.dtype, holder) for part in sharing.parts(shard)]
                for shard, holder in enumerate(holders)
            ]
            merged[group] = MergedShares(sharing, received)
        elif mesh.world.rank in holders:
            for tensor in own:
                mesh.send(tensor, solver)
    return merged


def merge_caches(
    own: dict[int, CacheStatistics], layers: list[int], width: int, mesh: Mesh
) -> dict[int, CacheStatistics]:
    """They are small, so every rank gets them all."""
    if not layers:
        return {}
    tokens = torch.tensor([own[layer].tokens if layer in own else 0 for layer in layers], device=mesh.device)
    maxima = torch.zeros(len(layers), 2, width, device=mesh.device)
    for layer, cache in own.items():
        maxima[layers.index(layer)] = torch.stack([cache.key_max, cache.value_max])
    mesh.merge_world(tokens, "sum")
    mesh.merge_world(maxima, "max")
    return {layer: CacheStatistics(int(tokens[index]), *maxima[index]) for index, layer in enumerate(layers)}
