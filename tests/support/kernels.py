"""Building Triton's kernels without a GPU."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.runtime import jit


@contextmanager
def compiled_kernels(capability):
    """Each launch builds its machine code in place of running, for the arguments that it was given."""
    built, run = [], jit.JITFunction.run
    gpu = SimpleNamespace(
        get_current_device=lambda: f"sm_{capability}",
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )

    def build(kernel, *arguments, **options):
        built.append(run(kernel, *arguments, **{**options, "warmup": True}))

    with (
        mock.patch.object(jit, "driver", SimpleNamespace(active=gpu)),
        mock.patch.object(jit.JITFunction, "run", build),
    ):
        yield built
