"""Finding out what a user's forward loop feeds a model, by giving it one that only takes notes."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save

from quantrun.data.samples import Pictures, Samples, Tokens
from quantrun.data.tokenizer import load_tokenizer
from quantrun.engine import megatron
from quantrun.engine.collectives import Mesh, World
from quantrun.errors import Refusal
from quantrun.planning.layout import Layout
from quantrun.sources.source import ModelConfig

_NOT_TAKEN = ("decoder_input", "inputs_embeds", "packed_seq_params", "pixel_values_videos")
_BESIDE_PIXELS = ("image_grid_thw", "pixel_attention_mask")


class _NemoTokenizer:
    """The part of NeMo's wrapper that calibration loops use."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer, self.vocab_size = tokenizer, len(tokenizer)
        self.bos = self.bos_id = tokenizer.bos_token_id
        self.eos = self.eos_id = self.eod = tokenizer.eos_token_id
        self.pad = self.pad_id = tokenizer.pad_token_id

    def text_to_ids(self, text: str) -> Tokens:
        return list(self.tokenizer(text, add_special_tokens=False)["input_ids"])

    def ids_to_text(self, ids: Tokens) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=True))


class _Recorder(megatron.Scheduled):
    """A pipeline stage whose outputs are zeros of the usual shapes."""

    def __init__(self, model: ModelConfig, trust_remote_code: bool, mesh: Mesh, pixel_folder: Path) -> None:
        super().__init__(megatron.transformer_config(mesh.layout, torch.float32))
        self.device = mesh.device
        self.sequences: list[Tokens] = []
        self.pictures: dict[int, Pictures] = {}
        self.batch_size, self._pixel_folder = 1, pixel_folder
        self.problem: str | None = None
        self._model, self._trust_remote_code, self._mesh = model, trust_remote_code, mesh
        # Loops ask a parameter for the device.
        self.placeholder = torch.nn.Parameter(torch.zeros(1, device=mesh.device))

    @cached_property
    def tokenizer(self) -> _NemoTokenizer:
        return _NemoTokenizer(load_tokenizer(self._model, self._trust_remote_code))

    def forward(
        self,
        input_ids: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        images: Any = None,
        **others: Any,
    ) -> torch.Tensor:
        stage, layout = self._mesh.position.stage, self._mesh.layout
        shape = (1, 1) if self.received is None else self.received.shape[1::-1]
        if input_ids is not None:
            shape = torch.atleast_2d(input_ids).shape[:2]
        # It is raised once the loop is over, on all ranks alike. Here, it would leave other stages waiting.
        try:
            if stage == 0 and not self.problem:
                sequences = list(_sequences(input_ids, position_ids, attention_mask))
                if pixels := _pixels({**others, "images": images}, self._model.takes_images, len(sequences)):
                    self.pictures[len(self.sequences)] = self._kept(pixels)
                self.sequences += sequences
                self.batch_size = max(self.batch_size, shape[0])
        except Refusal as refusal:
            self.problem = str(refusal)
        zero = torch.zeros((), device=self.device)
        if stage < layout.pp - 1:
            return zero.expand(shape[1], shape[0], 1).contiguous()
        vocabulary = self._model.architecture.vocabulary or self._model.config.get("vocab_size", 1)
        return zero.expand(*shape) if labels is not None else zero.expand(*shape, vocabulary)

    def _kept(self, pixels: dict[str, torch.Tensor]) -> Pictures:
        """Pixels are too many to hold, so they go to a file that is named after its content."""
        content = save({name: tensor.to("cpu", copy=True).contiguous() for name, tensor in pixels.items()})
        file = self._pixel_folder / f"{hashlib.sha256(content).hexdigest()[:32]}.safetensors"
        if self._mesh.position.shard == 0:
            self._pixel_folder.mkdir(exist_ok=True)
            partial = file.with_name(f".{self._mesh.world.rank}.partial")
            partial.write_bytes(content)
            partial.replace(file)
        return Pictures((), {}, pixels["image_grid_thw"].tolist() if "image_grid_thw" in pixels else None, str(file))


def _pixels(inputs: dict[str, Any], takes_images: bool, samples: int) -> dict[str, torch.Tensor]:
    given = {name: own for name, own in inputs.items() if own is not None and (not hasattr(own, "__len__") or len(own))}
    for name in (*_NOT_TAKEN, *(() if takes_images else ("images", "pixel_values"))):
        if name in given:
            raise Refusal(f"the forward loop passes {name}, on which this model cannot be calibrated.")
    values = given.get("images", given.get("pixel_values"))
    if values is None:
        return {}
    if not isinstance(values, torch.Tensor) or samples != 1:
        raise Refusal("the forward loop must pass images as the processor's pixel_values, for one sample at a time.")
    return {"pixel_values": values, **{name: given[name] for name in _BESIDE_PIXELS if name in given}}


def _sequences(ids: torch.Tensor | None, positions: torch.Tensor | None, mask: torch.Tensor | None) -> Iterator[Tokens]:
    """Without padding, and cut where the positions start again."""
    if ids is None or ids.is_floating_point() or ids.dim() > 2:
        raise Refusal("the forward loop must pass input_ids: whole numbers, as [samples, positions].")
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
        raise Refusal("the forward loop passes position_ids or an attention_mask that do not fit input_ids.") from None
    for row, own, kept in zip(ids, places, real, strict=True):
        restarts = (own[kept].diff() < 0).nonzero()[:, 0] + 1
        yield from (part.tolist() for part in row[kept].tensor_split(restarts) if len(part))


def record_samples(
    forward_loop: Callable[[Any], Any],
    model: ModelConfig,
    trust_remote_code: bool,
    world: World,
    layout: Layout,
    pixel_folder: Path,
) -> tuple[Samples, int]:
    """With the largest batch. The loop runs once on each rank, in the groups that it would have under NeMo."""
    with megatron.callers_groups_set_aside():
        mesh = Mesh(world, layout)
        recorder = _Recorder(model, trust_remote_code, mesh, pixel_folder)
        try:
            with torch.no_grad(), megatron.running_on(world.device):
                forward_loop(recorder)
        except Exception:
            if world.size == 1:  # Its caller may go on, as in a notebook.
                mesh.close()
            raise
        mesh.close()
    world.refuse_together(recorder.problem)
    speaks = mesh.position.shard == mesh.position.stage == 0
    seen = [(tokens, recorder.pictures.get(number)) for number, tokens in enumerate(recorder.sequences)]
    replicas = [own for own in world.share(seen if speaks else None) if own]
    # A loop that knows nothing of replicas feeds each the same.
    distinct = [own for number, own in enumerate(replicas) if own not in replicas[:number]]
    if not distinct:
        raise Refusal("the forward loop gave the model no tokens.")
    sequences, pictures = zip(*(sample for own in distinct for sample in own), strict=True)
    return Samples(list(sequences), {n: own for n, own in enumerate(pictures) if own}), max(
        world.share(recorder.batch_size)
    )
