"""Spreading work over this machine's cores, in processes that are forked from this one.

Threads would take turns at the interpreter's lock, and new interpreters would each have to import torch and open the
model. multiprocessing's pools hang, or need SIGTERM, once a worker is killed, and in a job that signal means "save".
"""

import ctypes
import gc
import os
import signal
import warnings
from collections.abc import Callable, Generator, Sequence
from contextlib import ExitStack, suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

import torch

from quantrun.errors import RunFailure
from quantrun.process.host import free_host_memory, granted_cores

Item = TypeVar("Item")
Result = TypeVar("Result")

# Handling a tensor of any size takes about as long as moving this many bytes.
TENSOR_COST = 2**19
# Less work than this, in bytes, does not repay a fork.
_COST_PER_WORKER = 2**27
# What a worker comes to hold of its parent's memory, as it touches pages.
_WORKER_BYTES = 2**28
_MOST_WORKERS = 32
_PR_SET_PDEATHSIG = 1


def in_workers(
    work: Callable[[Item], Result], items: Sequence[Item], costs: Sequence[int], item_bytes: int = 0
) -> Generator[Result, None, None]:
    """Yield the result of `work` for each item, in order. It must not use a GPU, and changes nothing in this process.

    `costs` are in bytes moved, and `item_bytes` is the most memory that an item takes. The workers together take at
    most half of the free memory. Close the iterator to end them.
    """
    count = min(granted_cores(), _MOST_WORKERS, len(items), sum(costs) // _COST_PER_WORKER)
    if count < 2 or (count := min(count, free_host_memory() // 2 // (_WORKER_BYTES + item_bytes))) < 2:
        yield from map(work, items)
        return
    loads, workers = [0] * count, []
    for cost in costs:
        workers.append(loads.index(min(loads)))
        loads[workers[-1]] += cost
    with ExitStack() as held:
        shares = ([item for item, worker in zip(items, workers, strict=True) if worker == n] for n in range(count))
        pipes = [_start(work, share, held) for share in shares]
        for worker in workers:
            try:
                result, error = pipes[worker].recv()
            except EOFError:
                raise RunFailure("a worker process was killed. Memory may have run out.") from None
            if error:
                raise error
            yield result


def _start(work: Callable[[Item], Any], items: list[Item], held: ExitStack) -> Connection:
    """Fork a worker that lives until `held` closes at the latest, and return the pipe on which its results come."""
    (results, to_parent), parent = Pipe(duplex=False), os.getpid()
    with to_parent:
        held.enter_context(results)
        # Python warns of locks that other threads hold. A worker uses none of the watchdog's or the progress bar's.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning), ExitStack() as collecting:
            # Collecting one of the parent's tensors on a GPU would call CUDA, which a forked process cannot.
            if gc.isenabled():
                collecting.callback(gc.enable)
            gc.disable()
            if not (child := os.fork()):
                gc.freeze()
        if not child:
            _serve(work, items, to_parent, parent)
    held.callback(_end, child)
    return results


def _serve(work: Callable[[Item], Any], items: list[Item], to_parent: Connection, parent: int) -> NoReturn:
    try:
        # The parent takes the signals, and a worker must not write on after the parent was killed.
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {signal.SIGTSTP})
        if prctl := getattr(ctypes.CDLL(None), "prctl", None):
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        torch.set_num_threads(1)  # OpenMP's threads are not forked.
        for item in items if os.getppid() == parent else ():
            to_parent.send((work(item), None))
    except Exception as error:
        to_parent.send((None, error))
    finally:
        os._exit(0)


def _end(child: int) -> None:
    with suppress(ProcessLookupError, ChildProcessError):  # A caller that ignores SIGCHLD leaves none to wait for.
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
