"""The check's random models and tokens, made without a network when a part first needs them."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

_VOCABULARY = 1024
_SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 2}
# Short chunks, and a layer without RoPE.
_SMALL_LLAMA_4 = {**_SMALL, "head_dim": 32, "intermediate_size_mlp": 256, "num_local_experts": 4}
_SMALL_LLAMA_4 |= {"attention_chunk_size": 16, "no_rope_layer_interval": 2}
_SMALL_QWEN3_MOE = {**_SMALL, "num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
# The least that vLLM's kernels all take.
_SERVED = {
    **_SMALL_QWEN3_MOE,
    "hidden_size": 256,
    "head_dim": 128,
    "moe_intermediate_size": 256,
    "initializer_range": 0.06,
}
_LLAMA_3_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_LLAMA_3_VOCABULARY, _QWEN3_VOCABULARY = 128256, 151936
_QWEN3_30B_A3B = {"hidden_size": 2048, "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128}
_QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}


class Size(NamedTuple):
    samples: int
    seq_len: int


@dataclass(frozen=True)
class Inputs:
    folder: Path
    # Without it, the larger models and their data are as tiny as the small ones.
    is_full_size: bool
    # Of the dense model that the races take. The mixture has an eighth as many.
    layers: int

    def size(self, samples: int) -> Size:
        """Return the size of the data for a job on one of the larger models."""
        return Size(samples, 512) if self.is_full_size else Size(16, 64)

    def data(self, size: Size, is_ragged: bool = False) -> Path:
        """Return a file of token id records, with some to hold out. Ragged ones are from 10% to 100% of full length."""
        file = self.folder / f"{'ragged' if is_ragged else 'even'}-{size.samples}x{size.seq_len}.jsonl"
        if not file.exists():
            torch.manual_seed(0)
            rows = torch.randint(2, _VOCABULARY, (size.samples + 64, size.seq_len)).tolist()
            lengths = torch.randint(size.seq_len // 10 if is_ragged else size.seq_len, size.seq_len + 1, (len(rows),))
            records = ({"input_ids": row[:length]} for row, length in zip(rows, lengths.tolist(), strict=True))
            file.write_text("".join(json.dumps(record) + "\n" for record in records))
        return file

    def model(self, name: str) -> Path:
        folder, full = self.folder / "models" / name, self.is_full_size
        if (folder / "tokenizer.json").exists():
            return folder
        torch.manual_seed(0)
        dense, mixture = (_LLAMA_3_8B, _QWEN3_30B_A3B) if full else (_SMALL, _SMALL_QWEN3_MOE)
        deep = partial(_save_deep, folder, "cuda" if full else "cpu")
        match name:
            case "llama":
                _save(folder, "llama", torch.float32, 3, **_SMALL, initializer_range=0.06)
            case "mixtral":
                _save(folder, "mixtral", torch.float32, 2, **_SMALL, num_local_experts=4)
            case "llama4":
                _save(folder, "llama4_text", torch.float32, 2, **_SMALL_LLAMA_4)
            case "expert-layer":
                deep("qwen3_moe", 1, **mixture, norm_topk_prob=True)
            case "served":
                _save(folder, "qwen3_moe", torch.bfloat16, 2, **_SERVED, mlp_only_layers=[0], norm_topk_prob=True)
            case "two-layers":
                deep("llama", 2, **dense)
            case "8b":
                deep("llama", self.layers, **dense, vocab_size=_LLAMA_3_VOCABULARY if full else _VOCABULARY)
            case "30b-a3b":
                vocabulary = _QWEN3_VOCABULARY if full else _VOCABULARY
                deep("qwen3_moe", max(1, self.layers // 8), **mixture, norm_topk_prob=True, vocab_size=vocabulary)
        _save_tokenizer(folder)
        return folder


def _random_model(model_type: str, dtype: torch.dtype, layers: int, **shape: Any) -> Any:
    defaults = {"vocab_size": _VOCABULARY, "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 2048}
    config = AutoConfig.for_model(model_type, num_hidden_layers=layers, **(defaults | shape))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            # Channels of unequal size give smoothing and GPTQ something to do.
            if "norm" in name:
                parameter.log_normal_(mean=0, std=0.5)
    return model


def _save(folder: Path, model_type: str, dtype: torch.dtype, layers: int, **shape: Any) -> None:
    _random_model(model_type, dtype, layers, **shape).save_pretrained(folder)


def _save_deep(folder: Path, device: str, model_type: str, layers: int, **shape: Any) -> None:
    """Save a model whose layers are the first with its rows rotated. That one is drawn on `device`."""
    with torch.device(device):
        model = _random_model(model_type, torch.bfloat16, 1, **shape).cpu()
    torch.cuda.empty_cache()
    # Saving gives the tensors the names and shapes that published checkpoints have.
    model.save_pretrained(folder)
    tensors, first, weight_map = load_file(folder / "model.safetensors"), "model.layers.0.", dict[str, str]()
    (folder / "model.safetensors").unlink()
    model.config.update({"num_hidden_layers": layers})
    model.config.save_pretrained(folder)
    of_layer = {name.removeprefix(first): tensor for name, tensor in tensors.items() if name.startswith(first)}
    for layer in range(layers):
        shard = {f"model.layers.{layer}.{name}": tensor.roll(layer, 0) for name, tensor in of_layer.items()}
        shard |= {name: tensor for name, tensor in tensors.items() if not layer and not name.startswith(first)}
        save_file(shard, folder / (file := f"model-{layer + 1:05d}-of-{layers:05d}.safetensors"), {"format": "pt"})
        weight_map |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def _save_tokenizer(folder: Path) -> None:
    words = ["<s>", "</s>", *(f"w{number}" for number in range(2, _VOCABULARY))]
    backend = Tokenizer(models.WordLevel({word: number for number, word in enumerate(words)}, unk_token="w2"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
