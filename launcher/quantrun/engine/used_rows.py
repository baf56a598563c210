"""An embedding that holds only the rows which its present input names."""

from typing import Any, NamedTuple

import torch
from torch import nn

from quantrun.engine.transfers import to_device
from quantrun.sources.weights import HOST, WeightReader, torch_dtype

_ROWS_AT_ONCE = 2048


class _Sent(NamedTuple):
    tokens: torch.Tensor
    version: int
    # On the host, in order.
    distinct: torch.Tensor

    def holds(self, ids: torch.Tensor) -> bool:
        """A model may also embed ids of its own making, or change ours in place."""
        return (ids is self.tokens or ids._base is self.tokens) and self.tokens._version == self.version


class UsedRows:
    def __init__(
        self, embedding: Any, reader: WeightReader, stored_name: str, device: torch.device, dtype: torch.dtype
    ) -> None:
        self._reader, self._stored_name, self._device, self._dtype = reader, stored_name, device, dtype
        self._embedding = embedding
        self._sent: _Sent | None = None
        self._is_whole = False
        embedding.padding_idx = None
        embedding.register_forward_pre_hook(self._fetch)

    def send(self, tokens: torch.Tensor) -> torch.Tensor:
        """To the device. Tokens that come from the host are then embedded without waiting for a GPU."""
        if tokens.device != HOST or self._device == HOST:
            return tokens
        with torch.inference_mode(False):  # Its tensors have no version.
            sent = to_device(tokens, self._device)
        self._sent = _Sent(sent, sent._version, tokens.unique())
        return sent

    def release(self) -> None:
        self._hold(self._embedding.weight.to("meta"), is_whole=False)

    def _fetch(self, embedding: nn.Module, arguments: tuple[torch.Tensor]) -> Any:
        ids = arguments[0]
        if self._is_whole:
            return ids
        if self._sent and self._sent.holds(ids):
            used = self._sent.distinct
        elif self._device == HOST:
            used = ids.unique()
        else:
            self._hold(self._whole_table(), is_whole=True)
            return ids
        self._hold(self._rows(used), is_whole=False)
        return torch.searchsorted(to_device(used, self._device), ids.contiguous())

    def _whole_table(self) -> torch.Tensor:
        """For ids that only the GPU knows. Reading them would make every batch wait."""
        table = torch.empty(
            self._reader.source.tensors[self._stored_name].shape, dtype=self._dtype, device=self._device
        )
        for rows, ids in zip(table.split(_ROWS_AT_ONCE), torch.arange(len(table)).split(_ROWS_AT_ONCE), strict=True):
            rows.copy_(self._rows(ids))
        return table

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        rows = self._reader.pick_rows(self._stored_name, ids).to(torch_dtype(self._reader.source.dtype))
        return to_device(rows, self._device).to(self._dtype)

    def _hold(self, rows: torch.Tensor, is_whole: bool) -> None:
        self._embedding.weight, self._is_whole = nn.Parameter(rows, requires_grad=False), is_whole
