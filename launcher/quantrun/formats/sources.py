"""Opening a job's model, whether it is a Hugging Face folder, a hub model, or a NeMo or Megatron-Bridge checkpoint."""

from pathlib import Path
from typing import Any

from quantrun.config.job import ModelSection
from quantrun.errors import Refusal
from quantrun.formats.nemo.checkpoint import describe, read_checkpoint, read_vocabulary
from quantrun.formats.nemo.locating import find_checkpoint, is_nemo, nemo_1_refusal
from quantrun.formats.nemo.tensors import (
    TensorFinder,
    adapter_refusal,
    check_not_adapted,
    mismatch_warning,
    model_tensors,
)
from quantrun.models import hub
from quantrun.models.aliases import fp8_blocks
from quantrun.models.architecture import parse_architecture
from quantrun.models.generic import check_generic_config, generic_architecture, is_generic
from quantrun.models.headers import StoredTensor, entry_point, read_headers
from quantrun.models.side_files import side_files_in
from quantrun.models.source import (
    ModelConfig,
    ModelFiles,
    Source,
    checked_source,
    given_tokenizer,
    has_plain_tensors,
    is_hub_name,
    unchecked_source,
)
from quantrun.store.files import read_json_object


def locate_model(model: ModelSection) -> ModelFiles:
    """Find the model's folder and read its config, without downloading weights."""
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
    is_stale = not blocks and bool(config.get("quantization_config")) and has_plain_tensors(model, folder, commit)
    if blocks or is_stale:
        del config["quantization_config"]
    tokenizer, trusts_code = given_tokenizer(model), model.trust_remote_code and is_generic(config)
    quantization: dict[str, Any] = {"fp8_blocks": blocks, "has_stale_quantization": is_stale}
    return ModelFiles(folder, commit, config, separate_tokenizer=tokenizer, trusts_code=trusts_code, **quantization)


def find_model(model: ModelSection, may_download: bool = True) -> ModelConfig:
    """Locate the model and work out its architecture.

    A model without a family record is described by its file headers. If the hub does not give those, the weights are
    downloaded, or the model is refused without `may_download`.
    """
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
    """List the model's tensors and check them against its architecture. A hub model's weights are downloaded."""
    if found.index:
        check_not_adapted(found.index)
        finder = TensorFinder(found.index)
        tensors: dict[str, StoredTensor] = {**model_tensors(finder, found.architecture, found.config)}
        return checked_source(model, found, tensors, mismatch_warning(finder, model.legacy_ckpt))
    if found.commit:
        hub.fetch_files(model, found.commit, found.folder)
    return checked_source(model, found, read_headers(found.folder), None)


def survey_source(model: ModelSection, found: ModelConfig, may_lack_weights: bool) -> Source:
    """Open the model as `open_source` does, but without downloading weights.

    Where no file headers can be had, the result has no tensors and carries a warning that says so.
    """
    if found.index:
        return open_source(model, found)
    if found.commit and not hub.is_cached(found.folder):
        tensors = hub.fetch_headers(model, found.commit, found.folder)
        unknown = f"the hub did not give the file headers of {model.source}, so only its config was checked."
        return checked_source(model, found, tensors, None) if tensors else unchecked_source(model, found, {}, unknown)
    if may_lack_weights and not entry_point(found.folder):
        return unchecked_source(model, found, {}, f"{found.folder} holds no weights, so only its config was checked.")
    return checked_source(model, found, read_headers(found.folder), None)


def _megatron_model(model: ModelSection, checkpoint: Path) -> ModelFiles:
    """Read the config and index of a NeMo or Megatron-Bridge checkpoint, and find its tokenizer."""
    described = describe(checkpoint)
    tokenizer = given_tokenizer(model) or described.tokenizer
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
    side_files = (side_files_in(checkpoint) if is_nemo(checkpoint) else {}) | described.side_files
    context = checkpoint / "context" if is_nemo(checkpoint) else None
    return ModelFiles(
        checkpoint,
        None,
        config,
        index=index,
        nemo_context=context,
        separate_tokenizer=tokenizer,
        listed_side_files=side_files,
    )
