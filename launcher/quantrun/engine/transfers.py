"""Moving a batch between host and GPU while the GPU works on. A plain copy would wait for all that is queued."""

from collections import deque

import torch

from quantrun.sources.weights import HOST

_LEAST_COUNTED_BYTES, _MOST_PINNED_BYTES = 2**20, 2**28
# Copies to the GPU that may still hold pinned memory: the event after each, and its size.
_leaving: deque[tuple[torch.cuda.Event, int]] = deque()


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Waits only if the host is far ahead of the GPU, since torch never gives pinned memory back."""
    if device == HOST:
        return tensor
    copy = tensor.contiguous().pin_memory().to(device, non_blocking=True)
    if tensor.nbytes >= _LEAST_COUNTED_BYTES:
        _leaving.append((copied := torch.cuda.Event(), tensor.nbytes))
        copied.record()
        while len(_leaving) > 2 and sum(size for _, size in _leaving) > _MOST_PINNED_BYTES:
            _leaving.popleft()[0].synchronize()
    return copy


class Arriving:
    """A tensor on its way from a GPU to the host."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._pinned = tensor.to(HOST, non_blocking=True)
        self._copied = torch.cuda.Event()
        self._copied.record()

    def result(self) -> torch.Tensor:
        """In ordinary memory: torch rounds pinned blocks up to a power of two, and never gives them back."""
        self._copied.synchronize()
        return torch.empty(self._pinned.shape, dtype=self._pinned.dtype).copy_(self._pinned)
