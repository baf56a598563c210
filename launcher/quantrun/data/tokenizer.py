"""Loading the source's own tokenizer."""

from typing import Any

from transformers import AutoTokenizer

from quantrun.errors import Refusal, first_line
from quantrun.sources.side_files import has_vocabulary
from quantrun.sources.source import Source


def load_tokenizer(source: Source, trust_remote_code: bool) -> Any:
    # Given no vocabulary, transformers builds an empty tokenizer rather than fail.
    if not has_vocabulary(source.folder):
        raise Refusal(f"{source.folder} has no tokenizer. Copy the model's tokenizer files into it.")
    try:
        return AutoTokenizer.from_pretrained(source.folder, trust_remote_code=trust_remote_code)
    except Exception as error:  # Each tokenizer backend has errors of its own, some of them bare Exceptions.
        if "trust_remote_code" in str(error):
            raise Refusal(
                f"the tokenizer in {source.folder} runs code of its own. Read it, then pass --trust-remote-code."
            ) from None
        raise Refusal(f"cannot load the tokenizer in {source.folder}: {first_line(error)}") from None
