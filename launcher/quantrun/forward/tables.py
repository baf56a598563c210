"""Embedding tables that hold only the rows in use. A whole one takes gigabytes, and an n-gram table a hundred."""

import math
import weakref
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import nn

from quantrun.forward.transfers import to_device
from quantrun.models.weights import HOST, WeightReader

_ROWS_AT_ONCE = 2048
# A table up to this size goes whole to a GPU that alone knows the ids. For a larger one, the host waits for them.
_MOST_ELEMENTS_WHOLE = 2**30


def placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Return a tensor that takes no memory, for code that asks only for a shape, dtype or device.

    A float is NaN, so any use of its values shows.
    """
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(tuple(shape))


class SentTokens(NamedTuple):
    """Tokens that were sent to the GPU, with their version counter at that time."""

    tokens: torch.Tensor
    version: int
    # The distinct ids, sorted and on the host.
    distinct: torch.Tensor

    @classmethod
    def of(cls, tokens: torch.Tensor, device: torch.device) -> "SentTokens":
        """Move `tokens` to the device and note their ids, so that embedding them need not wait for the GPU."""
        with torch.inference_mode(False):  # Tensors made in inference mode have no version counter.
            sent = to_device(tokens.clone(), device)
        return cls(sent, sent._version, tokens.unique())

    def holds(self, ids: torch.Tensor) -> bool:
        """Whether `ids` are these tokens or a view of them, unchanged.

        A model may also embed ids of its own making, or change ours in place.
        """
        return (ids is self.tokens or ids._base is self.tokens) and self.tokens._version == self.version


class UsedRows:
    """Makes an embedding read only the rows that each call uses, and not hold its whole table."""

    def __init__(
        self, embedding: Any, reader: WeightReader, parts: Sequence[str], device: torch.device, dtype: torch.dtype
    ) -> None:
        """`parts` are the stored tensors that make up the table, one after the other."""
        self.sent: SentTokens | None = None
        # While this is set, nothing is read and every row is NaN.
        self.is_blank = False
        self._reader, self._parts, self._device, self._dtype = reader, parts, device, dtype
        self._starts = [0, *accumulate(reader.source.tensors[name].shape[0] for name in parts)]
        # The embedding holds this through its hooks. A cycle would keep the reader's tensors until it is collected.
        self._embedding: Any = weakref.proxy(embedding)
        self._shape = embedding.weight.shape
        self._whole: torch.Tensor | None = None
        embedding.padding_idx = None
        embedding.register_forward_pre_hook(self._fetch)
        embedding.register_forward_hook(lambda *_: self._hold(placeholder(self._shape, dtype, device)))
        self.release()

    def release(self) -> None:
        self._whole = None
        self._hold(placeholder(self._shape, self._dtype, self._device))

    def _fetch(self, embedding: nn.Module, arguments: tuple[torch.Tensor]) -> Any:
        """Load the rows that the ids need, and return the ids as indices into those rows."""
        ids = arguments[0]
        if self.is_blank:
            self._hold(self._embedding.weight[:1].contiguous())
            return torch.zeros_like(ids)
        if self.sent and self.sent.holds(ids):
            used = self.sent.distinct
        elif self._device == HOST or math.prod(self._shape) > _MOST_ELEMENTS_WHOLE:
            used = ids.to(HOST).unique()
        else:
            self._hold(self._whole_table())
            return ids
        self._hold(self._rows(used))
        return torch.searchsorted(to_device(used, self._device), ids.contiguous())

    def _whole_table(self) -> torch.Tensor:
        if self._whole is None:
            self._whole = table = torch.empty(self._shape, dtype=self._dtype, device=self._device)
            for rows, ids in zip(
                table.split(_ROWS_AT_ONCE), torch.arange(len(table)).split(_ROWS_AT_ONCE), strict=True
            ):
                rows.copy_(self._rows(ids))
        return self._whole

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Read the rows of these sorted ids."""
        reader, by_part = self._reader, ids.tensor_split(torch.searchsorted(ids, torch.tensor(self._starts[1:-1])))
        rows = [
            reader.table_rows(name, in_part - start)
            for name, start, in_part in zip(self._parts, self._starts, by_part, strict=False)
            if len(in_part)
        ]
        return to_device(torch.cat(rows), self._device).to(self._dtype)

    def _hold(self, rows: torch.Tensor) -> None:
        self._embedding.weight = nn.Parameter(rows, requires_grad=False)
