"""From the tensors that a program feeds a model to samples, and from those to an ordinary data file."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from quantrun.data.samples import Pictures, Samples, Tokens
from quantrun.errors import Refusal
from quantrun.store.files import write_text, write_unsynced

# Model inputs that a sample cannot hold.
_NOT_TAKEN = ("decoder_input", "inputs_embeds", "packed_seq_params", "pixel_values_videos")
_BESIDE_PIXELS = ("image_grid_thw", "pixel_attention_mask", "image_sizes", "image_position_ids")


def pixels_of(inputs: dict[str, Any], takes_images: bool, samples: int) -> dict[str, torch.Tensor]:
    """The image tensors among a batch's inputs, or {} without images. Refuses inputs that cannot be calibrated on.

    `samples` is how many sequences the batch holds.
    """
    given = {
        name: value
        for name, value in inputs.items()
        if value is not None and (not hasattr(value, "__len__") or len(value))
    }
    for name in (*_NOT_TAKEN, *(() if takes_images else ("images", "pixel_values"))):
        if name in given:
            raise Refusal(f"the calibration passes {name}, on which this model cannot be calibrated.")
    values = given.get("images", given.get("pixel_values"))
    if values is None:
        return {}
    if not isinstance(values, torch.Tensor) or samples != 1:
        raise Refusal("the calibration must pass images as the processor's pixel_values, for one sample at a time.")
    return {"pixel_values": values, **{name: given[name] for name in _BESIDE_PIXELS if name in given}}


def sequences_of(
    ids: torch.Tensor | None, positions: torch.Tensor | None, mask: torch.Tensor | None
) -> Iterator[Tokens]:
    """Yield a batch's token sequences without padding. A packed row is cut where its positions start again."""
    if ids is None or ids.is_floating_point() or ids.dim() > 2:
        raise Refusal("the calibration must pass input_ids: whole numbers, as [samples, positions].")
    ids = torch.atleast_2d(ids).cpu()
    try:
        if mask is None:
            real = torch.ones_like(ids, dtype=torch.bool)
        elif mask.dim() <= 2:  # As in transformers: 1 for a token.
            real = mask.cpu().expand_as(ids) != 0
        else:  # As in Megatron: set where attention is barred, which for padding includes the token itself.
            real = mask.cpu().expand(len(ids), 1, ids.shape[1], ids.shape[1])[:, 0].diagonal(dim1=1, dim2=2) == 0
        places = (torch.arange(ids.shape[1]) if positions is None else positions.cpu()).expand_as(ids)
    except RuntimeError:
        raise Refusal("the calibration passes position_ids or an attention_mask that do not fit input_ids.") from None
    for row, row_positions, kept in zip(ids, places, real, strict=True):
        restarts = (row_positions[kept].diff() < 0).nonzero()[:, 0] + 1
        yield from (part.tolist() for part in row[kept].tensor_split(restarts) if len(part))


def store_pixels(pixels: dict[str, torch.Tensor], folder: Path, writes: bool = True) -> Pictures:
    """Write the pixels to a file that is named after its content, and return `Pictures` that refer to it.

    All samples' pixels are too many to hold in memory. Without `writes`, the file is only named.
    """
    content = save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in pixels.items()})
    file = folder / f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
    if writes:
        folder.mkdir(exist_ok=True)
        write_unsynced(file, content)
    return Pictures((), {}, pixels["image_grid_thw"].tolist() if "image_grid_thw" in pixels else None, str(file))


def as_data_section(samples: Samples, folder: Path) -> dict[str, Any]:
    """Write the samples to a JSON Lines file in `folder`, and return the `data` settings that read it.

    With a file in the output folder, the job resumes and repeats like any other.
    """
    records: list[dict[str, Any]] = [{"input_ids": ids} for ids in samples.sequences]
    for number, pictures in samples.pictures.items():
        records[number] |= {"pixel_file": pictures.pixel_file, "image_grid_thw": pictures.grids}
    file = folder / f"samples-{samples.digest[:12]}.jsonl"
    if not file.exists():
        write_text(file, "".join(json.dumps(record) + "\n" for record in records))
    of_other_data = dict.fromkeys(("shape", "column", "image_column", "packing"))
    return {
        **of_other_data,
        "source": str(file),
        "samples": len(records),
        "seq_len": max(2, *map(len, samples.sequences)),
    }
