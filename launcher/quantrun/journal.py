"""The journal: each finished fused group in one neutral form, with no trace of the layout.

docs/output.md describes the files. A candidate is one recipe's answer for a group.
"""

import json
import shutil
import zlib
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save

from quantrun.atomic import whole_file, write_json
from quantrun.errors import Refusal, RunFailure
from quantrun.quantized import LinearRecord, QuantizedLinear, SolvedGroup
from quantrun.sources.architecture import read_json_object

JOURNAL_VERSION = 1


class GroupId(NamedTuple):
    layer: int
    group: str


@dataclass(frozen=True)
class Journal:
    folder: Path

    @property
    def _manifest(self) -> Path:
        return self.folder / "manifest.json"

    def check_continues(self, identity: dict[str, Any]) -> None:
        """Refuse to add to entries that were made from something else. `identity` is all that decides them."""
        if not self._manifest.exists() or not any(self.folder.glob("*/*.safetensors")):
            return
        advice = "Choose another output folder, or pass --overwrite to start again."
        manifest = read_json_object(self._manifest)
        if manifest.get("version") != JOURNAL_VERSION:
            raise Refusal(f"{self._manifest} is of a version that this quantrun cannot read. {advice}")
        stored = manifest.get("identity", {})
        if changed := [key for key, value in json.loads(json.dumps(identity)).items() if stored.get(key) != value]:
            raise Refusal(
                f"{self.folder.parents[1]} holds unfinished work of a job that differs in its "
                f"{' and '.join(changed)}. {advice}"
            )

    def start(self, identity: dict[str, Any], keep_entries: bool) -> None:
        if self.folder.exists() and not (keep_entries and self._manifest.exists()):
            shutil.rmtree(self.folder)
        self.folder.mkdir(exist_ok=True)
        write_json(self._manifest, {"version": JOURNAL_VERSION, "identity": identity})

    def write(self, candidate: str, group: GroupId, solved: SolvedGroup) -> None:
        tensors = {
            f"{name}:{part}": tensor
            for name, linear in solved.linears.items()
            for part, tensor in _stored_parts(linear).items()
        }
        records = {name: asdict(record) for name, record in solved.records.items()}
        # One key, because safetensors writes several in a random order.
        metadata = {"quantrun": json.dumps({"records": records, "crc32": _checksum(tensors, records)})}
        path = self.path(candidate, group)
        path.parent.mkdir(exist_ok=True)
        with whole_file(path) as file:
            file.write(save(tensors, metadata))

    def read(self, candidate: str, group: GroupId) -> SolvedGroup:
        path = self.path(candidate, group)
        try:
            with safe_open(path, "pt") as opened:
                names = opened.keys()
                tensors = {name: opened.get_tensor(name) for name in names}
                entry = json.loads(opened.metadata()["quantrun"])
            intact = entry["crc32"] == _checksum(tensors, entry["records"])
        except (OSError, SafetensorError, ValueError, KeyError, TypeError):
            intact = False
        if not intact:
            raise RunFailure(f"the journal entry {path} is missing or damaged. Run the job again to redo it.")
        return SolvedGroup(
            linears={name: _from_parts(name, tensors) for name in entry["records"]},
            records={
                name: LinearRecord(**{**record, "fallbacks": tuple(record["fallbacks"])})
                for name, record in entry["records"].items()
            },
        )

    def find(self, candidate: str, group: GroupId) -> SolvedGroup | None:
        """The entry, if it is there and intact."""
        try:
            return self.read(candidate, group)
        except RunFailure:
            return None

    def path(self, candidate: str, group: GroupId) -> Path:
        return self.folder / candidate / f"{group.layer:04d}.{group.group}.safetensors"


def _stored_parts(linear: QuantizedLinear) -> dict[str, torch.Tensor]:
    parts = {field.name: getattr(linear, field.name) for field in fields(linear)}
    codes = linear.codes
    if codes.dtype == torch.int8 and codes.shape[1] % 2 == 0 and codes.min() >= -8 and codes.max() <= 7:
        unsigned = (parts.pop("codes") + 8).view(torch.uint8)
        parts["nibbles"] = unsigned[:, 0::2] | (unsigned[:, 1::2] << 4)
    # Copies, because safetensors refuses tensors that share memory, as the parts of a fused group do.
    return {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in parts.items()
        if tensor is not None
    }


def _from_parts(linear: str, tensors: dict[str, torch.Tensor]) -> QuantizedLinear:
    parts = {key.partition(":")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{linear}:")}
    if (nibbles := parts.pop("nibbles", None)) is not None:
        parts["codes"] = torch.stack([nibbles & 15, nibbles >> 4], dim=-1).flatten(1).view(torch.int8) - 8
    return QuantizedLinear(**parts)


def _checksum(tensors: dict[str, torch.Tensor], records: dict[str, Any]) -> int:
    checksum = zlib.crc32(json.dumps(records).encode())
    for name, tensor in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {tensor.dtype} {tuple(tensor.shape)}".encode(), checksum)
        checksum = zlib.crc32(tensor.flatten().view(torch.uint8).numpy().data, checksum)
    return checksum
