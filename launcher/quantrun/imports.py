"""Importing torch, transformers and Megatron in a process that is quantrun's own."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collecting() -> Iterator[None]:
    """Keeps the garbage collector from going through what is imported: now, later, and when the process exits."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
