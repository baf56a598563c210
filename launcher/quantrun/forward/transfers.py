"""Moving activations between the GPU, host memory and disk, without making the GPU wait."""

import tempfile
from collections import deque
from pathlib import Path
from typing import IO

import torch

from quantrun.models.weights import HOST

# The smallest copy to the GPU that is tracked, and how much pinned memory such copies may hold before the host waits.
_LEAST_COUNTED_BYTES, _MOST_PINNED_BYTES = 2**20, 2**28
# The host may be this many batches ahead of the GPU.
_MOST_ARRIVING = 2

# Copies to the GPU that may still hold pinned memory: the event after each, and its size.
_pending_copies: deque[tuple[torch.cuda.Event, int]] = deque()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy a host tensor to `device` asynchronously, through pinned memory.

    It waits only if the host is far ahead of the GPU, since torch never gives pinned memory back.
    """
    if device == HOST:
        return tensor
    copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    if tensor.nbytes >= _LEAST_COUNTED_BYTES:
        _pending_copies.append((copied := torch.cuda.Event(), tensor.nbytes))
        copied.record()
        while len(_pending_copies) > 2 and sum(size for _, size in _pending_copies) > _MOST_PINNED_BYTES:
            _pending_copies.popleft()[0].synchronize()
    return copy


class Arriving:
    """A tensor on its way from a GPU to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._pinned = tensor.to(HOST, non_blocking=True)
        self._copied = torch.cuda.Event()
        self._copied.record()

    def result(self) -> torch.Tensor:
        """Wait for the tensor, and return a copy in ordinary memory.

        torch rounds pinned blocks up to a power of two, and never gives them back.
        """
        self._copied.synchronize()
        return torch.empty(self._pinned.shape, dtype=self._pinned.dtype).copy_(self._pinned)


class BoundaryStore:
    """Keeps the activations between windows in numbered slots: in host memory up to a budget, and on disk beyond it.

    A slot reuses its place on disk for whatever fits there.
    """

    def __init__(self, memory_budget: int, spill_dir: Path) -> None:
        self.spilled_bytes = 0
        self._room = memory_budget
        self._spill_dir = spill_dir
        self._arriving: dict[int, Arriving] = {}
        self._in_memory: dict[int, torch.Tensor] = {}
        self._places: dict[int, range] = {}
        self._spilled: dict[int, tuple[torch.Size, torch.dtype]] = {}
        self._file: IO[bytes] | None = None

    def put(self, slot: int, hidden: torch.Tensor) -> None:
        hidden = hidden.detach().contiguous()
        if hidden.device == HOST:
            self._keep(slot, hidden)
            return
        self._arriving[slot] = Arriving(hidden)
        if len(self._arriving) > _MOST_ARRIVING:
            self._settle(next(iter(self._arriving)))

    def settle(self) -> None:
        """Wait for what is still on its way from the GPU."""
        for slot in list(self._arriving):
            self._settle(slot)

    def _settle(self, slot: int) -> None:
        if slot in self._arriving:
            self._keep(slot, self._arriving.pop(slot).result())

    def _keep(self, slot: int, hidden: torch.Tensor) -> None:
        if hidden.nbytes <= self._room:
            self._room -= hidden.nbytes
            self._in_memory[slot] = hidden
            return
        if self._file is None:
            # It has no name, so even a killed job leaves nothing behind.
            self._file = tempfile.TemporaryFile(dir=self._spill_dir)  # noqa: SIM115
        if len(self._places.get(slot, ())) < hidden.nbytes:
            self._places[slot] = range(self.spilled_bytes, self.spilled_bytes + hidden.nbytes)
            self.spilled_bytes += hidden.nbytes
        self._spilled[slot] = hidden.shape, hidden.dtype
        self._file.seek(self._places[slot].start)
        self._file.write(hidden.view(torch.uint8).numpy().data)

    def free(self, slot: int) -> None:
        self._arriving.pop(slot, None)
        if slot in self._in_memory:
            self._room += self._in_memory.pop(slot).nbytes

    def get(self, slot: int) -> torch.Tensor:
        self._settle(slot)
        if slot in self._in_memory:
            return self._in_memory[slot]
        assert self._file is not None
        shape, dtype = self._spilled[slot]
        hidden = torch.empty(shape, dtype=dtype)
        self._file.seek(self._places[slot].start)
        if self._file.readinto(hidden.view(torch.uint8).numpy().data) != hidden.nbytes:  # type: ignore[attr-defined]
            raise OSError(f"activations that were spilled to {self._spill_dir} came back short")
        return hidden

    def close(self) -> None:
        self._arriving.clear()
        self._in_memory.clear()
        if self._file:
            self._file.close()
