"""A model on disk: its files, its config and its tensors, checked as far as their headers allow.

`ModelFiles`, `ModelConfig` and `Source` each know more of it than the last. `formats/sources.py` opens a model.
"""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, fields
from functools import cached_property
from pathlib import Path
from typing import Any

from quantrun.config.job import ModelSection
from quantrun.errors import Refusal, RunFailure
from quantrun.models import hub
from quantrun.models.aliases import ScaledTensor
from quantrun.models.architecture import Architecture
from quantrun.models.configs import text_config
from quantrun.models.headers import ScatteredTensor, StoredTensor, entry_point, read_headers
from quantrun.models.prequantized import Form
from quantrun.models.side_files import has_vocabulary, is_tokenizer_file, prepares_inputs, side_files_in

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PLAIN_DTYPES = ("bfloat16", "float16", "float32", "float64")
_INTEGER_BUFFERS = ("position_ids", "token_type_ids", ".bias", "tid2eid")
_QUANTIZER_TENSOR = re.compile(r"\.(weight|input|output|[qkv]|kv)_(global_)?(scale|zero_point)|quant|absmax|\.scales$")
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")

MODEL_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class ModelFiles:
    """A model whose config is at hand. Its weights may still be on the hub."""

    folder: Path
    commit: str | None
    config: dict[str, Any]
    # The `formats.nemo.index.Index` of a NeMo or Megatron-Bridge checkpoint. A `Source` has no more need of it.
    index: Any = field(default=None, kw_only=True)
    # The folder in which a NeMo checkpoint describes its model.
    nemo_context: Path | None = field(default=None, kw_only=True)
    # The form of a release with quantized weights, and its quantization_config. `config` is that of the expanded model.
    released_in: Form | None = field(default=None, kw_only=True)
    quantization: dict[str, Any] = field(default_factory=dict, kw_only=True)
    # Whether config.json has a quantization_config though the tensors are not quantized. `config` leaves it out.
    has_stale_quantization: bool = field(default=False, kw_only=True)
    # The tokenizer's folder, if it is not beside config.json.
    separate_tokenizer: Path | None = field(default=None, kw_only=True)
    # The side files of a checkpoint that is not a Hugging Face folder, by the names that they would have in one.
    listed_side_files: dict[Path, Path] | None = field(default=None, kw_only=True)
    # Whether transformers may run the model's own code. The types that are tested with its code never do.
    trusts_code: bool = field(default=False, kw_only=True)

    @property
    def takes_images(self) -> bool:
        return "vision_config" in self.config

    @property
    def text_config(self) -> dict[str, Any]:
        return text_config(self.config)

    @property
    def max_positions(self) -> int | None:
        limit = next((self.text_config[key] for key in _POSITION_KEYS if key in self.text_config), None)
        # RoBERTa's positions start after its padding's.
        unused = 2 * str(self.config.get("model_type")).endswith("roberta")
        return limit - unused if type(limit) is int and limit > 1 + unused else None

    @property
    def tokenizer_folder(self) -> Path:
        return self.separate_tokenizer or self.folder

    def side_files(self) -> dict[Path, Path]:
        """Return the files that are copied with the model, by their names in a Hugging Face folder."""
        model_files = side_files_in(self.folder) if self.listed_side_files is None else self.listed_side_files
        if self.separate_tokenizer is None:
            return model_files
        others = {name: file for name, file in model_files.items() if not is_tokenizer_file(name)}
        with_tokenizer = side_files_in(self.separate_tokenizer)
        # The card, licence and data of another folder are not this model's.
        is_in_model_folder = self.separate_tokenizer.is_relative_to(self.folder)
        return {
            name: file for name, file in with_tokenizer.items() if is_in_model_folder or prepares_inputs(name)
        } | others


@dataclass(frozen=True)
class ModelConfig(ModelFiles):
    """A model whose architecture is known."""

    architecture: Architecture
    # Every linear is a matrix of its own among them, however it is stored. Empty where only the config could be read.
    tensors: dict[str, StoredTensor]


