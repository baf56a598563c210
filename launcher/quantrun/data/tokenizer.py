"""Loading the source's own tokenizer."""

import copy
from typing import Any

from transformers import AutoConfig, AutoTokenizer

from quantrun.errors import Refusal, first_line
from quantrun.sources.side_files import has_vocabulary
from quantrun.sources.source import ModelConfig


def transformers_config(model: ModelConfig) -> Any:
    if (model.folder / "config.json").exists():
        return AutoConfig.from_pretrained(model.folder, trust_remote_code=False)
    return AutoConfig.for_model(**copy.deepcopy(model.config))


def load_tokenizer(source: ModelConfig, trust_remote_code: bool) -> Any:
    folder = source.tokenizer_folder
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not has_vocabulary(folder):
        raise Refusal(
            f"{source.folder} has no tokenizer in Hugging Face's format. Name one with --set model.tokenizer=NAME|DIR."
        )
    try:
        # The model's type has a say in the tokenizer's class, and will have in the checkpoint that is written.
        known = {"config": transformers_config(source)} if source.separate_tokenizer else {}
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, **known)
    except Exception as error:  # Each tokenizer backend has errors of its own, some of them bare Exceptions.
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"the tokenizer in {folder} runs code of its own. Read it, then pass --trust-remote-code."
            ) from None
        raise Refusal(f"cannot load the tokenizer in {folder}: {first_line(error)}") from None
