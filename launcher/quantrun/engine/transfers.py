"""Moving a batch between host and GPU while the GPU works on. A plain copy would wait for all that is queued."""

import torch

HOST = torch.device("cpu")


def to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    return tensor if device == HOST else tensor.contiguous().pin_memory().to(device, non_blocking=True)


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
