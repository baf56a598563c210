"""torch's process-wide settings, of which a job that runs in its caller's process needs its own."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from quantrun.environment import started_ranks


@contextmanager
def callers_settings_set_aside() -> Iterator[None]:
    """With TF32, the solvers' products would keep 10 bits of their 23."""
    with ExitStack() as restore:
        restore.callback(torch.cuda.empty_cache)
        if torch.cuda.is_initialized() and not started_ranks():
            restore.callback(torch.cuda.set_device, torch.cuda.current_device())
        matmul = torch.backends.cuda.matmul
        try:
            precision = torch.get_float32_matmul_precision()
        except RuntimeError:  # The caller set it by the newer of two interfaces, which must not be mixed.
            restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        else:
            if precision != "highest":
                restore.callback(torch.set_float32_matmul_precision, precision)
                torch.set_float32_matmul_precision("highest")
        yield
