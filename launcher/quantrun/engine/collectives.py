"""Every exchange between ranks that is not Megatron's own.

gloo forgives what NCCL does not, so the rules are kept here: tensors are contiguous and on the rank's
device, objects travel over gloo, and all ranks make their calls in one agreed order.
"""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal, NamedTuple, TypeVar, cast
from unittest import mock

import torch
import torch.distributed as dist

from quantrun.engine.megatron import forget_groups, parallel_state
from quantrun.environment import started_ranks
from quantrun.errors import Refusal, RunFailure, Stopped, first_line
from quantrun.planning.layout import Layout

Value = TypeVar("Value")

# Rank 0 may download for hours. A dead peer still shows at once, as a closed connection.
_PREPARATION_TIMEOUT = timedelta(days=2)
# A rank's watch ends a wait first, as it can name the rank that is late.
_TIMEOUT_MARGIN_MINUTES = 1
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe")
_REDUCTIONS = {"sum": dist.ReduceOp.SUM, "max": dist.ReduceOp.MAX}


def follows_from_a_peer(error: Exception) -> bool:
    return isinstance(error, dist.DistError) or (
        isinstance(error, RuntimeError) and bool(_LOST_PEER.search(str(error)))
    )


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    timeout_minutes: float
    _objects: dist.ProcessGroup
    _preparation: dist.ProcessGroup

    def share(self, value: Value) -> list[Value]:
        """Every rank's `value`, in rank order."""
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._objects)
        return values

    def any(self, condition: bool) -> bool:
        return any(self.share(condition))

    def refuse_together(self, problem: str | None) -> None:
        """If any rank has a problem, all raise the first."""
        if first := next(filter(None, self.share(problem)), None):
            raise self._refusal(Refusal(first))

    def _refusal(self, shared: Refusal) -> Refusal:
        shared.said_elsewhere = self.rank != 0
        return shared

    def from_rank_zero(self, compute: Callable[[], Value]) -> Value:
        """Compute on rank 0 alone. Every rank gets its result, or its refusal."""
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome[0] = compute()
            except Refusal as refusal:
                outcome[0] = refusal
        dist.broadcast_object_list(outcome, src=0, group=self._preparation)
        if isinstance(outcome[0], Refusal):
            raise self._refusal(outcome[0])
        return cast(Value, outcome[0])

    def from_callers_code(self, compute: Callable[[], Value]) -> Value:
        """Like `from_rank_zero`. The caller may catch a failure and live on, so that reaches all ranks too."""
        raised: list[Exception] = []

        def guarded() -> tuple[Any, str | None]:
            # compressed-tensors, for one, would share the loading of a model among all ranks.
            with mock.patch.object(dist, "is_initialized", lambda: False):
                try:
                    return compute(), None
                except Refusal:
                    raise
                except Exception as error:
                    raised.append(error)
                    return None, f"rank 0 failed with {type(error).__name__}: {first_line(error)}"

        value, failure = self.from_rank_zero(guarded)
        if failure:
            raise raised[0] if raised else RunFailure(failure)
        return cast(Value, value)


def _join(device: torch.device, timeout: timedelta) -> None:
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if dist.is_initialized():
        # gloo would take a GPU's tensor for host memory when it sends one.
        if device.type == "cuda" and dist.get_world_size() > 1 and "nccl" not in dist.get_backend_config():
            raise Refusal("this program's process group lacks NCCL. Make it with 'nccl', or set engine.device to cpu.")
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    if started_ranks():
        dist.init_process_group(backend, timeout=timeout)
    else:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1, timeout=timeout)


def join_for_good(device: torch.device, timeout_minutes: float) -> None:
    """For a program that goes on. torchrun's ranks cannot safely meet a second time, as its store keeps the first."""
    _join(device, timedelta(minutes=timeout_minutes + _TIMEOUT_MARGIN_MINUTES))


@contextmanager
def joined_world(device: torch.device, timeout_minutes: float) -> Iterator[World]:
    """Join torchrun's ranks, or be the only one. A process group that the caller made is used and left.

    After a failure among peers nothing is torn down: that could wait on dead peers, and would have the living ones
    report a lost connection before the cause is on record.
    """
    timeout_minutes += _TIMEOUT_MARGIN_MINUTES
    timeout = timedelta(minutes=timeout_minutes)
    owned = not dist.is_initialized()
    _join(device, timeout)
    groups: list[Any] = [dist.new_group(backend="gloo", timeout=limit) for limit in (timeout, _PREPARATION_TIMEOUT)]

    def leave() -> None:
        for group in [None] if owned else groups:
            dist.destroy_process_group(group)

    try:
        yield World(dist.get_rank(), dist.get_world_size(), device, timeout_minutes, *groups)
    except Exception as error:
        # These two are raised on all ranks alike.
        if isinstance(error, Refusal | Stopped) or dist.get_world_size() == 1:
            leave()
        raise
    leave()


