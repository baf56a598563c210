"""Running Triton's kernels on a CPU, in Triton's interpreter."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter, jit

_interpreted = cache(interpreter.InterpretedFunction)


def _widened(handle: Any) -> Any:
    """Convert a bfloat16 tensor of the interpreter to float32, and return any other as it is.

    numpy has no bfloat16, so the interpreter holds its bits as integers, and would multiply those.
    """
    if handle.dtype.scalar != tl.bfloat16:
        return handle
    return interpreter.TensorHandle((handle.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


@contextmanager
def interpreted_kernels(before_launch: Callable[[tuple[Any, ...]], None] = lambda arguments: None) -> Iterator[None]:
    """Run Triton's kernels in its interpreter within the block.

    TRITON_INTERPRET would have to be set before Triton is imported, and would hold for the whole process.
    """
    builder = interpreter.InterpreterBuilder
    dot, cast, patch_tensor = builder.create_dot, builder.cast_impl, interpreter._patch_lang_tensor

    def launch(kernel: Any, *arguments: Any, **options: Any) -> None:
        before_launch(arguments)
        with torch._C.DisableTorchFunction():
            _interpreted(kernel.fn).run(*arguments, **options)

    def call(function: Any, *arguments: Any, **options: Any) -> Any:
        patched = interpreter._patch_lang(function.fn)
        try:
            return _interpreted(function.fn).rewrite()(*arguments, **options)
        finally:
            patched.restore()

    def cast_to_nearest(self: Any, source: Any, target: Any) -> Any:
        """Round to the nearest bfloat16 as a GPU does, where the interpreter would truncate."""
        if target.scalar != tl.bfloat16:
            return cast(self, _widened(source), target)
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    def wide_dot(self: Any, left: Any, right: Any, *others: Any) -> Any:
        return dot(self, _widened(left), _widened(right), *others)

    def with_loop_bounds(tensor: Any, scope: Any) -> None:
        """Let a tensor be a loop's bound. Triton 3.6 converts an array of one element, which recent numpy refuses."""
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    with (
        mock.patch.multiple(jit.JITFunction, run=launch, __call__=call),
        mock.patch.multiple(builder, create_dot=wide_dot, cast_impl=cast_to_nearest),
        mock.patch.object(interpreter, "_patch_lang_tensor", with_loop_bounds),
    ):
        yield
