"""Loading a model's config, tokenizer and processor through transformers' Auto classes."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

import transformers
from transformers import AutoConfig, AutoTokenizer

from quantrun.errors import Refusal, first_line
from quantrun.models.side_files import has_vocabulary
from quantrun.models.source import ModelFiles


def transformers_config(model: ModelFiles) -> Any:
    """Return the model's config as transformers' object, set to return dicts and no attention weights."""
    with refusing_unknown_types(model.config, model.folder):
        if (model.folder / "config.json").exists() and not model.index:
            config = AutoConfig.from_pretrained(model.folder, trust_remote_code=runs_its_own_code(model))
        else:
            config = AutoConfig.for_model(**copy.deepcopy(model.config))
    # These settings change what a forward pass returns, and not what it computes.
    for part in (config, config.get_text_config()):
        part.update({"return_dict": True, "output_attentions": False})
        vars(part).pop("quantization_config", None)
    return config


def runs_its_own_code(model: ModelFiles) -> bool:
    """Whether the model is built by code in its folder, and not by transformers'."""
    return model.trusts_code and "auto_map" in model.config


@contextmanager
def refusing_unknown_types(config: dict[str, Any], folder: Path) -> Iterator[None]:
    """Turn transformers' failure on a model type that it lacks, the model's or a part's, into advice to upgrade."""
    try:
        yield
    except (KeyError, ValueError) as error:
        types = [part.get("model_type") for part in (config, *config.values()) if isinstance(part, dict)]
        # Some parts have types that only their own model knows, so a type counts only if the error is about it.
        named = [name for name in types if isinstance(name, str) and name and name in str(error)]
        unknown = [name for name in named if name not in transformers.CONFIG_MAPPING]
        if not unknown or "auto_map" in config:
            raise
        raise Refusal(
            f"{folder} has the model type {unknown[0]!r:.60}, which transformers {transformers.__version__} lacks. "
            "Upgrade it: pip install --upgrade transformers"
        ) from None


class _NoTokenizer:
    """Stands in for a missing tokenizer. It serves data that is token ids already, and refuses text."""

    bos_token_id = eos_token_id = sep_token_id = None

    def __init__(self, model: ModelFiles) -> None:
        self._model = model

    def __call__(self, *arguments: Any, **options: Any) -> NoReturn:
        raise _lacks_tokenizer(self._model)

    decode = __call__


def _lacks_tokenizer(model: ModelFiles) -> Refusal:
    return Refusal(
        f"{model.folder} has no tokenizer in Hugging Face's format. Name one with --set model.tokenizer=NAME|DIR."
    )


def load_tokenizer(source: ModelFiles, trust_remote_code: bool) -> Any:
    folder = source.tokenizer_folder
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not has_vocabulary(folder):
        raise _lacks_tokenizer(source)
    try:
        # The model's type has a say in the tokenizer's class, and will have in the checkpoint that is written.
        known = {"config": transformers_config(source)} if source.separate_tokenizer else {}
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **known)
    except Refusal:
        raise
    except Exception as error:  # Each tokenizer backend has errors of its own, some of them bare Exceptions.
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"the tokenizer in {folder} runs code of its own. Read it, then pass --trust-remote-code."
            ) from None
        raise Refusal(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None


def load_text_preprocessor(model: ModelFiles, trust_remote_code: bool) -> Any:
    """Load the tokenizer, or for a model without one a stand-in that takes only token ids."""
    return load_tokenizer(model, trust_remote_code) if has_vocabulary(model.tokenizer_folder) else _NoTokenizer(model)


def load_preprocessor(model: ModelFiles, trust_remote_code: bool) -> Any:
    """Load the tokenizer, or for a model that takes images the processor around it."""
    if not model.takes_images or not has_vocabulary(model.tokenizer_folder):
        return load_text_preprocessor(model, trust_remote_code)
    load_tokenizer(model, trust_remote_code)  # Its refusals say more than the processor's.
    if not find_spec("torchvision"):
        raise Refusal(
            f"the model in {model.folder} takes images, whose processors need torchvision. Install the release of it "
            "that goes with your torch, or quantrun with its vision extra."
        )
    from transformers import AutoProcessor

    try:
        processor = AutoProcessor.from_pretrained(model.tokenizer_folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # As above, and those of each image processor's backend.
        raise Refusal(f"cannot load the processor in {model.tokenizer_folder}: {first_line(error)}") from None
    if not hasattr(processor, "image_processor") or not hasattr(processor, "image_token"):
        raise Refusal(
            f"{model.tokenizer_folder} has no processor for images. "
            "Name one with --set model.tokenizer=NAME|DIR, or with --model_id."
        )
    return processor
