"""Names, dtypes and shapes of a checkpoint's tensors, without torch and without reading a weight."""

import collections
import pickle
import zipfile
from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from quantrun.errors import Refusal, first_line
from quantrun.store.files import read_json_object
from quantrun.store.tensor_files import DTYPES, FROM_SAFETENSORS, TensorSpec

if TYPE_CHECKING:
    import torch

# In the order that transformers prefers them.
WEIGHT_ENTRY_POINTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


_FROM_STORAGE = {names.storage: dtype for dtype, names in DTYPES.items()}


@dataclass(frozen=True)
class StoredTensor(TensorSpec):
    """A tensor's dtype and shape, and the file that holds it."""

    file: Path


@dataclass(frozen=True)
class ScatteredTensor(StoredTensor, ABC):
    """A tensor whose parts lie in several places, as in a distributed checkpoint. Its format knows how to read it."""

    @property
    @abstractmethod
    def files(self) -> set[Path]:
        """The files that reading it touches."""

    @abstractmethod
    def read_rows(self, rows: "torch.Tensor", columns: slice = slice(None)) -> "torch.Tensor":
        """Read these rows and columns, in the stored dtype. A vector's rows are its elements."""


@dataclass(frozen=True)
class PickledTensor(TensorSpec):
    """A tensor as the pickle in an archive of `torch.save` describes it."""

    # The entry of the archive that holds the elements, and the tensor's offset and strides in it, in elements.
    storage: str
    offset: int
    strides: tuple[int, ...]


def entry_point(folder: Path) -> Path | None:
    """Return the weight file or index that transformers would load from the folder, if it has one."""
    return next((folder / name for name in WEIGHT_ENTRY_POINTS if (folder / name).exists()), None)


def shard_names(index: Path) -> list[str]:
    """Return the names of the weight files that an index lists."""
    weight_map = read_json_object(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise Refusal(f"{index} has no 'weight_map'.")
    names = {str(name): name for name in weight_map.values()}
    for name in names.values():
        if not isinstance(name, str) or Path(name).name != name:
            raise Refusal(f"{index} names {name!r:.80}, which is not a file in the model's folder.")
    return sorted(names)


def read_headers(folder: Path) -> dict[str, StoredTensor]:
    """Describe every tensor in a model folder's weight files, by its name."""
    entry = entry_point(folder)
    if entry is None:
        raise Refusal(f"{folder} holds no weights: expected one of {', '.join(WEIGHT_ENTRY_POINTS)}.")
    files = [folder / name for name in shard_names(entry)] if entry.suffix == ".json" else [entry]
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        if not file.is_file():
            raise Refusal(f"the weight file {file} is missing. Copy or download it again.")
        for name, tensor in read_header(file).items():
            if name in tensors:
                raise Refusal(f"{name} is stored twice, in {tensors[name].file} and {file}.")
            tensors[name] = tensor
    return tensors


def read_header(file: Path) -> dict[str, StoredTensor]:
    """Describe every tensor in one file of safetensors or of `torch.save`, by its name."""
    try:
        return _safetensors_header(file) if file.suffix == ".safetensors" else _pickle_header(file)
    except OSError as error:
        raise Refusal(f"cannot read the weight file {file}: {first_line(error)}.") from None
    except (SafetensorError, zipfile.BadZipFile) as error:
        with file.open("rb") as opened:
            start = opened.read(16)
        if start.startswith(b"version https"):
            raise Refusal(f"{file} is a Git LFS pointer, not weights. Run 'git lfs pull'.") from None
        if start.startswith(b"\x80\x02\x8a"):
            raise Refusal(f"{file} has the format of torch before 1.6. Save it as safetensors.") from None
        raise Refusal(
            f"the weight file {file} is truncated or damaged ({first_line(error)}). Copy or download it again."
        ) from None


def _safetensors_header(file: Path) -> dict[str, StoredTensor]:
    tensors = {}
    with safe_open(file, "numpy") as opened:
        names = opened.keys()
        for name in names:
            stored = opened.get_slice(name)
            if stored.get_dtype() not in FROM_SAFETENSORS:
                raise Refusal(f"{name} in {file} has the unsupported dtype {stored.get_dtype()}.")
            tensors[name] = StoredTensor(FROM_SAFETENSORS[stored.get_dtype()], tuple(stored.get_shape()), file)
    return tensors


class _HeaderUnpickler(pickle.Unpickler):
    """Reads `torch.save`'s table of contents. It can build a dict of descriptions and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *rest: PickledTensor(
                storage[1], tuple(shape), storage[2], offset, tuple(strides)
            )
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *rest: tensor
        if module == "torch" and name in _FROM_STORAGE:
            return _FROM_STORAGE[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")

    def persistent_load(self, storage: Any) -> Any:
        return storage


def read_pickled_table(archive: zipfile.ZipFile) -> Any:
    """Return what `torch.save` was given, with a `PickledTensor` in place of each tensor."""
    with archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl"))) as opened:
        return _HeaderUnpickler(opened).load()


def _pickle_header(file: Path) -> dict[str, StoredTensor]:
    with zipfile.ZipFile(file) as archive:
        try:
            state = read_pickled_table(archive)
            return {name: StoredTensor(spec.dtype, spec.shape, file) for name, spec in state.items()}
        except Exception as error:  # A malformed pickle can raise nearly anything.
            raise Refusal(
                f"{file} is not a plain dictionary of tensors ({first_line(error)}). Save it as safetensors."
            ) from None


def read_metadata(files: list[Path]) -> dict[str, str]:
    """Return the metadata of safetensors files, merged as transformers does: a later file wins."""
    metadata: dict[str, str] = {}
    for file in files:
        with safe_open(file, "numpy") as opened:
            metadata |= opened.metadata() or {}
    return metadata
