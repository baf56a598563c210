"""A model on disk, checked as far as its config and file headers allow."""

import hashlib
import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal
from quantrun.job import ModelSection
from quantrun.sources import hub
from quantrun.sources.architecture import Architecture, parse_architecture, parse_for_planning, read_json_object
from quantrun.sources.headers import StoredTensor, entry_point, read_headers
from quantrun.sources.nemo.checkpoint import describe, read_checkpoint
from quantrun.sources.nemo.index import Index
from quantrun.sources.nemo.locating import find_checkpoint, is_nemo, nemo_1_refusal
from quantrun.sources.nemo.tensors import (
    ChunkedTensor,
    TensorFinder,
    adapter_refusal,
    check_not_adapted,
    mismatch_warning,
    model_tensors,
)
from quantrun.sources.side_files import has_vocabulary, is_tokenizer_file, side_files_in
from quantrun.sources.vocabulary import read_vocabulary

MODEL_DTYPES = ("bfloat16", "float16", "float32")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


@dataclass(frozen=True)
class ModelConfig:
    """A model whose config is at hand. Its weights may still be on the hub."""

    folder: Path
    commit: str | None
    config: dict[str, Any]
    architecture: Architecture
    # Only of a NeMo or Megatron-Bridge checkpoint. A `Source` has no more need of it.
    index: Index | None = field(default=None, kw_only=True)
    # Where the tokenizer is not beside config.json.
    separate_tokenizer: Path | None = field(default=None, kw_only=True)
    # Of a checkpoint that is no Hugging Face folder, by the names that they would have in one.
    own_side_files: dict[Path, Path] | None = field(default=None, kw_only=True)

    @property
    def tokenizer_folder(self) -> Path:
        return self.separate_tokenizer or self.folder

    @property
    def nemo_context(self) -> Path | None:
        return self.folder / "context" if is_nemo(self.folder) else None

    def side_files(self) -> dict[Path, Path]:
        """The files that travel with the model, by their names in a Hugging Face folder."""
        own = side_files_in(self.folder) if self.own_side_files is None else self.own_side_files
        if self.separate_tokenizer is None:
            return own
        others = {name: file for name, file in own.items() if not is_tokenizer_file(name)}
        return side_files_in(self.separate_tokenizer) | others


@dataclass(frozen=True)
class Source(ModelConfig):
    tensors: dict[str, StoredTensor]
    # The dtype of the result's unquantized tensors and scales.
    dtype: str
    warning: str | None

    @property
    def weight_files(self) -> list[Path]:
        chunked = [tensor for tensor in self.tensors.values() if isinstance(tensor, ChunkedTensor)]
        chunk_files = {chunk.span.file for tensor in chunked for chunk in tensor.chunks}
        return sorted({tensor.file for tensor in self.tensors.values()} | chunk_files)

    @property
    def embedding_tensor(self) -> str:
        """A tied model may store its shared matrix under either name."""
        family = self.architecture.family
        own, head = f"{family.embedding}.weight", f"{family.head}.weight"
        return head if self.architecture.tied and own not in self.tensors and head in self.tensors else own

    def fingerprint(self) -> str:
        """Changes when the model does, without reading the weights."""
        subfolder = str(self.folder).rpartition(self.commit)[2] if self.commit else ""
        files = [
            (subfolder, file.name, file.stat().st_size, self.commit or file.stat().st_mtime_ns)
            for file in self.weight_files
        ]
        return hashlib.sha256(json.dumps([self.config, files], sort_keys=True).encode()).hexdigest()


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source))


def find_model(model: ModelSection, only_to_plan: bool = False) -> ModelConfig:
    path = Path(model.source).expanduser()
    commit = None
    if path.is_dir():
        if model.revision:
            raise Refusal(f"model.revision applies to hub models, but {path} is a folder. Leave it out.")
        folder = path.absolute() / (model.subfolder or "")
        if not (folder / "config.json").exists() and (checkpoint := find_checkpoint(folder)):
            return _megatron_model(model, checkpoint)
    elif path.exists() and path.suffix.lower() == ".nemo":
        raise nemo_1_refusal(path)
    elif path.exists():
        raise Refusal(
            f"{path} is a file, which is not a supported source. Give a hub name, a NeMo 2 checkpoint's folder, "
            "or a folder with config.json and safetensors or pytorch_model.bin weights."
        )
    elif is_hub_name(model.source):
        folder, commit = hub.fetch_config(model)
    else:
        raise Refusal(f"the model folder {path} does not exist.")

    config_path = folder / "config.json"
    # transformers would apply an adapter that lies beside the weights.
    if (folder / "adapter_config.json").exists():
        raise adapter_refusal(folder)
    if model.legacy_ckpt:
        raise Refusal("model.legacy_ckpt applies only to NeMo and Megatron-Bridge checkpoints. Leave it out.")
    if not config_path.exists():
        where = f"{model.source}/{model.subfolder}" if model.subfolder else model.source
        raise Refusal(f"{where} has no config.json, so it is not a model in the Hugging Face format, nor in NeMo's.")
    config = read_json_object(config_path)
    parse = parse_for_planning if only_to_plan else parse_architecture
    return ModelConfig(folder, commit, config, parse(config, config_path), separate_tokenizer=_given_tokenizer(model))


