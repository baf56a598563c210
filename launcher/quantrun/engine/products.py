"""Products of 16-bit matrices, with their sums in float32."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = (
    functional.linear,
    functional.scaled_dot_product_attention,
    torch.addmm,
    torch.bmm,
    torch.matmul,
    torch.Tensor.matmul,
)


def on_tensor_cores(tensor: torch.Tensor) -> bool:
    """Whether tensor cores multiply this 16-bit tensor. For bfloat16 they came with compute capability 8."""
    if not tensor.is_cuda or tensor.dtype == torch.float32:
        return False
    return tensor.dtype == torch.float16 or torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def product_in_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    if on_tensor_cores(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def like_tensor_cores(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """On a CPU, products of `dtype` run in float32 and are then rounded. Many CPUs take far longer in 16 bits."""
    return _WidenedProducts(dtype) if device.type == "cpu" and dtype != torch.float32 else nullcontext()


class _WidenedProducts(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func not in _PRODUCTS or not args or args[0].dtype != self._dtype or "out" in kwargs:
            return func(*args, **kwargs)
        named = {name: self._widened(value) for name, value in kwargs.items()}
        return func(*map(self._widened, args), **named).to(self._dtype)

    def _widened(self, value: Any) -> Any:
        return value.float() if isinstance(value, torch.Tensor) and value.dtype == self._dtype else value
