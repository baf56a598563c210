"""Greedy generation by a model that need not fit: its layers come to the device one at a time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import DynamicCache

from quantrun.algorithms import Candidate
from quantrun.engine.arrangement import Arrangement
from quantrun.engine.embedding import Embedder
from quantrun.engine.experts import with_own_experts
from quantrun.engine.model import empty_decoder
from quantrun.engine.own_forward import release_parameters
from quantrun.families import KV_CACHE, GroupId
from quantrun.journal import Journal
from quantrun.planning.host import free_host_memory
from quantrun.solvers.activations import rounded_activations
from quantrun.sources.weights import WeightReader

# Layers are kept, on the device or else on the host, while this share of the memory that was free at the start is.
_SPARE_SHARE = 0.5
# Embedded.
Prompt = tuple[torch.Tensor, Arrangement]
Rounding = Callable[[torch.Tensor], torch.Tensor]


class _RoundingCache(DynamicCache):
    def __init__(self, config: Any, roundings: dict[int, list[Rounding]]) -> None:
        super().__init__(config=config)
        self._roundings = roundings

    def update(self, keys: torch.Tensor, values: torch.Tensor, layer: int, *others: Any, **options: Any) -> Any:  # type: ignore[override]
        if layer in self._roundings:
            keys, values = (rounding(x) for rounding, x in zip(self._roundings[layer], (keys, values), strict=True))
        return super().update(keys, values, layer, *others, **options)


class StreamedModel:
    """The source, or with a candidate what a server computes from its checkpoint."""

    def __init__(
        self,
        reader: WeightReader,
        journal: Journal,
        candidate: Candidate | None,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self._reader, self._journal, self._candidate = reader, journal, candidate
        self._device, self._dtype, self._family = device, dtype, reader.source.architecture.family
        layers = self._build()
        self._kept: dict[int, dict[str, torch.Tensor]] = {}
        self._room = {torch.device("cpu"): free_host_memory() * _SPARE_SHARE}
        if device.type == "cuda":
            self._room = {device: torch.cuda.mem_get_info(device)[0] * _SPARE_SHARE, **self._room}
        architecture = reader.source.architecture
        self._input_roundings: dict[tuple[int, str], Rounding] = {}
        self._cache_roundings: dict[int, list[Rounding]] = {}
        for index, layer in enumerate(layers):
            layer.register_forward_pre_hook(partial(self._load, index))
            layer.register_forward_hook(self._unload)
            if index in architecture.expert_layers:
                with_own_experts(layer, architecture, range(architecture.experts), lambda output: None)
            for path in architecture.linears_of(index):
                layer.get_submodule(path).register_forward_pre_hook(partial(self._round_input, (index, path)))

    @torch.no_grad()
    def generate(self, prompt: Prompt, embedder: Embedder, limit: int, end: int | None) -> list[int]:
        source, cache = self._reader.source, _RoundingCache(self._decoder.config, self._cache_roundings)
        head, answer = f"{self._family.head}.weight", list[int]()
        head, (embedded, arrangement) = head if head in source.tensors else source.embedding_tensor, prompt
        while len(answer) < limit and answer[-1:] != [end]:
            options = arrangement.arguments(self._decoder.config, embedded[None], cache)
            hidden = self._decoder(inputs_embeds=embedded[None], past_key_values=cache, use_cache=True, **options)[0][
                0, -1
            ]
            logits = torch.cat([rows.to(self._device, self._dtype) @ hidden for rows in self._reader.row_chunks(head)])
            answer.append(int(logits.argmax()))
            embedded = embedder.rows(answer[-1:])
            arrangement = arrangement.of_the_next_token()
        return answer

    def _build(self) -> list[torch.nn.Module]:
        self._decoder = empty_decoder(self._reader, self._device, self._dtype)
        final_norm = {name: self._read(f"{self._family.final_norm}.{name}") for name in self._family.norm_parameters}
        self._decoder.get_submodule(self._family.parts.final_norm).load_state_dict(final_norm, assign=True)
        return list(self._decoder.get_submodule(self._family.parts.layers))

    def _read(self, name: str) -> torch.Tensor:
        return self._reader.read(name).to(self._device, self._dtype)

    def _load(self, index: int, layer: torch.nn.Module, inputs: Any) -> None:
        tensors = self._kept.get(index) or self._layer_tensors(index, layer)
        size = sum(tensor.nbytes for tensor in tensors.values())
        if index not in self._kept and (place := next((p for p, room in self._room.items() if room > size), None)):
            self._room[place] -= size
            self._kept[index] = {path: tensor.to(place) for path, tensor in tensors.items()}
        layer.load_state_dict({path: own.to(self._device) for path, own in tensors.items()}, strict=False, assign=True)

    def _unload(self, layer: torch.nn.Module, inputs: Any, outputs: Any) -> None:
        release_parameters(layer)

    def _round_input(self, linear: tuple[int, str], module: torch.nn.Module, inputs: Any) -> Any:
        return self._input_roundings[linear](inputs[0]) if linear in self._input_roundings else None

    def _layer_tensors(self, index: int, layer: torch.nn.Module) -> dict[str, torch.Tensor]:
        """Reading a layer from the journal also settles how its activations are rounded."""
        candidate, tensors = self._candidate, dict[str, torch.Tensor]()
        for group in (GroupId(index, group.name) for group in self._family.groups):
            if candidate and (recipe := candidate.recipes.get(group)):
                solved = self._journal.read(candidate.name, group)
                tensors |= solved.tensors
                for path, linear in solved.linears.items():
                    tensors[f"{path}.weight"] = linear.to(self._device).decode().to(self._dtype)
                    if inputs := recipe.scheme.activations:
                        self._input_roundings[index, path] = rounded_activations(inputs, linear.input_scale)
        if candidate and candidate.kv_cache:
            scales = self._journal.read(candidate.name, GroupId(index, KV_CACHE)).tensors
            self._cache_roundings[index] = [
                rounded_activations(candidate.kv_cache, scales[f"{self._family.attention}.{kind}_scale"])
                for kind in "kv"
            ]
        return {
            path: tensors[path].to(self._dtype)
            if path in tensors
            else self._read(self._family.module_name(index, path))
            for path, _ in layer.named_parameters()
        }
