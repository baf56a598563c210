"""The input of the first decoder layer, by the model's own code: its embedding, and for images its vision tower."""

import inspect
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch import nn

from quantrun.data.samples import Pictures, Tokens
from quantrun.forward.build import model_without_layers
from quantrun.forward.transfers import to_device
from quantrun.models.auto import load_preprocessor
from quantrun.models.weights import HOST, WeightReader, torch_dtype

_ROWS_AT_ONCE = 2048


class Reached(Exception):
    """Ends the model's forward pass once it has made what is wanted."""

    def __init__(self, hidden: torch.Tensor) -> None:
        self.hidden = hidden


class BatchPositions(NamedTuple):
    """Holds what the layers need to know of a batch beside its activations. The defaults are those of plain text."""

    # [axes, samples, positions], where images have positions of their own.
    positions: torch.Tensor | None = None
    # [samples, positions]: 1 for an image's tokens, where those all attend to each other.
    is_image: torch.Tensor | None = None
    # [samples, positions] on the host, for a model that is run from its tokens.
    tokens: torch.Tensor | None = None

    def arguments(self, config: Any, hidden: torch.Tensor, cache: Any = None) -> dict[str, Any]:
        """Return the decoder's keyword arguments: position ids, or a mask in which an image's tokens see each other."""
        if self.is_image is None:
            return {"position_ids": self.positions}
        from transformers.models.gemma3 import modeling_gemma3 as gemma

        blocks = gemma.get_block_sequence_ids_for_mask(self.is_image, hidden.device)
        return {"attention_mask": gemma.create_masks_for_vision_model(config, hidden, None, cache, None, blocks)}

    def of_the_next_token(self) -> "BatchPositions":
        """Return the positions of a single text token that follows these, for generation."""
        return BatchPositions(
            None if self.positions is None else (self.positions.max() + 1).expand(len(self.positions), 1, 1)
        )


class Embedder:
    """Makes the first layer's input from a sample's tokens and images. The first image loads the vision tower."""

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
        """Embed one sample, as [tokens, width]."""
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
            self._model_with_tower(input_ids=ids, use_cache=False, **inputs)
        except Reached as reached:
            return reached.hidden[0]
        raise AssertionError("the model did not call its decoder")

    def batch_positions(self, samples: Sequence[tuple[Tokens, Pictures | None]]) -> BatchPositions:
        """Compute the positions of a batch that is padded to its longest sample. This needs no weights."""
        longest = max(len(tokens) for tokens, _ in samples)
        if self._family.sees_images_whole and any(pictures for _, pictures in samples):
            ids = torch.tensor([[*tokens, *[-1] * (longest - len(tokens))] for tokens, _ in samples])
            return BatchPositions(is_image=to_device(ids == self._model.config.image_token_id, self._device))
        if not any(pictures and pictures.grids for _, pictures in samples):
            return BatchPositions()
        positions = torch.arange(longest).repeat(3, len(samples), 1)
        for row, (tokens, pictures) in enumerate(samples):
            if pictures:
                ids = torch.tensor([tokens])
                is_image = (ids == self._model.config.image_token_id).int()
                rope_index, _ = self._model.base_model.get_rope_index(
                    ids, mm_token_type_ids=is_image, image_grid_thw=torch.tensor(pictures.grids)
                )
                positions[:, row, : len(tokens)] = rope_index[:, 0]
        return BatchPositions(to_device(positions, self._device))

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
    def _model_with_tower(self) -> Any:
        """The model with its vision tower loaded, whose forward pass raises `Reached` on entering the decoder."""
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


class _Sent(NamedTuple):
    """The tokens that were last sent to the GPU, with their version counter at that time."""

    tokens: torch.Tensor
    version: int
    # The distinct ids, sorted and on the host.
    distinct: torch.Tensor

    def holds(self, ids: torch.Tensor) -> bool:
        """Whether `ids` are these tokens or a view of them, unchanged.

        A model may also embed ids of its own making, or change ours in place.
        """
        return (ids is self.tokens or ids._base is self.tokens) and self.tokens._version == self.version


class UsedRows:
    """Makes an embedding read only the rows that each call uses, and not hold its whole table."""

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
        """Move `tokens` to the device and note their ids, so that embedding them need not wait for the GPU."""
        if tokens.device != HOST or self._device == HOST:
            return tokens
        with torch.inference_mode(False):  # Tensors made in inference mode have no version counter.
            sent = to_device(tokens, self._device)
        self._sent = _Sent(sent, sent._version, tokens.unique())
        return sent

    def release(self) -> None:
        self._hold(self._embedding.weight.to("meta"), is_whole=False)

    def _fetch(self, embedding: nn.Module, arguments: tuple[torch.Tensor]) -> Any:
        """Load the rows that the ids need, and return the ids as indices into those rows."""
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
        """Read every row, for ids that only the GPU knows. Copying those to the host would make every batch wait."""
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
