"""Noting every call that reaches a process group, Megatron's too, and holding the notes to NCCL's rules."""

from contextlib import ExitStack, contextmanager
from typing import NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

from tests.support.simulated_gpu import is_on_gpu

_METHODS = ("allreduce", "broadcast", "allgather", "all_gather_single", "send", "recv", "barrier")
_OTHER_METHODS = ("reduce", "gather", "scatter", "reduce_scatter", "alltoall", "alltoall_base")
_DTYPES = {"bool", "int8", "uint8", "int32", "int64", "float16", "bfloat16", "float32", "float64"}


class Call(NamedTuple):
    group: str
    members: tuple
    # False for a group that is gloo's on a GPU too.
    is_nccl: bool
    method: str
    # Those who take part: all members, or a sender and a receiver.
    ranks: tuple
    # Each tensor's shape and dtype.
    tensors: tuple
    faults: tuple


def _flat(value):
    if isinstance(value, list):
        return [tensor for item in value for tensor in _flat(item)]
    return [value] if isinstance(value, torch.Tensor) else []


@contextmanager
def noted_calls():
    calls, of_gloo, new_group = [], set(), dist.new_group

    def noting_new_group(*arguments, **options):
        group = new_group(*arguments, **options)
        if options.get("backend") == "gloo" and isinstance(group, dist.ProcessGroup):
            of_gloo.add(group.group_name)
        return group

    def noting(method, original):
        def call(group, *arguments, **options):
            members, tensors = tuple(dist.get_process_group_ranks(group)), _flat(list(arguments))
            is_nccl, kind, ranks = group.group_name not in of_gloo, method, members
            if method in ("send", "recv"):
                kind, ranks = "transfer", (dist.get_rank(), members[arguments[1]])[:: 1 if method == "send" else -1]
            described = tuple((tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")) for tensor in tensors)
            faults = {
                "is on the wrong device": any(is_on_gpu(tensor) != is_nccl for tensor in tensors),
                "is not contiguous": not all(tensor.is_contiguous() for tensor in tensors),
                "has a dtype that NCCL lacks": is_nccl and any(dtype not in _DTYPES for _, dtype in described),
            }
            found = tuple(fault for fault, is_there in faults.items() if is_there)
            calls.append(Call(group.group_name, members, is_nccl, kind, ranks, described, found))
            return original(group, *arguments, **options)

        return call

    with ExitStack() as patches:
        for module in (dist, dist.distributed_c10d):
            patches.enter_context(mock.patch.object(module, "new_group", noting_new_group))
        for method in (*_METHODS, *_OTHER_METHODS):
            patched = noting(method, getattr(dist.ProcessGroup, method))
            patches.enter_context(mock.patch.object(dist.ProcessGroup, method, patched))
        yield calls


def replay(calls_by_rank):
    """As if each call blocked its rank until all others had made the same one. Returns how many met."""
    queues, opened, met = [list(reversed(calls)) for calls in calls_by_rank], set(), 0
    while heads := [queue[-1] for queue in queues if queue]:
        ready = [call for call in heads if all(queues[rank][-1:] == [call] for rank in call.ranks)]
        assert ready, f"the ranks wait for each other: {heads}"
        call = ready[0]
        assert not call.faults, call
        # Its communicator is made in the first call.
        assert not call.is_nccl or call.group in opened or set(call.ranks) == set(call.members), f"not first: {call}"
        opened.add(call.group)
        for rank in call.ranks:
            queues[rank].pop()
        met += 1
    return met
