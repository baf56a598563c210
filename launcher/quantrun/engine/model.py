"""The source as transformers builds it, on the meta device."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM

from quantrun.data.tokenizer import transformers_config
from quantrun.errors import Refusal
from quantrun.sources.source import Source, require_tensor


def empty_model(source: Source) -> Any:
    try:
        config = transformers_config(source)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, attn_implementation="sdpa", trust_remote_code=False)
    except Exception as error:  # transformers validates a config with errors of many types.
        reason = " ".join(str(error).split())[:300]
        raise Refusal(f"transformers cannot build the model in {source.folder}: {reason}") from None
    return model.eval()


def check_tensors(source: Source, model: Any) -> None:
    """Refuse a source that lacks a parameter of `model`."""
    architecture = source.architecture
    embedding, head = (f"{module}.weight" for module in (architecture.family.embedding, architecture.family.head))
    for name, parameter in model.named_parameters(remove_duplicate=False):
        shared = name == embedding or (name == head and architecture.tied)
        require_tensor(source.tensors, source.embedding_tensor if shared else name, tuple(parameter.shape))
