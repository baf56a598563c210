"""A model on disk, checked as far as its config and file headers allow."""

import hashlib
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path

from quantrun.errors import Refusal, RunFailure
from quantrun.job import ModelSection
from quantrun.sources import hub
from quantrun.sources.aliases import under_hub_names
from quantrun.sources.architecture import Architecture, parse_architecture
from quantrun.sources.block_fp8 import BlockScaledTensor, expanded
from quantrun.sources.generic import check_generic_config, generic_architecture, is_generic
from quantrun.sources.headers import StoredTensor, entry_point, read_headers
from quantrun.sources.model_files import ModelFiles, locate_model
from quantrun.sources.nemo.tensors import (
    ChunkedTensor,
    TensorFinder,
    check_not_adapted,
    mismatch_warning,
    model_tensors,
)
from quantrun.sources.side_files import is_tokenizer_file, prepares_inputs

MODEL_DTYPES = ("bfloat16", "float16", "float32")


@dataclass(frozen=True)
class ModelConfig(ModelFiles):
    architecture: Architecture


@dataclass(frozen=True)
class Source(ModelConfig):
    tensors: dict[str, StoredTensor]
    # The dtype of the result's unquantized tensors and scales.
    dtype: str
    warning: str | None
    # Tensors for which the model that transformers builds has no place. The trial finds them.
    surplus: frozenset[str] = field(default=frozenset(), kw_only=True)
    # The size and modification time that each of its files had when it was opened.
    file_states: dict[Path, tuple[int, int] | None] = field(default_factory=dict, kw_only=True, compare=False)

    def note_files(self) -> None:
        """Takes the files as they are now, and as this node sees them, for the model."""
        for_inputs = (file for name, file in self.side_files().items() if prepares_inputs(name) or name.suffix == ".py")
        files = (*self.weight_files, self.folder / "config.json", *for_inputs)
        self.file_states.update({file: self._state_of(file) for file in files})

    def check_unchanged(self, files: Iterable[Path] | None = None) -> None:
        """Fails if any of these files, by default all, is not as it was noted. A training run may save over them."""
        for file in self.file_states if files is None else self.file_states.keys() & files:
            if self._state_of(file) != self.file_states[file]:
                raise RunFailure(
                    f"the source changed while the job ran: {file} is not the file that it began with. Put that back "
                    "to continue, or pass --overwrite to start again, best from a copy that nothing writes to."
                )

    def _state_of(self, file: Path) -> tuple[int, int] | None:
        """A hub commit's file is the same whenever it was downloaded."""
        try:
            status = file.stat()
        except FileNotFoundError:
            return None
        return status.st_size, 0 if self.commit and file.is_relative_to(self.folder) else status.st_mtime_ns

    def left_behind(self) -> list[str]:
        """The names in the model's folder of which nothing reaches a checkpoint."""
        used = [*self.weight_files, self.folder / "config.json", entry_point(self.folder), *self.side_files().values()]
        kept = {path for file in used if file for path in (file, *file.parents)} | {self.nemo_context}
        return sorted(path.name + "/" * path.is_dir() for path in self.folder.iterdir() if path not in kept)

    @property
    def weight_files(self) -> list[Path]:
        return sorted({file for tensor in self.tensors.values() for file in files_of(tensor)})

    @property
    def embedding_tensor(self) -> str:
        """A tied model may store its shared matrix under either name."""
        family = self.architecture.family
        own, head = f"{family.embedding}.weight", f"{family.head}.weight"
        return head if self.architecture.tied and own not in self.tensors and head in self.tensors else own

    @property
    def head_tensor(self) -> str:
        own = f"{self.architecture.family.head}.weight"
        return own if own in self.tensors else self.embedding_tensor

    def tokenizer_digest(self) -> str:
        files = sorted(item for item in self.side_files().items() if is_tokenizer_file(item[0]))
        return hashlib.sha256(b"".join(hashlib.sha256(file.read_bytes()).digest() for _, file in files)).hexdigest()

    def fingerprint(self) -> str:
        """Changes when the model does, without reading the weights."""
        subfolder = str(self.folder).rpartition(self.commit)[2] if self.commit else ""
        states = {file: self.file_states.get(file) or (0, 0) for file in self.weight_files}
        files = [(subfolder, file.name, size, self.commit or time) for file, (size, time) in states.items()]
        code = [file.read_bytes().hex() for file in sorted(self.folder.glob("*.py")) if self.trusts_code]
        return hashlib.sha256(json.dumps([self.config, files, *code], sort_keys=True).encode()).hexdigest()


def files_of(tensor: StoredTensor) -> set[Path]:
    """Those that reading the tensor touches."""
    if isinstance(tensor, ChunkedTensor):
        return {tensor.file, *(chunk.span.file for chunk in tensor.chunks)}
    return {tensor.file, tensor.scale.file} if isinstance(tensor, BlockScaledTensor) else {tensor.file}


