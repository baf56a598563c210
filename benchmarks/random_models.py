"""Models of a chosen size, for measurements in which the weights' values do not matter."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig


def save_random_llama(folder: Path, tokenizer_name: str, layers: int, hidden: int, intermediate: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape: dict[str, Any] = {"hidden_size": hidden, "intermediate_size": intermediate, "num_attention_heads": 16}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=layers, tie_word_embeddings=True, **shape)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
