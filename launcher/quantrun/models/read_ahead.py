"""Reading in threads what will soon be needed, so that the device does not wait for the disk."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

# A network file system serves several reads at once faster than one after the other.
_THREADS = 4


class Read(NamedTuple):
    """One thing to read. Those with the same key give the same value."""

    key: Hashable
    bytes: int
    fetch: Callable[[], Any]


@dataclass
class _Held:
    value: Future[Any]
    bytes: int
    uses: int = 0


class ReadAhead:
    """Holds the values of the next expected reads, as many as fit its budget of bytes.

    A value that is expected again within that span is kept, and so is read once. What was not expected is read when it
    is taken, so a wrong forecast costs only time. One thread calls all methods.
    """

    def __init__(self, budget: int, device: torch.device) -> None:
        self._budget = self._room = budget
        self._is_pinned = device.type == "cuda"
        # Pinning memory in a new thread would otherwise make a context on GPU 0.
        select_gpu = (lambda: torch.cuda.set_device(device)) if self._is_pinned else None
        self._threads = ThreadPoolExecutor(_THREADS, "read-ahead", select_gpu)
        self._held: dict[Hashable, _Held] = {}
        # The expected reads beyond those that are held, and how often each has been taken before its turn.
        self._later, self._taken_early = deque[Read](), Counter[Hashable]()

    def expect(self, reads: Iterable[Read]) -> None:
        """Replace the forecast with these reads, in the order of their use."""
        earlier, self._held, self._room = self._held, {}, self._budget
        self._later, self._taken_early = deque(reads), Counter()
        self._advance(earlier)
        for held in earlier.values():
            held.value.cancel()

    def take(self, read: Read) -> tuple[Any, bool]:
        """Return a read's value, and whether it is kept for another use, in which case it must not be changed."""
        if (held := self._held.get(read.key)) is None:
            self._taken_early[read.key] += 1
            return read.fetch(), False
        value = held.value.result()
        held.uses -= 1
        if not held.uses:
            self._room += self._held.pop(read.key).bytes
        self._advance({})
        return value, held.uses > 0

    def close(self) -> None:
        self.expect(())
        self._threads.shutdown()

    def _advance(self, earlier: dict[Hashable, _Held]) -> None:
        """Begin further reads while there is room. Those in `earlier` have begun already, and are moved from there."""
        while self._later:
            key, size, fetch = self._later[0]
            if self._is_pinned:  # torch rounds such a block up to a power of two.
                size = 1 << (size - 1).bit_length()
            if self._taken_early[key]:
                self._taken_early[key] -= 1
            elif key in self._held:
                self._held[key].uses += 1
            elif size <= self._room:
                self._room -= size
                self._held[key] = _Held(
                    earlier.pop(key).value if key in earlier else self._threads.submit(fetch), size, 1
                )
            elif size <= self._budget:
                return
            self._later.popleft()
