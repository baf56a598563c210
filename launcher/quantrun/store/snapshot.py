"""The activations at the input of one layer, from which a job continues.

docs/output.md describes the files. The index is written last, so a snapshot without one does not exist.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from quantrun.store.entries import checksum_of
from quantrun.store.files import whole_file, write_json
from quantrun.store.inventory import remove_named
from quantrun.store.paths import ACTIVATION_FILES

# For each sample's number as text, or each batch's key: its file, and the CRC-32 of its rows.
Index = dict[str, tuple[str, int]]


class DamagedSnapshot(Exception):
    """A file of the snapshot is missing or unreadable, or fails its checksum."""


@dataclass(frozen=True)
class Snapshot:
    """The saved activations at the input of `layer`. `root` has a subfolder for each layer with a snapshot."""

    root: Path
    layer: int

    @classmethod
    def latest(cls, root: Path, up_to: int) -> "Snapshot | None":
        """Return the complete snapshot of the deepest layer that is not beyond `up_to`, if there is one."""
        layers = [int(index.parent.name) for index in root.glob("[0-9]*/index.json") if index.parent.name.isdecimal()]
        usable = [layer for layer in layers if layer <= up_to]
        return cls(root, max(usable)) if usable else None

    @property
    def _folder(self) -> Path:
        return self.root / f"{self.layer:04d}"

    def write_batch(self, rows: dict[str, torch.Tensor]) -> Index:
        """Write a batch's activations, and return their part of the index. Each key starts with a sample's number."""
        tensors = {key: tensor.clone() for key, tensor in rows.items()}
        name = f"{min(int(key.partition('-')[0]) for key in rows)}.safetensors"
        self._folder.mkdir(parents=True, exist_ok=True)
        with whole_file(self._folder / name) as file:
            file.write(save(tensors))
        return {number: (name, self._checksum(number, tensor)) for number, tensor in tensors.items()}

    def publish(self, index: Index) -> None:
        """Write the index, which completes this snapshot, and remove the snapshots of other layers."""
        write_json(self._folder / "index.json", index)
        # The indexes go first, so that no snapshot that is half removed looks whole.
        of_other_layers = rf"(?!{self._folder.name}/)"
        for names in (r"\d+/index\.json", ACTIVATION_FILES.pattern):
            remove_named(self.root, re.compile(of_other_layers + names))

    def index(self) -> Index:
        try:
            index: Index = json.loads((self._folder / "index.json").read_bytes())
        except (OSError, ValueError):
            raise DamagedSnapshot from None
        return index

    def read(self, index: Index, key: str) -> torch.Tensor:
        """Return the activations that were written under this key, or raise DamagedSnapshot."""
        try:
            name, checksum = index[key]
            with safe_open(self._folder / name, "pt", backend="pread") as opened:
                rows: torch.Tensor = opened.get_tensor(key)
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            raise DamagedSnapshot from None
        if self._checksum(key, rows) != checksum:
            raise DamagedSnapshot
        return rows

    def _checksum(self, number: str, rows: torch.Tensor) -> int:
        return checksum_of({number: rows}, {"layer": self.layer})
