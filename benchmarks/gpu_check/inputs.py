"""The check's random models and tokens, made without a network."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_VOCABULARY = 1024
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
_LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}


@dataclass(frozen=True)
class Inputs:
    folder: Path
    # Of the large model's jobs.
    samples: int
    seq_len: int

    @property
    def data(self) -> Path:
        return self.folder / "tokens.jsonl"


def make_inputs(folder: Path, is_full_size: bool) -> Inputs:
    """The models `small`, `experts` and `large`."""
    inputs = Inputs(folder, *((256, 512) if is_full_size else (8, 64)))
    torch.manual_seed(0)
    _save(folder / "small", "llama", torch.float32, **_SMALL, num_hidden_layers=3, initializer_range=0.06)
    _save(folder / "experts", "mixtral", torch.float32, **_SMALL, num_hidden_layers=2, num_local_experts=4)
    _save(folder / "large", "llama", torch.bfloat16, **(_LLAMA_3_8B if is_full_size else _SMALL), num_hidden_layers=2)
    rows = torch.randint(2, _VOCABULARY, (inputs.samples + 64, inputs.seq_len)).tolist()
    inputs.data.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))
    return inputs


def _save(folder: Path, model_type: str, dtype: torch.dtype, **shape: Any) -> None:
    tokens = {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 1}
    config = AutoConfig.for_model(model_type, **shape, **tokens, max_position_embeddings=2048)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Channels of unequal size give smoothing and GPTQ something to do.
            if "norm" in name:
                parameter.log_normal_(mean=0, std=0.5)
    model.save_pretrained(folder)
    words = ["<s>", "</s>", *(f"w{number}" for number in range(2, _VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
