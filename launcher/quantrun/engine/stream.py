"""One replica's batches on their way through the model, a window at a time."""

from collections.abc import Callable
from typing import Literal

import torch

from quantrun.data.samples import Tokens
from quantrun.engine import megatron
from quantrun.engine.boundary import BoundaryStore
from quantrun.engine.collectives import Mesh
from quantrun.engine.stage import Stage
from quantrun.sources.weights import WeightReader

# What a pass leaves in the store: the window's input, to run it again; its output, to go on; or nothing.
Keep = Literal["input", "output"] | None


class Stream:
    """Between windows the activations rest on the first stage. Its shards take turns in keeping a batch."""

    def __init__(self, batches: list[list[Tokens]], stage: Stage, mesh: Mesh, store: BoundaryStore, width: int) -> None:
        self.batches, self.store = batches, store
        self._stage, self._mesh, self._width = stage, mesh, width
        self._is_first = mesh.position.stage == 0
        self._is_last = mesh.position.stage == mesh.layout.pp - 1
        self._kept = range(mesh.position.shard, len(batches), mesh.layout.tp)

    def embed(self, reader: WeightReader) -> None:
        """Start from the tokens, holding only the rows of the embedding that they use."""
        if not self._is_first or not self._kept:
            return
        used = torch.tensor(sorted({token for index in self._kept for ids in self.batches[index] for token in ids}))
        rows, start = [], 0
        for chunk in reader.row_chunks(reader.source.embedding_tensor):
            rows.append(chunk[used[(used >= start) & (used < start + len(chunk))] - start])
            start += len(chunk)
        table = torch.cat(rows)
        for index in self._kept:
            hidden = torch.zeros(self._shape(index), dtype=self._stage.dtype)
            for row, ids in zip(hidden, self.batches[index], strict=True):
                row[: len(ids)] = table[torch.searchsorted(used, torch.tensor(ids))]
            self.store.put(index, hidden)

    def advance(self, before_batch: Callable[[int], None], keep: Keep) -> None:
        """Run all batches through the layers that the stages have loaded."""

        def forward(index: int, received: torch.Tensor | None) -> torch.Tensor:
            before_batch(index)
            output = self._stage.forward(self._fetch(index, keep == "input") if received is None else received)
            if self._is_last and keep == "output" and index in self._kept:
                self.store.put(index, output)
            return output

        count = len(self.batches)
        with torch.no_grad(), megatron.running_on(self._mesh.device):
            megatron.run_schedule(self._stage.megatron_config, range(count), count, forward)
        if keep == "output" and self._mesh.layout.pp > 1:
            self._return_to_first_stage()

    def real_rows(self, index: int) -> torch.Tensor | None:
        """Which of a flattened batch's rows are tokens, or None if all are."""
        lengths = [len(ids) for ids in self.batches[index]]
        if min(lengths) == max(lengths):
            return None
        is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return is_real.flatten().nonzero()[:, 0].to(self._mesh.device)

    def _shape(self, index: int) -> tuple[int, int, int]:
        return len(self.batches[index]), max(map(len, self.batches[index])), self._width

    def _fetch(self, index: int, leave: bool) -> torch.Tensor:
        if index in self._kept:
            hidden = self.store.take(index, leave).to(self._mesh.device)
        else:
            hidden = torch.empty(self._shape(index), dtype=self._stage.dtype, device=self._mesh.device)
        self._mesh.broadcast_from_shard(hidden, index % self._mesh.layout.tp)
        return hidden

    def _return_to_first_stage(self) -> None:
        mesh = self._mesh
        first, last = (mesh.rank_at(mesh.position._replace(stage=stage)) for stage in (0, mesh.layout.pp - 1))
        for index in self._kept:
            if self._is_last:
                mesh.send(self.store.take(index).to(mesh.device), first)
            elif self._is_first:
                self.store.put(index, mesh.receive(self._shape(index), self._stage.dtype, last))
