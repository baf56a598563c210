"""A small random model of each further family, saved by transformers under the names of its hub release."""

import json
import random
import re

import torch
import transformers
from PIL import Image

from tests.support.data import TEXT, as_lines
from tests.support.models import VOCABULARY, edit_tensors, randomized, read_tensors, tokenizer
from tests.support.processors import processor

_TEXT = {
    "vocab_size": VOCABULARY + 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "initializer_range": 0.04,
    "bos_token_id": 0,
    "eos_token_id": 1,
    "pad_token_id": 1,
}
_GEMMA = {**_TEXT, "head_dim": 32, "sliding_window": 8, "query_pre_attn_scalar": 32}
# Short chunks, a layer without RoPE, and a temperature that rises within a sample.
_LLAMA4 = {**_TEXT, "head_dim": 32, "num_local_experts": 3, "intermediate_size": 128, "intermediate_size_mlp": 256}
_LLAMA4 |= {"attention_chunk_size": 8, "no_rope_layer_interval": 2, "floor_scale": 8}


def _token(family, name):
    return processor(family).tokenizer.convert_tokens_to_ids(name)


def _qwen_vl():
    tower = {"depth": 2, "hidden_size": 64, "intermediate_size": 96, "num_heads": 2, "out_hidden_size": 128}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    return transformers.Qwen2_5_VLConfig(
        text_config={**_TEXT, "rope_parameters": rope},
        vision_config={**tower, "fullatt_block_indexes": [1]},
        **{f"{kind}_token_id": _token("qwen2_5_vl", name) for kind, name in marks.items()},
    )


def _smolvlm():
    tower = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.Idefics3Config(
        text_config={**_TEXT, "model_type": "llama"},
        vision_config={**tower, "image_size": 64, "patch_size": 16},
        scale_factor=2,
        pad_token_id=1,
        image_token_id=_token("idefics3", "<image>"),
    )


