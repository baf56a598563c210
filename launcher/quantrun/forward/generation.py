"""Greedy generation by a model that need not fit: its layers come to the device one at a time."""

from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from quantrun.forward.build import empty_decoder, load_final_norm
from quantrun.forward.embedding import BatchPositions, Embedder
from quantrun.forward.experts import routed_rows_on, with_local_experts
from quantrun.forward.fake_quant import round_as_served
from quantrun.forward.generic_model import release_parameters
from quantrun.models.weights import WeightReader
from quantrun.process.host import free_host_memory

# Layers are kept between tokens, on the device or else on the host, in up to this fraction of the free memory of each.
_SPARE_FRACTION = 0.5
# The embedded tokens, as [tokens, width], and their positions.
Prompt = tuple[torch.Tensor, BatchPositions]


class StreamedModel:
    """Runs the model that `reader` gives as a server computes it, and loads each layer just before it is called."""

    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        self._reader, self._device, self._dtype = reader, device, dtype
        self._family = reader.source.architecture.family
        layers = self._build()
        self._kept: dict[int, dict[str, torch.Tensor]] = {}
        self._room = {torch.device("cpu"): free_host_memory() * _SPARE_FRACTION}
        if device.type == "cuda":
            torch.cuda.empty_cache()
            self._room = {device: torch.cuda.mem_get_info(device)[0] * _SPARE_FRACTION, **self._room}
        architecture = reader.source.architecture
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._load, index))
            layer.register_forward_hook(self._unload)
            if index in architecture.expert_layers:
                routed_rows = routed_rows_on(device, dtype)
                with_local_experts(layer, architecture, range(architecture.experts), lambda output: None, routed_rows)
            round_as_served(layer, index, reader)

    @torch.no_grad()
    def generate(self, prompt: Prompt, embedder: Embedder, limit: int, end: int | None) -> list[int]:
        """Return the tokens that follow the prompt: `limit` of them, or fewer if the token `end` comes first."""
        cache = DynamicCache(config=self._decoder.config)
        (embedded, batch_positions), answer = prompt, list[int]()
        while len(answer) < limit and answer[-1:] != [end]:
            options = batch_positions.arguments(self._decoder.config, embedded[None], cache)
            hidden = self._decoder(inputs_embeds=embedded[None], past_key_values=cache, use_cache=True, **options)[0][
                0, -1
            ]
            logits = torch.cat([rows.to(self._device, self._dtype) @ hidden for rows in self._reader.head_chunks()])
            answer.append(int(logits.argmax()))
            embedded = embedder.rows(answer[-1:])
            batch_positions = batch_positions.of_the_next_token()
        return answer

    def _build(self) -> list[torch.nn.Module]:
        self._decoder = empty_decoder(self._reader, self._device, self._dtype)
        load_final_norm(self._decoder, self._reader, self._device, self._dtype)
        return list(self._decoder.get_submodule(self._family.parts.layers))

    def _read(self, name: str) -> torch.Tensor:
        return self._reader.read(name, device=self._device).to(self._dtype)

    def _load(self, index: int, layer: torch.nn.Module, inputs: Any) -> None:
        tensors = self._kept.get(index) or {
            path: self._read(self._family.module_name(index, path)) for path, _ in layer.named_parameters()
        }
        size = sum(tensor.nbytes for tensor in tensors.values())
        if index not in self._kept and (place := next((p for p, room in self._room.items() if room > size), None)):
            self._room[place] -= size
            self._kept[index] = {path: tensor.to(place) for path, tensor in tensors.items()}
        layer.load_state_dict(
            {path: tensor.to(self._device) for path, tensor in tensors.items()}, strict=False, assign=True
        )

    def _unload(self, layer: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        release_parameters(layer)
