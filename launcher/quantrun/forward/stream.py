"""One DP rank's batches on their way through the model, a window at a time."""

from collections.abc import Callable, Iterator

import torch

from quantrun.data.samples import Batch, Pictures
from quantrun.distributed import megatron
from quantrun.distributed.collectives import Mesh
from quantrun.forward.embedding import Embedder
from quantrun.forward.stage import Stage
from quantrun.forward.transfers import BoundaryStore, to_device
from quantrun.models.weights import HOST
from quantrun.process.activity import Activity


class Stream:
    """Passes the batches through each window of layers, and stores their activations between windows.

    They are stored on the first pipeline stage, whose TP ranks take turns in keeping a batch. A window's input stays
    until the window is solved, so that a stop at any moment has something to save.
    """

    def __init__(
        self,
        batches: list[Batch],
        pictures: dict[int, Pictures],
        embedder: Embedder,
        stage: Stage,
        mesh: Mesh,
        store: BoundaryStore,
        width: int,
    ) -> None:
        self.batches, self.store, self._pictures, self._embedder = batches, store, pictures, embedder
        # Every stage computes the positions for itself, so they need not travel with the activations.
        self._positions_by_batch = [
            embedder.batch_positions([(ids, pictures.get(n)) for n, ids in batch.items()]) for batch in batches
        ]
        # The layer whose input is in the store.
        self.layer = 0
        self._stage, self._mesh, self._width = stage, mesh, width
        self._is_first = mesh.position.pp_rank == 0
        self._is_last = mesh.position.pp_rank == mesh.layout.pp - 1
        # The batches that fall to this TP rank, and those whose input this rank stores between windows.
        self._kept = range(mesh.position.tp_rank, len(batches), mesh.layout.tp)
        self._stored = self._kept if self._is_first else range(0)
        # The store's first slot for the batches' inputs, and for their outputs.
        self._inputs, self._outputs = 0, len(batches)

    def embed(self, activity: Activity) -> None:
        """Store layer 0's input, made from the tokens and images.

        After a stop the remaining samples are left as zeros, since layer 0's input is never saved.
        """
        samples = {number: ids for index in self._stored for number, ids in self.batches[index].items()}

        def rows_of(number: int) -> torch.Tensor:
            activity.refine(f"embedding sample {number}")
            if activity.stop.is_set():
                return torch.zeros(1, device=self._mesh.device)
            return self._embedder.rows(samples[number], self._pictures.get(number))

        self.fill(0, rows_of, self._mesh.device)
        self.store.settle()
        self._embedder.unload()

    def fill(self, layer: int, rows_of: Callable[[int], torch.Tensor], device: torch.device = HOST) -> None:
        """Start at `layer`. `rows_of` gives a sample's input to it, as [tokens, width] on `device`."""
        self.layer = layer
        for index in self._stored:
            hidden = torch.zeros(self._shape(index), dtype=self._stage.dtype, device=device)
            for row, (number, ids) in zip(hidden, self.batches[index].items(), strict=True):
                row[: len(ids)] = rows_of(number)
            self.store.free(self._inputs + index)
            self.store.put(self._inputs + index, hidden)

    def stored_rows(self) -> Iterator[dict[int, torch.Tensor]]:
        """Yield the stored input of each sample, by its number, a batch at a time. Over all ranks, each comes once."""
        for index in self._stored:
            rows = zip(self.batches[index].items(), self.store.get(self._inputs + index), strict=True)
            yield {number: row[: len(ids)] for (number, ids), row in rows}

    def run(self, before_batch: Callable[[int], None], keep_output: bool, stopping: Callable[[], bool]) -> None:
        """Pass all batches through the layers that the stages have loaded. After a stop the pass is worthless."""

        def forward(index: int, received: torch.Tensor | None) -> torch.Tensor:
            # Megatron's schedule cannot be left early, so after a stop the first stage sends one row for each batch.
            if received is None and self._mesh.tp_any(stopping()):
                return torch.zeros(1, 1, self._width, dtype=self._stage.dtype, device=self._mesh.device)
            if received is not None and received.shape != self._shape(index):
                return received
            before_batch(index)
            output = self._stage.forward(
                self._fetch(index) if received is None else received, self._positions_by_batch[index]
            )
            if self._is_last and keep_output and index in self._kept:
                self.store.put(self._outputs + index, output)
            return output

        count = len(self.batches)
        with torch.no_grad(), megatron.running_on(self._mesh.device):
            megatron.run_schedule(self._stage.megatron_config, range(count), count, forward)

    def move_on(self, layer: int) -> None:
        """Make the output that `run` kept the input of `layer`. In a pipeline, the last stage sends it to the first."""
        mesh = self._mesh
        first, last = (mesh.rank_at(mesh.position._replace(pp_rank=stage)) for stage in (0, mesh.layout.pp - 1))
        for index in self._kept:
            self.store.free(self._inputs + index)
            slot = self._outputs + index
            if self._is_last and not self._is_first:
                mesh.send(to_device(self.store.get(slot), mesh.device), first)
                self.store.free(slot)
            elif self._is_first and not self._is_last:
                self.store.put(self._inputs + index, mesh.receive(self._shape(index), self._stage.dtype, last))
        self.store.settle()
        if mesh.layout.pp == 1:
            self._inputs, self._outputs = self._outputs, self._inputs
        self.layer = layer

    def real_rows(self, index: int) -> torch.Tensor | None:
        """Return the indices of a flattened batch's rows that are tokens, or None if it has no padding."""
        lengths = [len(ids) for ids in self.batches[index].values()]
        if min(lengths) == max(lengths):
            return None
        is_real = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
        return to_device(is_real.flatten().nonzero()[:, 0], self._mesh.device)

    def _shape(self, index: int) -> tuple[int, int, int]:
        return len(self.batches[index]), max(map(len, self.batches[index].values())), self._width

    def _fetch(self, index: int) -> torch.Tensor:
        """Broadcast a batch's input from the TP rank that stores it, and return it."""
        if index in self._kept:
            hidden = to_device(self.store.get(self._inputs + index), self._mesh.device)
        else:
            hidden = torch.empty(self._shape(index), dtype=self._stage.dtype, device=self._mesh.device)
        self._mesh.tp_broadcast(hidden, index % self._mesh.layout.tp)
        return hidden
