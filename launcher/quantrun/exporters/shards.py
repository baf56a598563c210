"""Writing sharded safetensors a piece at a time, so that memory depends on neither shard nor model size.

The safetensors library writes a file only from tensors that are all in memory.
"""

import json
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from quantrun.atomic import whole_file, write_json
from quantrun.sources.headers import DTYPES, TensorSpec


@dataclass(frozen=True)
class Bundle:
    """Tensors that are made together and stored in one shard."""

    specs: dict[str, TensorSpec]
    # Yields (name, piece). A tensor may come as several runs of rows, in order.
    produce: Callable[[], Iterable[tuple[str, torch.Tensor]]]

    @property
    def bytes(self) -> int:
        return sum(spec.bytes for spec in self.specs.values())


def write_checkpoint(
    folder: Path, bundles: Iterable[Bundle], shard_bytes: int, on_progress: Callable[[float], None]
) -> None:
    shards = plan_shards(bundles, shard_bytes)
    total = sum(bundle.bytes for shard in shards.values() for bundle in shard)
    written = 0

    def advance(count: int) -> None:
        nonlocal written
        written += count
        on_progress(written / total)

    for name, shard in shards.items():
        write_shard(folder / name, shard, advance)
    if len(shards) > 1:
        weight_map = {tensor: name for name, shard in shards.items() for bundle in shard for tensor in bundle.specs}
        index = {"metadata": {"total_size": total}, "weight_map": dict(sorted(weight_map.items()))}
        write_json(folder / "model.safetensors.index.json", index)


def plan_shards(bundles: Iterable[Bundle], shard_bytes: int) -> dict[str, list[Bundle]]:
    shards: list[list[Bundle]] = []
    room = 0
    for bundle in bundles:
        if not shards or bundle.bytes > room:
            shards.append([])
            room = shard_bytes
        shards[-1].append(bundle)
        room -= bundle.bytes
    if len(shards) == 1:
        return {"model.safetensors": shards[0]}
    return {f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard for number, shard in enumerate(shards, 1)}


def write_shard(path: Path, bundles: Sequence[Bundle], on_written: Callable[[int], None]) -> None:
    specs = {name: spec for bundle in bundles for name, spec in bundle.specs.items()}
    header, spans = _header(specs)
    cursors = {name: start for name, (start, _) in spans.items()}
    with whole_file(path) as file:
        file.write(header)
        for bundle in bundles:
            for name, piece in bundle.produce():
                spec = specs[name]
                if str(piece.dtype) != f"torch.{spec.dtype}" or piece.shape[1:] != spec.shape[1:]:
                    raise ValueError(f"{name} was declared as {spec} and came as {piece.dtype} {list(piece.shape)}")
                file.seek(len(header) + cursors[name])
                file.write(piece.contiguous().flatten().view(torch.uint8).numpy().data)
                cursors[name] += piece.nbytes
            on_written(bundle.bytes)
        if unfilled := [name for name, (_, stop) in spans.items() if cursors[name] != stop]:
            raise ValueError(f"{unfilled[0]} did not come in the size that was declared for it")


def _header(specs: dict[str, TensorSpec]) -> tuple[bytes, dict[str, tuple[int, int]]]:
    table: dict[str, object] = {"__metadata__": {"format": "pt"}}
    spans, offset = {}, 0
    # Widest elements first, which leaves every tensor aligned for readers that map the file.
    for name, spec in sorted(specs.items(), key=lambda item: -DTYPES[item[1].dtype][2]):
        spans[name] = offset, offset + spec.bytes
        table[name] = {"dtype": DTYPES[spec.dtype][0], "shape": spec.shape, "data_offsets": spans[name]}
        offset += spec.bytes
    text = json.dumps(table, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text, spans
