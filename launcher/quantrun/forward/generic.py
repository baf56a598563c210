"""The embedder, stage, head and generation of a model without a family record, and the choice of path for each."""

from collections.abc import Sequence

import torch
from torch import nn

from quantrun.data.samples import Pictures, Tokens
from quantrun.distributed.collectives import Mesh
from quantrun.errors import RunFailure
from quantrun.forward.embedding import BatchPositions, Embedder
from quantrun.forward.generation import Prompt, StreamedModel
from quantrun.forward.generic_model import GenericModel, release_parameters
from quantrun.forward.stage import Head, Stage
from quantrun.models.auto import load_preprocessor
from quantrun.models.weights import WeightReader


def make_embedder(reader: WeightReader, device: torch.device, dtype: torch.dtype, trust_remote_code: bool) -> Embedder:
    if reader.source.architecture.family.is_generic:
        return GenericEmbedder(reader, device, dtype)
    return Embedder(reader, device, dtype, trust_remote_code)


def make_stage(reader: WeightReader, mesh: Mesh, dtype: torch.dtype) -> Stage:
    return (GenericStage if reader.source.architecture.family.is_generic else Stage)(reader, mesh, dtype)


def make_head(reader: WeightReader, device: torch.device, dtype: torch.dtype) -> Head:
    return (GenericHead if reader.source.architecture.family.is_generic else Head)(reader, device, dtype)


def make_streamed_model(reader: WeightReader, device: torch.device, dtype: torch.dtype) -> StreamedModel:
    kind = GenericStreamedModel if reader.source.architecture.family.is_generic else StreamedModel
    return kind(reader, device, dtype)


class GenericEmbedder(Embedder):
    """Makes the first layer's input by running the model's forward pass up to that layer."""

    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        self._generic, source = _with_surroundings(reader, device, dtype), reader.source
        if getattr(self._generic.model.config, "type_vocab_size", 1) > 1:
            self._generic.separator = load_preprocessor(source, source.trusts_code).sep_token_id

    def rows(self, tokens: Tokens, pictures: Pictures | None = None) -> torch.Tensor:
        return self._generic.run(torch.tensor([tokens]), range(0))[0]

    def batch_positions(self, samples: Sequence[tuple[Tokens, Pictures | None]]) -> BatchPositions:
        longest = max(len(tokens) for tokens, _ in samples)
        padded = [[*tokens, *tokens[-1:] * (longest - len(tokens))] for tokens, _ in samples]
        return BatchPositions(tokens=torch.tensor(padded))

    def unload(self) -> None:
        self._generic.release_embedding()


class GenericStage(Stage):
    """Runs whole layers as the model's own modules, without tensor parallelism."""

    def unload(self) -> None:
        for layer in self.layers.values():
            release_parameters(layer)
        self.layers = {}

    def forward(self, hidden: torch.Tensor, batch_positions: BatchPositions) -> torch.Tensor:
        if not self.layers:
            return hidden
        assert batch_positions.tokens is not None
        output = self._generic.run(batch_positions.tokens, range(min(self.layers), max(self.layers) + 1), hidden)
        if output.dtype != self.dtype:
            raise RunFailure(
                f"this model's layers hand on {output.dtype}, which windows would round. "
                "Pass --set engine.compute_dtype=float32."
            )
        return output.contiguous()

    def _build(self) -> None:
        self._generic = _with_surroundings(self._reader, self._mesh.device, self.dtype)
        self._generic.learn_to_skip()

    def _load_layer(self, index: int) -> nn.Module:
        self._generic.load(self._generic.parameters_of(self._generic.layers[index]))
        return self._generic.layers[index]

    def _connect(self, first: int) -> None:
        """Do nothing: the layers never leave the model."""


class GenericHead(Head):
    """Runs all that the model's own code does after its last layer."""

    def __init__(self, reader: WeightReader, device: torch.device, dtype: torch.dtype) -> None:
        self._generic = _with_surroundings(reader, device, dtype)
        self._generic.learn_to_skip()
        self._generic.load_head()

    def __call__(self, hidden: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        output = self._generic.after_layers(tokens[None], hidden[None])
        # In question answering, an answer's start and end are each a choice among the positions.
        logits: torch.Tensor = torch.cat(output[:2]) if hasattr(output, "start_logits") else output[0]
        return logits.flatten(0, -2)


class GenericStreamedModel(StreamedModel):
    """Generates with a whole pass for each token. It keeps no KV cache, since each model has a kind of its own."""

    @torch.no_grad()
    def generate(self, prompt: Prompt, embedder: Embedder, limit: int, end: int | None) -> list[int]:
        tokens, answer = prompt[1].tokens, list[int]()
        assert tokens is not None
        while len(answer) < limit and answer[-1:] != [end]:
            so_far = torch.cat([tokens, tokens.new_tensor([answer])], dim=1)
            answer.append(int(self._generic.whole(so_far)[0][0, -1].argmax()))
        return answer

    def _build(self) -> list[nn.Module]:
        self._generic = _with_surroundings(self._reader, self._device, self._dtype)
        self._generic.load_head()
        return self._generic.layers


def _with_surroundings(reader: WeightReader, device: torch.device, dtype: torch.dtype) -> GenericModel:
    generic = GenericModel(reader, device, dtype)
    generic.load_surroundings()
    return generic
