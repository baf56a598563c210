"""Saving the activations between two windows, and starting from them."""

import logging
from functools import partial
from pathlib import Path

from quantrun.activity import Activity
from quantrun.engine.collectives import World
from quantrun.engine.stream import Stream
from quantrun.inventory import remove_named
from quantrun.output_paths import ACTIVATION_FILES
from quantrun.snapshot import DamagedSnapshot, Index, Snapshot

log = logging.getLogger(__name__)


class Saver:
    """All ranks call each method together."""

    def __init__(self, root: Path, stream: Stream, world: World, activity: Activity) -> None:
        self._root, self._stream, self._world, self._activity = root, stream, world, activity
        self._saved_layer = 0

    def start(self, first_needed: int) -> None:
        """From the latest intact snapshot that is not past the layer `first_needed`, or else from the tokens."""
        snapshot = self._world.from_rank_zero(lambda: Snapshot.latest(self._root, first_needed))
        if snapshot:
            self._activity.begin(f"restoring the input of layer {snapshot.layer}")
            if not self._world.any(not self._restored(snapshot)):
                log.info("Starting at layer %d, from its saved input.", snapshot.layer)
                self._saved_layer = snapshot.layer
                return
            log.warning("the saved input of layer %d is damaged, so it is computed again.", snapshot.layer)
        self.discard()
        self._activity.begin("embedding the samples")
        self._stream.embed(self._activity)

    def save(self) -> None:
        snapshot = Snapshot(self._root, self._stream.layer)
        if snapshot.layer == self._saved_layer:
            return
        self._activity.begin(f"saving the input of layer {snapshot.layer}")
        with self._activity.timed("save"):
            own: Index = {}
            for rows in self._stream.resting():
                own |= snapshot.write_batch(rows)
            index = {number: place for of_rank in self._world.share(own) for number, place in of_rank.items()}
            self._world.from_rank_zero(lambda: snapshot.publish(index))
        self._saved_layer = snapshot.layer

    def discard(self) -> None:
        self._world.from_rank_zero(lambda: remove_named(self._root, ACTIVATION_FILES))

    def _restored(self, snapshot: Snapshot) -> bool:
        try:
            self._stream.fill(snapshot.layer, partial(snapshot.read, snapshot.index()))
        except DamagedSnapshot:
            return False
        return True
