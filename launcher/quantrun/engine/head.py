"""From the last layer's output to logits."""

import torch

from quantrun.engine.model import empty_decoder, load_final_norm
from quantrun.sources.weights import WeightReader


class Head:
    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        decoder = empty_decoder(reader, device, dtype)
        self._norm = load_final_norm(decoder, reader, device, dtype)
        self._cap = getattr(decoder.config, "final_logit_softcapping", None)
        shape, filled = reader.source.tensors[reader.source.head_tensor].shape, 0
        # A CPU multiplies in float32, and would otherwise widen this for every sample.
        self._weight = torch.empty(shape, dtype=torch.float32 if device.type == "cpu" else dtype, device=device)
        for rows in reader.head_chunks():
            self._weight[filled : filled + len(rows)] = rows
            filled += len(rows)

    def __call__(self, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        """[positions, width] -> [positions, vocabulary], for some of one sample's positions."""
        logits = torch.nn.functional.linear(self._norm(hidden).to(self._weight.dtype), self._weight).to(hidden.dtype)
        return logits.div_(self._cap).tanh_().mul_(self._cap) if self._cap else logits