def _llama4():
    tower = {"hidden_size": 32, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes = {"image_size": 56, "patch_size": 14, "projector_input_dim": 64, "projector_output_dim": 64}
    return transformers.Llama4Config(
        text_config=_LLAMA4,
        vision_config={**tower, **sizes, "vision_output_dim": 64},
        image_token_index=_token("llama4", "<|patch|>"),
    )


def _gemma3():
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.Gemma3Config(
        text_config={**_GEMMA, "sliding_window_pattern": 2},
        vision_config={**tower, "image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        image_token_index=_token("gemma3", "<image_soft_token>"),
    )


def _gpt2():
    shape = {"n_embd": 128, "n_layer": 3, "n_head": 4, "n_positions": 512}
    # vLLM has no kernel for the usual spelling of this function on a CPU.
    shape["activation_function"] = "gelu_pytorch_tanh"
    return transformers.GPT2Config(
        **shape, **{key: _TEXT[key] for key in _TEXT if key.endswith(("_id", "range", "ab_size"))}
    )


CONFIGS = {
    "gemma3": _gemma3,
    "phi3": lambda: transformers.Phi3Config(**_TEXT, sliding_window=8, partial_rotary_factor=0.75),
    "gemma2": lambda: transformers.Gemma2Config(**_GEMMA, attn_logit_softcapping=0.5),
    "gemma3_text": lambda: transformers.Gemma3TextConfig(**_GEMMA, sliding_window_pattern=2),
    "gpt2": _gpt2,
    "qwen2_5_vl": _qwen_vl,
    "idefics3": _smolvlm,
    "mixtral": lambda: transformers.MixtralConfig(**_TEXT, num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(
        **_TEXT,
        num_experts=5,
        num_experts_per_tok=2,
        moe_intermediate_size=128,
        mlp_only_layers=[1],
        norm_topk_prob=True,
    ),
    # With experts in every other layer, as in Maverick.
    "llama4_text": lambda: transformers.Llama4TextConfig(**_LLAMA4, interleave_moe_layer_step=2),
    "llama4": _llama4,
}
SEEING = ("qwen2_5_vl", "idefics3", "llama4", "gemma3")


def layers_name(family):
    """That of the list of layers in the files."""
    names = dict.fromkeys(("gemma3", "llama4"), "language_model.model.layers")
    return (names | {"gpt2": "transformer.h", "idefics3": "model.text_model.layers"}).get(family, "model.layers")


def name_in_transformers(name, family):
    root = {"gemma3": "language_model.model.", "qwen2_5_vl": "model."}.get(family)
    return (name.replace(root, "model.language_model.", 1) if root else name).replace("block_sparse_moe", "mlp")


def auto_class(family):
    return transformers.AutoModelForImageTextToText if family in SEEING else transformers.AutoModelForCausalLM


def _as_gemma3_is_released(tensors):
    """transformers starts the projector at zero, and saves the tower under a shorter name."""
    tensors["multi_modal_projector.mm_input_projection_weight"].normal_(std=0.1)
    for name in [name for name in tensors if name.startswith("vision_tower.")]:
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = tensors.pop(name)


def _as_gpt2_is_released(tensors):
    """A bare decoder, with each layer's causal mask."""
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    tensors.update({f"h.{layer}.attn.bias": torch.ones(1, 1, 512, 512).tril() for layer in range(3)})


def save_family(folder, family, dtype=torch.float32, **options):
    torch.manual_seed(0)
    randomized(auto_class(family).from_config(CONFIGS[family]())).to(dtype).save_pretrained(folder, **options)
    if as_released := {"gemma3": _as_gemma3_is_released, "gpt2": _as_gpt2_is_released}.get(family):
        edit_tensors(folder, as_released)
    (processor(family) if family in SEEING else tokenizer()).save_pretrained(folder)
    return folder


def load_family(folder, dtype=torch.float32):
    family = json.loads((folder / "config.json").read_text())["model_type"]
    model, info = auto_class(family).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    # It rounds no activations of experts that it stacks, and expects KV scales in Llama 4's tower, which has no cache.
    harmless = re.compile(r".*\.mlp\.experts\..*\.input_scale|vision_model\..*\.[kv]_scale")
    assert [key for keys in info.values() for key in keys if not harmless.fullmatch(str(key))] == []
    return model.eval()


def as_stored(tensors, family, folder):
    """A journal's tensors with the linears joined and transposed as they are in the model's own files."""
    joins = {
        "phi3": {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")},
        "gpt2": {"c_attn": ("q_proj", "k_proj", "v_proj")},
    }
    for joined, parts in joins.get(family, {}).items():
        for name in [name for name in tensors if name.endswith(f".{parts[0]}.weight")]:
            rows = [tensors.pop(name.replace(parts[0], part)) for part in parts]
            tensors[name.replace(parts[0], joined)] = torch.cat(rows)
    if family != "gpt2":
        return tensors
    for name in [name for name in tensors if name.endswith("v_proj.bias")]:
        whole = name.replace("v_proj", "c_attn")
        tensors[whole] = torch.cat([*source_tensors(folder, family)[whole].chunk(3)[:2], tensors.pop(name)])
    return {
        re.sub(r"(?=[kv]_scale)", "attn.", name): tensor.T if tensor.dim() == 2 else tensor
        for name, tensor in tensors.items()
    }


def source_tensors(folder, family):
    """Those that a checkpoint holds under the same name, so less GPT-2's masks and tensors that stack experts."""
    root, tensors = "transformer." * (family == "gpt2"), read_tensors(folder)
    return {root + name: tensor for name, tensor in tensors.items() if not name.endswith(("_proj", ".attn.bias"))}


def noise(width, height, seed=0):
    return Image.frombytes("RGB", (width, height), random.Random(seed).randbytes(3 * width * height))


def save_data(folder, with_images):
    """Of unequal lengths. With images, samples have none, one or two."""
    folder.mkdir(exist_ok=True)
    records = []
    for number, text in enumerate(TEXT.split("\n\n")[:9]):
        names = [f"{number}-{index}.png" for index in range(number % 3 * with_images)]
        for index, name in enumerate(names):
            noise(56 + 28 * number, 112 - 56 * index, number).save(folder / name)
        records.append({"text": text[: 30 + 25 * number], "images": names})
    (folder / "data.jsonl").write_text(
        as_lines(records) if with_images else as_lines({"text": r["text"]} for r in records)
    )
    return folder / "data.jsonl"