def _given_tokenizer(model: ModelSection) -> Path | None:
    if model.tokenizer is None:
        return None
    folder = Path(model.tokenizer).expanduser().absolute()
    if not folder.exists() and is_hub_name(model.tokenizer):
        folder = hub.fetch_tokenizer(model.tokenizer, model)
    if not has_vocabulary(folder):
        raise Refusal(f"model.tokenizer is {model.tokenizer}, which is no folder or hub model with a tokenizer.")
    return folder


def _megatron_model(model: ModelSection, checkpoint: Path) -> ModelConfig:
    described = describe(checkpoint)
    tokenizer = _given_tokenizer(model) or described.tokenizer
    if isinstance(tokenizer, str):
        advice = "Name one with --set model.tokenizer=NAME|DIR, or with --model_id."
        if not is_hub_name(tokenizer):
            raise Refusal(f"{checkpoint} lacks its tokenizer, which was {tokenizer!r:.200}. {advice}")
        try:
            tokenizer = hub.fetch_tokenizer(tokenizer, model)
        except Refusal as error:
            raise Refusal(f"{checkpoint} has its tokenizer on the hub, but quantrun {error} {advice}") from None
    tokenizer = tokenizer or checkpoint / "tokenizer"
    config, index = read_checkpoint(checkpoint, described, read_vocabulary(tokenizer))
    own = (side_files_in(checkpoint) if is_nemo(checkpoint) else {}) | described.side_files
    architecture = parse_architecture(config, described.path)
    return ModelConfig(
        checkpoint, None, config, architecture, index=index, separate_tokenizer=tokenizer, own_side_files=own
    )


def open_source(model: ModelSection, found: ModelConfig) -> Source:
    if found.index:
        check_not_adapted(found.index)
        finder = TensorFinder(found.index)
        tensors: dict[str, StoredTensor] = {**model_tensors(finder, found.architecture)}
        return _checked(model, found, tensors, mismatch_warning(finder, model.legacy_ckpt))
    warning = hub.fetch_files(model, found.commit, found.folder) if found.commit else None
    return _checked(model, found, read_headers(found.folder), warning)


def survey_source(model: ModelSection, found: ModelConfig, may_lack_weights: bool) -> Source:
    """Like `open_source`, but downloads no weights. Where no headers can be had, it has no tensors and says so."""
    if found.index:
        return open_source(model, found)
    if found.architecture.experts:
        return _unchecked(model, found, "this family can be planned, but quantrun cannot run it yet.")
    if found.commit and not hub.is_cached(found.folder):
        tensors = hub.fetch_headers(model, found.commit, found.folder)
        unknown = f"the hub did not give the file headers of {model.source}, so only its config was checked."
        return _checked(model, found, tensors, None) if tensors else _unchecked(model, found, unknown)
    if may_lack_weights and not entry_point(found.folder):
        return _unchecked(model, found, f"{found.folder} holds no weights, so only its config was checked.")
    return _checked(model, found, read_headers(found.folder), None)


def _unchecked(model: ModelSection, found: ModelConfig, warning: str) -> Source:
    return _source(model, found, {}, warning)


def _source(model: ModelSection, found: ModelConfig, tensors: dict[str, StoredTensor], warning: str | None) -> Source:
    known = vars(replace(found, index=None))
    return Source(**known, tensors=tensors, dtype=_dtype(model, found, tensors), warning=warning)


def _checked(model: ModelSection, found: ModelConfig, tensors: dict[str, StoredTensor], warning: str | None) -> Source:
    architecture = found.architecture
    for layer in range(architecture.layers):
        for linear, shape in architecture.linear_shapes().items():
            require_tensor(tensors, architecture.family.module_name(layer, f"{linear}.weight"), shape)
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


def _dtype(model: ModelSection, found: ModelConfig, tensors: dict[str, StoredTensor]) -> str:
    if model.dtype != "auto":
        return model.dtype
    # As in transformers, the config's word counts before that of the files.
    declared = found.config.get("dtype") or found.config.get("torch_dtype")
    family = found.architecture.family
    stored = tensors[family.module_name(0, f"{family.groups[0].linears[0]}.weight")].dtype if tensors else "bfloat16"
    return next((str(dtype) for dtype in (declared, stored) if dtype in MODEL_DTYPES), "float32")
