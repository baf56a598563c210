"""How a rank computes: the process-wide settings of torch and Triton, and 16-bit products summed in float32."""

import os
import socket
import stat
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from quantrun.process.environment import started_ranks

_TRITON_CACHE = "TRITON_CACHE_DIR"
_PRODUCTS = (
    functional.linear,
    functional.scaled_dot_product_attention,
    torch.addmm,
    torch.mm,
    torch.bmm,
    torch.matmul,
    torch.Tensor.matmul,
)


@contextmanager
def rank_settings(device: torch.device) -> Iterator[None]:
    """Switch off TF32 and cuDNN's attention, and give a GPU rank a separate Triton cache, until the block ends."""
    with ExitStack() as restore:
        # With TF32, which some containers switch on, float32 products would keep 10 bits of their 23.
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        convolutions = cudnn.conv  # type: ignore[attr-defined]
        _without_tf32(
            torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "highest", matmul, restore
        )
        _without_tf32(lambda: cudnn.allow_tf32, partial(setattr, cudnn, "allow_tf32"), False, convolutions, restore)
        # cuDNN's attention builds a plan for each new length of batch, which takes longer than the batch does.
        restore.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
        torch.backends.cuda.enable_cudnn_sdp(False)
        if device.type == "cuda":
            # On a network file system, ranks that compile into one cache at once break each other's files.
            given, place = os.environ.get(_TRITON_CACHE), started_ranks()
            folder = Path(given) if given else _private_folder_on_this_node(restore) / socket.gethostname()
            os.environ[_TRITON_CACHE] = str(folder / f"rank{place.rank if place else 0}")
            restore.callback(partial(os.environ.update, {_TRITON_CACHE: given}) if given else _unset_triton_cache)
        yield


def _without_tf32(
    get: Callable[[], Any], put: Callable[[Any], None], exact: Any, backend: Any, restore: ExitStack
) -> None:
    """Switch off TF32 for one backend, until `restore` closes.

    torch has an older interface, `get` and `put`, and a newer one on `backend`. The two must not be mixed. `exact` is
    the older one's value for full precision.
    """
    try:
        before = get()
    except RuntimeError:  # The newer one has been used.
        restore.callback(setattr, backend, "fp32_precision", backend.fp32_precision)
        backend.fp32_precision = "ieee"
    else:
        if before != exact:
            restore.callback(put, before)
            put(exact)


def _unset_triton_cache() -> None:
    del os.environ[_TRITON_CACHE]


def _private_folder_on_this_node(restore: ExitStack) -> Path:
    """Return a folder for Triton's cache that only this user can write to.

    It is the same for each job, so that kernels are built once, unless someone else has taken its name.
    """
    # Triton loads libraries from there, which a mount may forbid.
    candidates = [Path(name) for name in (tempfile.gettempdir(), "/dev/shm", "/var/tmp", os.environ.get("HOME", "."))]
    usable = (path for path in candidates if os.access(path, os.W_OK) and not os.statvfs(path).f_flag & os.ST_NOEXEC)
    folder = next(usable, candidates[0]) / f"quantrun-triton-{os.getuid()}"
    if not os.path.lexists(folder):
        folder.mkdir(mode=0o700, exist_ok=True)
    found = folder.lstat()
    # Whoever else can write there could have code run as this user.
    if found.st_uid != os.getuid() or found.st_mode & 0o022 or not stat.S_ISDIR(found.st_mode):
        return Path(restore.enter_context(tempfile.TemporaryDirectory(prefix="quantrun-triton-", dir=folder.parent)))
    return folder


def on_tensor_cores(tensor: torch.Tensor) -> bool:
    """Whether tensor cores multiply this 16-bit tensor. For bfloat16 they came with compute capability 8."""
    if not tensor.is_cuda or tensor.dtype == torch.float32:
        return False
    return tensor.dtype == torch.float16 or torch.cuda.get_device_capability(tensor.device) >= (8, 0)


def product_in_float32(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    """Return `left @ right` summed in float32, using tensor cores where they take the inputs' dtype."""
    if on_tensor_cores(left):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def like_tensor_cores(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context in which a CPU computes products of `dtype` in float32 and then rounds them.

    Many CPUs take far longer in 16 bits. On a GPU, or for float32, it does nothing.
    """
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
