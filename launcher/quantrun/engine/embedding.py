"""The input of the first decoder layer, by the model's own code: its embedding, and for images its vision tower."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import load_file
from torch import nn

from quantrun.data.samples import Pictures, Tokens
from quantrun.data.tokenizer import load_preprocessor
from quantrun.engine.arrangement import Arrangement
from quantrun.engine.model import model_without_layers
from quantrun.engine.transfers import to_device
from quantrun.engine.used_rows import UsedRows
from quantrun.sources.weights import WeightReader


class Reached(Exception):
    """Ends the model's forward pass once it has made what is wanted."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class Embedder:
    """The tower is loaded for the first image."""

    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> None:
        self._reader, self._device, self._dtype, self._trust_remote_code = reader, device, dtype, trust_remote_code
        self._family = reader.source.architecture.family
        self._model = model_without_layers(reader.source)
        self._embedding = self._model.get_input_embeddings()
        self._used_rows = UsedRows(self._embedding, reader, reader.source.embedding_tensor, device, dtype)
        for buffer in self._model.buffers():
            buffer.data = buffer.to(device)

    @torch.no_grad()
    def rows(self, tokens: Tokens, pictures: Pictures | None = None) -> torch.Tensor:
        """[tokens, width]."""
        ids = self._used_rows.send(torch.tensor([tokens]))
        if pictures is None:
            embedded: torch.Tensor = self._embedding(ids)
            return embedded[0]
        inputs = {
            name: to_device(
                value.to(self._dtype) if value.is_floating_point() and "mask" not in name else value, self._device
            )
            for name, value in self._pixels(pictures).items()
            if name in inspect.signature(self._model.forward).parameters
        }
        try:
            self._seeing_model(input_ids=ids, use_cache=False, **inputs)
        except Reached as reached:
            return reached.hidden[0]
        raise AssertionError("the model did not call its decoder")

    def arrangement(self, samples: Sequence[tuple[Tokens, Pictures | None]]) -> Arrangement:
        """Needs no weights."""
        longest = max(len(tokens) for tokens, _ in samples)
        if self._family.sees_images_whole and any(pictures for _, pictures in samples):
            ids = torch.tensor([[*tokens, *[-1] * (longest - len(tokens))] for tokens, _ in samples])
            return Arrangement(is_image=to_device(ids == self._model.config.image_token_id, self._device))
        if not any(pictures and pictures.grids for _, pictures in samples):
            return Arrangement()
        positions = torch.arange(longest).repeat(3, len(samples), 1)
        for row, (tokens, pictures) in enumerate(samples):
            if pictures:
                ids = torch.tensor([tokens])
                is_image = (ids == self._model.config.image_token_id).int()
                own, _ = self._model.base_model.get_rope_index(
                    ids, mm_token_type_ids=is_image, image_grid_thw=torch.tensor(pictures.grids)
                )
                positions[:, row, : len(tokens)] = own[:, 0]
        return Arrangement(to_device(positions, self._device))

    def unload(self) -> None:
        self._used_rows.release()
        for module in filter(None, self._family.vision):
            self._model.get_submodule(self._family.in_model(module)).to("meta")

    def _pixels(self, pictures: Pictures) -> dict[str, torch.Tensor]:
        from quantrun.data.images import decoded

        if pictures.pixel_file:
            return load_file(pictures.pixel_file, backend="pread")
        images = [[decoded(content) for content in pictures.files]]
        return dict(self._image_processor(images=images, return_tensors="pt", **pictures.options))

    @cached_property
    def _image_processor(self) -> Any:
        return load_preprocessor(self._reader.source, self._trust_remote_code).image_processor

    @cached_property
    def _seeing_model(self) -> Any:
        family = self._family
        tower = {
            family.in_model(name): self._reader.read(name).to(self._device, self._dtype)
            for name in self._reader.source.tensors
            if family.is_of_vision(name)
        }
        self._model.load_state_dict(tower, strict=False, assign=True)

        def stop(decoder: nn.Module, arguments: Any, options: dict[str, Any]) -> None:
            raise Reached(options["inputs_embeds"])

        self._model.get_submodule(family.decoder).register_forward_pre_hook(stop, with_kwargs=True)
        return self._model
