"""The arguments with which a model takes a sample's images."""

import inspect
from functools import cached_property
from typing import Any

import torch
from safetensors.torch import load_file

from quantrun.data.samples import Pictures
from quantrun.forward.model import Inputs, StagedModel
from quantrun.forward.packing import Packed, pack, unpack
from quantrun.forward.tables import placeholder
from quantrun.forward.transfers import to_device
from quantrun.models.auto import load_preprocessor
from quantrun.models.source import Source
from quantrun.models.weights import torch_dtype

# The arguments by which models tell an image's tokens from text.
_TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")


class Images:
    """Runs the processor and the vision tower on a sample's images, and replays the result in later passes."""

    def __init__(
        self, model: StagedModel, source: Source, device: torch.device, dtype: torch.dtype, trust_remote_code: bool
    ) -> None:
        self._model, self._source, self._device, self._dtype = model, source, device, dtype
        self._trust_remote_code = trust_remote_code
        self._takes = inspect.signature(model.model.forward).parameters

    def inputs(self, tokens: torch.Tensor, pictures: Pictures | None) -> Inputs:
        """Return the inputs of one sample, [1, positions], for a model whose tower is loaded."""
        if pictures is None:
            return Inputs(tokens)
        made = self._prepared(pictures, tokens) if pictures.pixel_file else self._processed(pictures, tokens)
        images = {
            name: to_device(
                value.to(self._dtype) if value.is_floating_point() and "mask" not in name else value, self._device
            )
            for name, value in made.items()
            if name in self._takes and isinstance(value, torch.Tensor)
        }
        return Inputs(tokens, images)

    def encoded(self, tokens: torch.Tensor, pictures: Pictures) -> Packed:
        """Run the tower, and pack all that `replayed` needs. Of the pixels, that is only their shape."""
        inputs = self.inputs(tokens, pictures)
        images = inputs.images or {}
        pixels = {
            name: (str(t.dtype).removeprefix("torch."), [*t.shape]) for name, t in images.items() if "pixel" in name
        }
        others = {name: tensor for name, tensor in images.items() if name not in pixels}
        return pack((pixels, others, self._model.image_features(inputs)), self._dtype, self._device)

    def replayed(self, tokens: torch.Tensor, encoded: Packed) -> Inputs:
        """Return the inputs of a sample whose images have been through the tower."""
        pixels, others, features = unpack(encoded)
        blank = {name: placeholder(shape, torch_dtype(dtype), self._device) for name, (dtype, shape) in pixels.items()}
        return Inputs(tokens, others | blank, features)

    def _processed(self, pictures: Pictures, tokens: torch.Tensor) -> dict[str, Any]:
        """Run the processor on the images alone. The type that it gives a token there holds for the sample too."""
        from quantrun.data.images import decoded

        images, processor = [decoded(content) for content in pictures.files], self._processor
        text = str(processor.image_token) * len(images)
        made = dict(processor(text=[text], images=[images], return_tensors="pt", **pictures.options))
        ids = made.pop("input_ids")
        made.pop("attention_mask", None)
        for name in made.keys() & {*_TOKEN_TYPES}:
            types = dict(zip(ids[0].tolist(), made[name][0].tolist(), strict=True))
            made[name] = torch.tensor([[types.get(token, 0) for token in tokens[0].tolist()]])
        return made

    def _prepared(self, pictures: Pictures, tokens: torch.Tensor) -> dict[str, Any]:
        """Read the tensors that a caller's processor has made."""
        is_image = tokens.eq(self._model.model.config.image_token_id).long()
        return {**dict.fromkeys(_TOKEN_TYPES, is_image), **load_file(str(pictures.pixel_file), backend="pread")}

    @cached_property
    def _processor(self) -> Any:
        return load_preprocessor(self._source, self._trust_remote_code)
