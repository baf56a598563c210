"""Triton without a GPU: its interpreter for what kernels compute, and its compiler for whether they build."""

from contextlib import contextmanager
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter, jit

_interpreted = cache(interpreter.InterpretedFunction)


def _widened(handle):
    """numpy has no bfloat16, so the interpreter holds its bits as integers, and would multiply those."""
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def interpreted_kernels(before_launch):
    """TRITON_INTERPRET would have to be set before Triton is imported, and hold for the whole process."""
    builder = interpreter.InterpreterBuilder
    dot, cast = builder.create_dot, builder.cast_impl

    def launch(kernel, *arguments, **options):
        before_launch(arguments)
        with torch._C.DisableTorchFunction():
            _interpreted(kernel.fn).run(*arguments, **options)

    def call(function, *arguments, **options):
        patched = interpreter._patch_lang(function.fn)
        try:
            return _interpreted(function.fn).rewrite()(*arguments, **options)
        finally:
            patched.restore()

    def cast_to_nearest(self, source, target):
        """A GPU rounds to bfloat16, where the interpreter cuts off."""
        if target.scalar != tl.bfloat16:
            return cast(self, _widened(source), target)
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def wide_dot(self, left, right, *others):
        return dot(self, _widened(left), _widened(right), *others)

    with (
        mock.patch.multiple(jit.JITFunction, run=launch, __call__=call),
        mock.patch.multiple(builder, create_dot=wide_dot, cast_impl=cast_to_nearest),
    ):
        yield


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
