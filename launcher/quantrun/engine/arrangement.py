"""What the decoder must be told of where a batch's images lie."""

from typing import Any, NamedTuple

import torch


class Arrangement(NamedTuple):
    """The default is that of text."""

    # [axes, samples, positions], where images have positions of their own.
    positions: torch.Tensor | None = None
    # [samples, positions]: 1 for an image's tokens, where those all attend to each other.
    is_image: torch.Tensor | None = None
    # [samples, positions] on the host, for a model that is run from its tokens.
    tokens: torch.Tensor | None = None

    def arguments(self, config: Any, hidden: torch.Tensor, cache: Any = None) -> dict[str, Any]:
        if self.is_image is None:
            return {"position_ids": self.positions}
        from transformers.models.gemma3 import modeling_gemma3 as gemma

        blocks = gemma.get_block_sequence_ids_for_mask(self.is_image, hidden.device)
        return {"attention_mask": gemma.create_masks_for_vision_model(config, hidden, None, cache, None, blocks)}

    def of_the_next_token(self) -> "Arrangement":
        return Arrangement(
            None if self.positions is None else (self.positions.max() + 1).expand(len(self.positions), 1, 1)
        )