class Position(NamedTuple):
    shard: int
    stage: int
    replica: int


class Mesh:
    """The world as Megatron arranges it into tensor-, pipeline- and data-parallel groups."""

    def __init__(self, world: World, layout: Layout) -> None:
        self.world, self.layout, self.device = world, layout, world.device
        parallel_state.initialize_model_parallel(
            layout.tp,
            layout.pp,
            distributed_timeout_minutes=world.timeout_minutes,
            create_gloo_process_groups=False,
        )
        self._shards = parallel_state.get_tensor_model_parallel_group()
        self._stages = parallel_state.get_pipeline_model_parallel_group()
        self._replicas = parallel_state.get_data_parallel_group()
        self.position = Position(self._shards.rank(), self._stages.rank(), self._replicas.rank())
        self.positions = world.share(self.position)
        self._ranks = {position: rank for rank, position in enumerate(self.positions)}
        self._shard_hosts = self._host_group_of_shards() if layout.tp > 1 else None
        # NCCL needs a group's first call to involve all its ranks, which sends and receives do not.
        # It also takes its buffers then, and memory is still free.
        for group in (None, self._stages, self._shards, self._replicas):
            dist.all_reduce(torch.zeros(1, device=self.device), group=group)

    def _host_group_of_shards(self) -> Any:
        firsts = [position for position in self.positions if position.shard == 0]
        members = [[self.rank_at(first._replace(shard=shard)) for shard in range(self.layout.tp)] for first in firsts]
        timeout = timedelta(minutes=self.world.timeout_minutes)
        return dist.new_subgroups_by_enumeration(members, timeout, backend="gloo")[0]

    def close(self) -> None:
        for group in filter(None, [self._shard_hosts, *reversed(forget_groups())]):
            dist.destroy_process_group(group)

    def rank_at(self, position: Position) -> int:
        return self._ranks[position]

    def gather_channels(self, local: torch.Tensor) -> torch.Tensor:
        """[tokens, channels / tp] on each shard -> [tokens, channels] on all."""
        if self.layout.tp == 1:
            return local
        parts = [torch.empty_like(local, memory_format=torch.contiguous_format) for _ in range(self.layout.tp)]
        dist.all_gather(parts, self._ready(local.contiguous()), group=self._shards)
        return torch.cat(parts, dim=1)

    def broadcast_from_shard(self, tensor: torch.Tensor, shard: int) -> None:
        if self.layout.tp > 1:
            source = self.rank_at(self.position._replace(shard=shard))
            dist.broadcast(self._ready(tensor), src=source, group=self._shards)

    def sum_over_shards(self, tensor: torch.Tensor) -> None:
        if self.layout.tp > 1:
            dist.all_reduce(self._ready(tensor), group=self._shards)

    def any_shard(self, condition: bool) -> bool:
        """Between the hosts, since it is asked for every batch and must not wait for the GPUs."""
        if self._shard_hosts is None:
            return condition
        flag = torch.tensor([int(condition)])
        dist.all_reduce(flag, op=dist.ReduceOp.MAX, group=self._shard_hosts)
        return bool(flag)

    def broadcast(self, tensor: torch.Tensor, rank: int) -> None:
        dist.broadcast(self._ready(tensor), src=rank)

    def merge_replicas(self, tensor: torch.Tensor, operation: Literal["sum", "max"]) -> None:
        if self.layout.dp > 1:
            dist.all_reduce(self._ready(tensor), op=_REDUCTIONS[operation], group=self._replicas)

    def merge_world(self, tensor: torch.Tensor, operation: Literal["sum", "max"]) -> None:
        dist.all_reduce(self._ready(tensor), op=_REDUCTIONS[operation])

    def send(self, tensor: torch.Tensor, rank: int) -> None:
        self._exchange(dist.isend, tensor, rank)

    def receive(self, shape: tuple[int, ...], dtype: torch.dtype, rank: int) -> torch.Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=self.device)
        self._exchange(dist.irecv, tensor, rank)
        return tensor

    def _exchange(self, operation: Callable[..., Any], tensor: torch.Tensor, rank: int) -> None:
        # As a batch it reuses the world's communicator; alone, NCCL would build one for each pair of ranks.
        for request in dist.batch_isend_irecv([dist.P2POp(operation, self._ready(tensor), rank)]):
            request.wait()

    def _ready(self, tensor: torch.Tensor) -> torch.Tensor:
        assert tensor.device == self.device and tensor.is_contiguous()
        return tensor


@contextmanager
def arranged(world: World, layout: Layout) -> Iterator[Mesh]:
    """As in `joined_world`, nothing is torn down after a failure among peers."""
    mesh = Mesh(world, layout)
    try:
        yield mesh
    except Exception as error:
        # These two are raised on all ranks alike, and the process may go on to another job.
        if isinstance(error, Refusal | Stopped) or world.size == 1:
            mesh.close()
        raise
    mesh.close()
