"""Finding a model's config and tokenizer: in a folder, on the hub, or in a NeMo checkpoint."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal
from quantrun.job import ModelSection
from quantrun.json_object import read_json_object
from quantrun.sources import hub
from quantrun.sources.architecture import text_config
from quantrun.sources.block_fp8 import fp8_blocks
from quantrun.sources.generic import is_generic
from quantrun.sources.headers import StoredTensor, entry_point, read_headers
from quantrun.sources.nemo.checkpoint import describe, read_checkpoint
from quantrun.sources.nemo.index import Index
from quantrun.sources.nemo.locating import find_checkpoint, is_nemo, nemo_1_refusal
from quantrun.sources.nemo.tensors import adapter_refusal
from quantrun.sources.side_files import has_vocabulary, is_tokenizer_file, prepares_inputs, side_files_in
from quantrun.sources.vocabulary import read_vocabulary

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_PLAIN_DTYPES = ("bfloat16", "float16", "float32", "float64")
_INTEGER_BUFFERS = ("position_ids", "token_type_ids", ".bias")
_OF_A_QUANTIZER = re.compile(r"\.(weight|input|output|[qkv]|kv)_(global_)?(scale|zero_point)|quant|absmax|\.scales$")
_POSITION_KEYS = ("max_position_embeddings", "n_positions", "max_seq_len")


@dataclass(frozen=True)
class ModelFiles:
    """A model of any family whose config is at hand. Its weights may still be on the hub."""

    folder: Path
    commit: str | None
    config: dict[str, Any]
    # Only of a NeMo or Megatron-Bridge checkpoint. A `Source` has no more need of it.
    index: Index | None = field(default=None, kw_only=True)
    # Of a release in block FP8. Its config here is that of the expanded model.
    fp8_blocks: tuple[int, int] | None = field(default=None, kw_only=True)
    # Whether its config.json has a quantization_config over plain tensors. The config here lacks that.
    has_stale_quantization: bool = field(default=False, kw_only=True)
    # Where the tokenizer is not beside config.json.
    separate_tokenizer: Path | None = field(default=None, kw_only=True)
    # Of a checkpoint that is no Hugging Face folder, by the names that they would have in one.
    own_side_files: dict[Path, Path] | None = field(default=None, kw_only=True)
    # Whether transformers may run the model's own code. One with a family record has no need of it.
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

    @property
    def nemo_context(self) -> Path | None:
        return self.folder / "context" if is_nemo(self.folder) else None

    def side_files(self) -> dict[Path, Path]:
        """The files that travel with the model, by their names in a Hugging Face folder."""
        own = side_files_in(self.folder) if self.own_side_files is None else self.own_side_files
        if self.separate_tokenizer is None:
            return own
        others = {name: file for name, file in own.items() if not is_tokenizer_file(name)}
        theirs = side_files_in(self.separate_tokenizer)
        # The card, licence and data of another folder are not this model's.
        is_own = self.separate_tokenizer.is_relative_to(self.folder)
        return {name: file for name, file in theirs.items() if is_own or prepares_inputs(name)} | others


def is_hub_name(source: str) -> bool:
    return bool(_HUB_NAME.fullmatch(source))


def locate_model(model: ModelSection) -> ModelFiles:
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
    blocks = fp8_blocks(config)
    is_stale = not blocks and bool(config.get("quantization_config")) and _has_plain_tensors(model, folder, commit)
    if blocks or is_stale:
        del config["quantization_config"]
    tokenizer, trusts_code = _given_tokenizer(model), model.trust_remote_code and is_generic(config)
    quantization: dict[str, Any] = {"fp8_blocks": blocks, "has_stale_quantization": is_stale}
    return ModelFiles(folder, commit, config, separate_tokenizer=tokenizer, trusts_code=trusts_code, **quantization)


def _has_plain_tensors(model: ModelSection, folder: Path, commit: str | None) -> bool:
    """Without file headers it cannot be told, and the config's word counts."""
    if commit and not hub.is_cached(folder):
        tensors = hub.fetch_headers(model, commit, folder)
    else:
        tensors = read_headers(folder) if entry_point(folder) else None
    return tensors is not None and are_plain(tensors)


def are_plain(tensors: dict[str, StoredTensor]) -> bool:
    """Whether no tensor is quantized or a quantizer's, as after merging a QLoRA."""
    return not any(
        _OF_A_QUANTIZER.search(name) or (tensor.dtype not in _PLAIN_DTYPES and not name.endswith(_INTEGER_BUFFERS))
        for name, tensor in tensors.items()
    )


def fetch_side_files(model: ModelSection, found: ModelFiles) -> None:
    if found.commit:
        hub.fetch_files(model, found.commit, found.folder, with_weights=False)


def _given_tokenizer(model: ModelSection) -> Path | None:
    if model.tokenizer is None:
        return None
    folder = Path(model.tokenizer).expanduser().absolute()
    if not folder.exists() and is_hub_name(model.tokenizer):
        folder = hub.fetch_tokenizer(model.tokenizer, model)
    if not has_vocabulary(folder):
        raise Refusal(f"model.tokenizer is {model.tokenizer}, which is no folder or hub model with a tokenizer.")
    return folder


def _megatron_model(model: ModelSection, checkpoint: Path) -> ModelFiles:
    described = describe(checkpoint)
    tokenizer = _given_tokenizer(model) or described.tokenizer
    advice = "Name one with --set model.tokenizer=NAME|DIR, or with --model_id."
    if described.tokenizer_problem and model.tokenizer is None:
        raise Refusal(
            f"the tokenizer of {checkpoint} {described.tokenizer_problem}. {advice} In NeMo, a Hugging Face tokenizer "
            "is saved with its changes by io.load_context(PATH).model.tokenizer.tokenizer.save_pretrained(DIR)."
        )
    if isinstance(tokenizer, str):
        if not is_hub_name(tokenizer):
            raise Refusal(f"{checkpoint} lacks its tokenizer, which was {tokenizer!r:.200}. {advice}")
        try:
            tokenizer = hub.fetch_tokenizer(tokenizer, model)
        except Refusal as error:
            raise Refusal(f"{checkpoint} has its tokenizer on the hub, but quantrun {error} {advice}") from None
    tokenizer = tokenizer or checkpoint / "tokenizer"
    config, index = read_checkpoint(checkpoint, described, read_vocabulary(tokenizer))
    own = (side_files_in(checkpoint) if is_nemo(checkpoint) else {}) | described.side_files
    return ModelFiles(checkpoint, None, config, index=index, separate_tokenizer=tokenizer, own_side_files=own)
