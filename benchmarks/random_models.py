"""Models of a chosen size, for measurements in which the weights' values do not matter."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, Qwen3MoeConfig


def save_random_llama(folder: Path, tokenizer_name: str, layers: int, hidden: int, intermediate: int) -> None:
    _save(folder, tokenizer_name, LlamaConfig, layers, hidden_size=hidden, intermediate_size=intermediate)


def save_random_mixture(folder: Path, tokenizer_name: str, layers: int, hidden: int, experts: int) -> None:
    """Save a Qwen3-MoE that sends a token to 8 experts, each half as wide as the model."""
    shape = {"num_experts": experts, "num_experts_per_tok": 8, "moe_intermediate_size": hidden // 2}
    _save(folder, tokenizer_name, Qwen3MoeConfig, layers, hidden_size=hidden, **shape)


def _save(folder: Path, tokenizer_name: str, kind: Any, layers: int, **shape: int) -> None:
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_name)
    shape |= {"vocab_size": len(tokenizer), "num_hidden_layers": layers, "num_attention_heads": 16}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(kind(tie_word_embeddings=True, **shape), dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