def find_model(model: ModelSection, may_download: bool = True) -> ModelConfig:
    """A model without a family record is known by its file headers, for which its weights may have to be fetched."""
    files = locate_model(model)
    described_in = files.folder if files.index else files.folder / "config.json"
    if not is_generic(files.config):
        return ModelConfig(**vars(files), architecture=parse_architecture(files.config, described_in))
    check_generic_config(files.config, described_in)
    tensors = None
    if files.commit and not hub.is_cached(files.folder):
        tensors = hub.fetch_headers(model, files.commit, files.folder)
        if not tensors and not may_download:
            raise Refusal(
                f"{model.source} has no family record, so its file headers are needed, which the hub did not give. "
                "Give a folder that holds it, or let 'quantrun run' or 'submit --prefetch' download it."
            )
        if not tensors:
            hub.fetch_files(model, files.commit, files.folder)
    return ModelConfig(
        **vars(files), architecture=generic_architecture(files.config, tensors or read_headers(files.folder))
    )


def open_source(model: ModelSection, found: ModelConfig) -> Source:
    if found.index:
        check_not_adapted(found.index)
        finder = TensorFinder(found.index)
        tensors: dict[str, StoredTensor] = {**model_tensors(finder, found.architecture, found.config)}
        return _checked(model, found, tensors, mismatch_warning(finder, model.legacy_ckpt))
    if found.commit:
        hub.fetch_files(model, found.commit, found.folder)
    return _checked(model, found, read_headers(found.folder), None)


def survey_source(model: ModelSection, found: ModelConfig, may_lack_weights: bool) -> Source:
    """Like `open_source`, but downloads no weights. Where no headers can be had, it has no tensors and says so."""
    if found.index:
        return open_source(model, found)
    if found.commit and not hub.is_cached(found.folder):
        tensors = hub.fetch_headers(model, found.commit, found.folder)
        unknown = f"the hub did not give the file headers of {model.source}, so only its config was checked."
        return _checked(model, found, tensors, None) if tensors else _source(model, found, {}, unknown)
    if may_lack_weights and not entry_point(found.folder):
        return _source(model, found, {}, f"{found.folder} holds no weights, so only its config was checked.")
    return _checked(model, found, read_headers(found.folder), None)


def _source(model: ModelSection, found: ModelConfig, tensors: dict[str, StoredTensor], warning: str | None) -> Source:
    architecture = found.architecture
    if tower := [tensor for name, tensor in tensors.items() if architecture.family.is_of_vision(name)]:
        architecture = replace(architecture, other_parameters=sum(math.prod(tensor.shape) for tensor in tower))
    known = vars(replace(found, index=None, architecture=architecture))
    source = Source(**known, tensors=tensors, dtype=model_dtype(model, found, tensors), warning=warning)
    source.note_files()
    return source


def _checked(model: ModelSection, found: ModelConfig, tensors: dict[str, StoredTensor], warning: str | None) -> Source:
    architecture = found.architecture
    tensors = under_hub_names(expanded(tensors, found.fp8_blocks) if found.fp8_blocks else tensors, architecture)
    for layer in range(architecture.layers):
        for linear, shape in architecture.linears_of(layer).items():
            name = architecture.family.module_name(layer, f"{linear}.weight")
            if name not in tensors and (group := architecture.family.group_of(linear)) and group.joined_as:
                name = name.replace(linear, group.joined_as)
            require_tensor(tensors, name, shape)
    surplus = f"{architecture.family.layers}.{architecture.layers}"
    if any(name.startswith(f"{surplus}.") for name in tensors):
        raise Refusal(f"the model's config has {architecture.layers} layers, but its weight files hold {surplus}.")
    return _source(model, found, tensors, warning)


def require_tensor(tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...]) -> None:
    if name not in tensors:
        raise Refusal(f"the model's config calls for the tensor {name}, which its weight files lack.")
    stored = tensors[name]
    if stored.shape != shape:
        raise Refusal(
            f"{name} in {stored.file} has the shape {list(stored.shape)}, but the config calls for {list(shape)}."
        )
    if stored.dtype not in (*MODEL_DTYPES, "float64"):
        raise Refusal(f"{name} in {stored.file} is {stored.dtype}. Give the original, unquantized model.")


def model_dtype(model: ModelSection, found: ModelConfig, tensors: dict[str, StoredTensor] | None = None) -> str:
    if model.dtype != "auto":
        return model.dtype
    # As in transformers, the config's word counts before that of the files.
    declared = found.config.get("dtype") or found.config.get("torch_dtype")
    family = found.architecture.family
    stored = tensors[family.module_name(0, f"{family.groups[0].linears[0]}.weight")].dtype if tensors else "bfloat16"
    return next((str(dtype) for dtype in (declared, stored) if dtype in MODEL_DTYPES), "float32")