@dataclass(frozen=True)
class Source(ModelConfig):
    """The model to quantize."""

    # The dtype of the result's unquantized tensors and scales.
    dtype: str
    # What the user should hear of opening it, such as that only its config could be checked.
    warning: str | None
    # The size and modification time that each of its files had when it was opened.
    file_states: dict[Path, tuple[int, int] | None] = field(default_factory=dict, kw_only=True, compare=False)

    def record_file_states(self) -> None:
        """Record the size and modification time of the model's files, as this node sees them, for `check_unchanged`."""
        for_inputs = (file for name, file in self.side_files().items() if prepares_inputs(name) or name.suffix == ".py")
        files = (*self.weight_files, self.folder / "config.json", *for_inputs)
        self.file_states.update({file: self._state_of(file) for file in files})

    def check_unchanged(self, files: Iterable[Path] | None = None) -> None:
        """Fail if any of these files, by default all, is not as it was noted. A training run may save over them."""
        for file in self.file_states if files is None else self.file_states.keys() & files:
            if self._state_of(file) != self.file_states[file]:
                raise RunFailure(
                    f"the source changed while the job ran: {file} is not the file that it began with. Put that back "
                    "to continue, or pass --overwrite to start again, best from a copy that nothing writes to."
                )

    def _state_of(self, file: Path) -> tuple[int, int] | None:
        """Return a file's size and modification time, or None if it is missing.

        The time of a hub commit's file is 0, as it is the same file whenever it was downloaded.
        """
        try:
            status = file.stat()
        except FileNotFoundError:
            return None
        return status.st_size, 0 if self.commit and file.is_relative_to(self.folder) else status.st_mtime_ns

    def left_behind(self) -> list[str]:
        """Return the names in the model's folder of which nothing reaches a checkpoint."""
        used = [*self.weight_files, self.folder / "config.json", entry_point(self.folder), *self.side_files().values()]
        kept = {path for file in used if file for path in (file, *file.parents)} | {self.nemo_context}
        return sorted(path.name + "/" * path.is_dir() for path in self.folder.iterdir() if path not in kept)

    @property
    def weight_files(self) -> list[Path]:
        # Hashing a path is slow, and a large model has 90,000 tensors whose paths are a few objects.
        return sorted({*{id(file): file for tensor in self.tensors.values() for file in files_of(tensor)}.values()})

    @property
    def embedding_tensor(self) -> str:
        """The name of the token embedding's weight. A tied model may store it under the head's name."""
        embedding, head = f"{self.architecture.embedding}.weight", f"{self.architecture.head}.weight"
        return head if self.architecture.tied and embedding not in self.tensors and head in self.tensors else embedding

    @property
    def head_tensor(self) -> str:
        """The name of the head's weight, or of the embedding's if the files hold none for the head."""
        head = f"{self.architecture.head}.weight"
        return head if head in self.tensors else self.embedding_tensor

    def dtype_of(self, name: str) -> str:
        """Return the dtype in which checkpoints hold a tensor that is not quantized.

        Tensors of the linears' dtype take the model's. Others keep theirs, as do those that transformers keeps in
        float32.
        """
        stored = self.tensors[name].dtype
        follows = stored == self._linear_dtype and not (stored == "float32" and name in self._float32_tensors)
        return self.dtype if follows or stored == "float64" or isinstance(self.tensors[name], ScaledTensor) else stored

    @cached_property
    def _linear_dtype(self) -> str:
        return _dtype_of_matrices(self.tensors)

    @cached_property
    def _float32_tensors(self) -> set[str]:
        return set(self.architecture.traits.float32_tensors)

    def tokenizer_digest(self) -> str:
        files = sorted(item for item in self.side_files().items() if is_tokenizer_file(item[0]))
        return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for _, file in files)).hexdigest()

    def fingerprint(self) -> str:
        """Return a digest that changes when the model does, without reading the weights."""
        subfolder = str(self.folder).rpartition(self.commit)[2] if self.commit else ""
        states = {file: self.file_states.get(file) or (0, 0) for file in self.weight_files}
        files = [(subfolder, file.name, size, self.commit or time) for file, (size, time) in states.items()]
        code = [file.read_bytes().hex() for file in sorted(self.folder.glob("*.py")) if self.trusts_code]
        return hashlib.sha256(json.dumps([self.config, files, *code], sort_keys=True).encode()).hexdigest()


