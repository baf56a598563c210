"""An embedding that holds only the rows which its present input names."""

from typing import Any, NamedTuple

import torch
from torch import nn

from quantrun.engine.transfers import HOST, to_device
from quantrun.sources.weights import WeightReader, torch_dtype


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
        self._sent: _Sent | None = None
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

    def _fetch(self, embedding: nn.Module, arguments: tuple[torch.Tensor]) -> Any:
        ids = arguments[0]
        used = self._sent.distinct if self._sent and self._sent.holds(ids) else ids.unique().cpu()
        rows = self._reader.pick_rows(self._stored_name, used).to(torch_dtype(self._reader.source.dtype))
        embedding.weight = nn.Parameter(to_device(rows, self._device).to(self._dtype), requires_grad=False)
        return torch.searchsorted(to_device(used, self._device), ids.contiguous())
