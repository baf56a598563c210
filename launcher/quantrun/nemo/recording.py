"""Finding out what a user's forward loop feeds a model, by giving it a stand-in that records its inputs."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch

from quantrun.data.model_inputs import pixels_of, sequences_of, store_pixels
from quantrun.data.samples import Pictures, Samples, Tokens
from quantrun.distributed import megatron
from quantrun.distributed.collectives import Mesh, World, joined_mesh
from quantrun.distributed.layout import Layout
from quantrun.errors import Refusal
from quantrun.models.auto import load_tokenizer
from quantrun.models.source import ModelConfig


class _NemoTokenizer:
    """The part of NeMo's tokenizer wrapper that calibration loops use."""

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
    """A pipeline stage that records its inputs, and whose outputs are zeros of the usual shapes."""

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
        pp_rank, layout = self._mesh.position.pp_rank, self._mesh.layout
        shape = (1, 1) if self.received is None else self.received.shape[1::-1]
        if input_ids is not None:
            shape = torch.atleast_2d(input_ids).shape[:2]
        # A refusal is raised on all ranks once the loop is over. Raising it here would leave other stages waiting.
        try:
            if pp_rank == 0 and not self.problem:
                sequences = list(sequences_of(input_ids, position_ids, attention_mask))
                if pixels := pixels_of({**others, "images": images}, self._model.takes_images, len(sequences)):
                    self.pictures[len(self.sequences)] = store_pixels(
                        pixels, self._pixel_folder, writes=self._mesh.position.tp_rank == 0
                    )
                self.sequences += sequences
                self.batch_size = max(self.batch_size, shape[0])
        except Refusal as refusal:
            self.problem = str(refusal)
        zero = torch.zeros((), device=self.device)
        if pp_rank < layout.pp - 1:
            return zero.expand(shape[1], shape[0], 1).contiguous()
        vocabulary = self._model.architecture.vocabulary or self._model.config.get("vocab_size", 1)
        return zero.expand(*shape) if labels is not None else zero.expand(*shape, vocabulary)


def record_samples(
    forward_loop: Callable[[Any], Any],
    model: ModelConfig,
    trust_remote_code: bool,
    world: World,
    layout: Layout,
    pixel_folder: Path,
) -> tuple[Samples, int]:
    """Run the forward loop, and return the samples that it fed the model and its largest batch size.

    The loop runs once on each rank, in the process groups that it would have under NeMo.
    """
    set_aside, on_device = megatron.callers_groups_set_aside(), megatron.running_on(world.device)
    with set_aside, joined_mesh(world, layout) as mesh, torch.no_grad(), on_device:
        forward_loop(recorder := _Recorder(model, trust_remote_code, mesh, pixel_folder))
        # The ranks also wait here for the slowest loop, which may take longer than the timeout for disconnecting.
        world.refuse_together(recorder.problem)
    reports_samples = mesh.position.tp_rank == mesh.position.pp_rank == 0
    seen = [(tokens, recorder.pictures.get(number)) for number, tokens in enumerate(recorder.sequences)]
    by_dp_rank = [fed for fed in world.all_gather(seen if reports_samples else None) if fed]
    # A loop that knows nothing of data parallelism feeds each DP rank the same samples.
    distinct = [fed for number, fed in enumerate(by_dp_rank) if fed not in by_dp_rank[:number]]
    if not distinct:
        raise Refusal("the forward loop gave the model no tokens.")
    sequences, pictures = zip(*(sample for fed in distinct for sample in fed), strict=True)
    return Samples(list(sequences), {n: images for n, images in enumerate(pictures) if images}), max(
        world.all_gather(recorder.batch_size)
    )