def as_source(model: ModelSection, found: ModelConfig, warning: str | None) -> Source:
    """Make a `Source` of a model, and note the state of its files. Refuses linears that are quantized already."""
    architecture = found.architecture
    for index, layer in enumerate(architecture.by_layer if found.tensors else ()):
        for path, shape in (item for group in layer.groups if not group.expert for item in group.shapes.items()):
            require_tensor(found.tensors, architecture.module_name(index, f"{path}.weight"), shape)
    known: dict[str, Any] = {field.name: getattr(found, field.name) for field in fields(ModelConfig)} | {"index": None}
    source = Source(**known, dtype=model_dtype(model, found), warning=warning)
    source.record_file_states()
    return source


def require_tensor(tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> None:
    """Refuse the model unless it has an unquantized tensor of this name and shape."""
    if name not in tensors:
        raise Refusal(f"the model's config calls for the tensor {name}, which its weight files lack.")
    stored = tensors[name]
    if stored.shape != shape:
        raise Refusal(
            f"{name} in {stored.file} has the shape {list(stored.shape)}, but the config calls for {list(shape)}."
        )
    if stored.dtype not in (*MODEL_DTYPES, "float64"):
        raise Refusal(f"{name} in {stored.file} is {stored.dtype}. Give the original, unquantized model.")


def model_dtype(model: ModelSection, found: ModelConfig) -> str:
    """Return the dtype of the result's unquantized tensors: the job's, or else the config's or the weights'."""
    if model.dtype != "auto":
        return model.dtype
    # As in transformers, the config's word counts before that of the files.
    declared = found.config.get("dtype") or found.config.get("torch_dtype")
    return next(
        (str(dtype) for dtype in (declared, _dtype_of_matrices(found.tensors)) if dtype in MODEL_DTYPES), "float32"
    )


def _dtype_of_matrices(tensors: dict[str, StoredTensor]) -> str:
    """Return the dtype in which most matrices are stored, or bfloat16 if none is known."""
    counts = Counter(tensor.dtype for tensor in tensors.values() if len(tensor.shape) == 2)
    return max(counts, key=counts.__getitem__, default="bfloat16")


def files_of(tensor: StoredTensor) -> Collection[Path]:
    """Return the files that reading the tensor touches."""
    if isinstance(tensor, ScatteredTensor):
        return tensor.files
    return (tensor.file, tensor.scale.file) if isinstance(tensor, ScaledTensor) else (tensor.file,)


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source))


def has_plain_tensors(model: ModelSection, folder: Path, commit: str | None) -> bool:
    """Whether the file headers show only unquantized tensors. False without headers, so that the config counts."""
    if commit and not hub.is_cached(folder):
        tensors = hub.fetch_headers(model, commit, folder)
    else:
        tensors = read_headers(folder) if entry_point(folder) else None
    return tensors is not None and are_plain(tensors)


def are_plain(tensors: dict[str, StoredTensor]) -> bool:
    """Whether no tensor is quantized or belongs to a quantizer, as after merging a QLoRA."""
    return not any(
        _QUANTIZER_TENSOR.search(name) or (tensor.dtype not in _PLAIN_DTYPES and not name.endswith(_INTEGER_BUFFERS))
        for name, tensor in tensors.items()
    )


def fetch_side_files(model: ModelSection, found: ModelFiles) -> None:
    if found.commit:
        hub.fetch_files(model, found.commit, found.folder, with_weights=False)


def given_tokenizer(model: ModelSection) -> Path | None:
    """Return the folder of the tokenizer that `model.tokenizer` names, if any. A hub model's is fetched."""
    if model.tokenizer is None:
        return None
    folder = Path(model.tokenizer).expanduser().absolute()
    if not folder.exists() and is_hub_name(model.tokenizer):
        folder = hub.fetch_tokenizer(model.tokenizer, model)
    if not has_vocabulary(folder):
        raise Refusal(f"model.tokenizer is {model.tokenizer}, which is no folder or hub model with a tokenizer.")
    return folder
