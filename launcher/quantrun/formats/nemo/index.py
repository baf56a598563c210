"""The index of a PyTorch distributed checkpoint: which chunk of which tensor lies where."""

import collections
import math
import pickle
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from quantrun.errors import Refusal, first_line
from quantrun.store.files import read_json_object
from quantrun.store.tensor_files import DTYPES

# What these pickles may name. None is imported: each stands for a `_Record`.
_ALLOWED = {
    "torch.distributed.checkpoint.metadata": "Metadata StorageMeta MetadataIndex TensorStorageMetadata "
    "BytesStorageMetadata ChunkStorageMetadata TensorProperties _MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem": "_StorageInfo _StoragePrefix",
    "torch.distributed.checkpoint.planner": "SavePlan WriteItem WriteItemType TensorWriteData BytesIOWriteData",
    "megatron.core.dist_checkpointing.strategies.torch": "MCoreMetadata MCoreSavePlan",
    "torch.serialization": "_get_layout",
    "torch._utils": "_rebuild_tensor_v2",
    "torch.storage": "_load_from_bytes",
    "pathlib": "PosixPath PurePosixPath Path",
    "pathlib._local": "PosixPath PurePosixPath Path",
}
_OTHER_DTYPES = ("float8_e5m2", "uint16", "uint32", "uint64", "complex64")


class _Record:
    """Stands in for a pickled object of an allowed class, and only keeps its state."""

    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _ALLOWED.get(module, "").split():
            return type(name, (_Record,), {})
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch", "Size"):
            return tuple
        if module == "torch" and name in (*DTYPES, *_OTHER_DTYPES):
            return name
        raise pickle.UnpicklingError(f"it refers to {module:.80}.{name:.80}, which is not on the allow-list")


def load_inert(file: BinaryIO) -> Any:
    """Unpickle a file without importing or running anything that it names.

    Shapes come as tuples, dtypes as their names, and other objects as records of their state.
    """
    return _InertUnpickler(file).load()


@dataclass(frozen=True)
class Span:
    """The bytes of a file that one call of `torch.save` wrote."""

    file: Path
    offset: int
    length: int


@dataclass(frozen=True)
class Chunk:
    """A rectangular part of a tensor, which begins at `origin` and is stored in `span`."""

    span: Span
    origin: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class IndexedTensor:
    """A tensor as the index lists it."""

    dtype: str
    shape: tuple[int, ...]
    chunks: tuple[Chunk, ...]


@dataclass(frozen=True)
class Index:
    """A checkpoint's tensors and pickled objects, by key."""

    folder: Path
    tensors: dict[str, IndexedTensor]
    objects: dict[str, Span]


def read_index(folder: Path) -> Index:
    backend = read_json_object(folder / "metadata.json").get("sharded_backend")
    if backend != "torch_dist":
        raise Refusal(
            f"the weights in {folder} are in the format {backend!r:.40}. Save them again as torch_dist, NeMo's default."
        )
    path = folder / ".metadata"
    if not path.is_file():
        raise Refusal(f"{path} is missing. A copy made with a * leaves out such hidden files: copy the folder itself.")
    with path.open("rb") as file:
        try:
            return _parse(load_inert(file).state, folder)
        except Exception as error:  # A malformed pickle can raise nearly anything.
            raise Refusal(f"{path} is not the index of a distributed checkpoint: {first_line(error):.300}.") from None


def _whole_numbers(values: Any) -> tuple[int, ...]:
    if not all(type(value) is int and value >= 0 for value in values):
        raise ValueError("a size or an offset is not a whole number")
    return tuple(values)


def _parse(metadata: dict[str, Any], folder: Path) -> Index:
    spans, files = {}, dict[str, Path]()
    for key, stored in metadata["storage_data"].items():
        name = stored.state["relative_path"]
        if name not in files:
            if Path(name.removeprefix("../weights/")).name != name.removeprefix("../weights/"):
                raise ValueError(f"it names {name!r:.80}, which is not a file of the checkpoint")
            files[name] = folder / name
        if stored.state.get("transform_descriptors"):
            raise ValueError("its chunks are compressed")
        span = Span(files[name], *_whole_numbers([stored.state["offset"], stored.state["length"]]))
        spans[key.state["fqn"], key.state.get("offset")] = span
    tensors, objects = {}, {}
    for key, entry in metadata["state_dict_metadata"].items():
        if not isinstance(key, str):
            raise ValueError("a key is not text")
        if type(entry).__name__ == "BytesStorageMetadata":
            objects[key] = spans[key, None]
            continue
        places = [
            [_whole_numbers(chunk.state[part]) for part in ("offsets", "sizes")] for chunk in entry.state["chunks"]
        ]
        chunks = tuple(Chunk(spans[key, origin], origin, shape) for origin, shape in places if math.prod(shape))
        tensors[key] = IndexedTensor(
            str(entry.state["properties"].state[0]), _whole_numbers(entry.state["size"]), chunks
        )
    return Index(folder, tensors, objects)


def check_whole(index: Index, keys: list[str]) -> None:
    """Refuse if a chunk of those tensors is not there to be read."""
    needed: dict[Path, int] = {}
    for key in keys:
        tensor = index.tensors[key]
        fits = all(
            len(chunk.origin) == len(chunk.shape) == len(tensor.shape)
            and all(
                start + size <= full for start, size, full in zip(chunk.origin, chunk.shape, tensor.shape, strict=True)
            )
            for chunk in tensor.chunks
        )
        covered = sum(math.prod(shape) for shape in {chunk.origin: chunk.shape for chunk in tensor.chunks}.values())
        if not fits or covered != math.prod(tensor.shape):
            raise Refusal(f"the chunks that {index.folder / '.metadata'} lists do not make up {key}.")
        for span in (chunk.span for chunk in tensor.chunks):
            needed[span.file] = max(needed.get(span.file, 0), span.offset + span.length)
    for file, size in needed.items():
        if not file.is_file() or file.stat().st_size < size:
            raise Refusal(f"the weight file {file} is {'truncated' if file.exists() else 'missing'}. Copy it again.")
