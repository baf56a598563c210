"""Small random models of less usual designs, and one that brings its own code."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.models import VOCABULARY, edit_config, edit_tensors, randomized, save_model, tokenizer

_SHAPE = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
_SHAPE |= {"initializer_range": 0.06, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
_GATED = {"intermediate_size": 128, "num_key_value_heads": 2}
# Each brings something that the others lack.
TYPES = {
    # Learned positions, and a projection before and after the layers.
    "opt": {"ffn_dim": 128, "word_embed_proj_dim": 32, "init_std": 0.06},
    # Layers that return a tuple, ALiBi, and names without their root.
    "bloom": {},
    # A head of another name, and parallel attention and MLP.
    "gpt_neox": {"intermediate_size": 128},
    # Multipliers on the embedding and the residuals.
    "granite": {**_GATED, "embedding_multiplier": 3.0, "residual_multiplier": 0.5},
    # Layers of two kinds.
    "lfm2": {**_GATED, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    # No attention at all.
    "mamba": {"time_step_rank": 32},
}

_OWN_CODE = """
import torch
from transformers import GraniteConfig, GraniteForCausalLM


class OwnConfig(GraniteConfig):
    model_type = "own"


class OwnForCausalLM(GraniteForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        first, last = self.model.layers[0], self.model.layers[-1]
        {change}
"""


def _without_root(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("transformer.")] = tensors.pop(name)


def save_decoder(folder, model_type):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **_SHAPE, **TYPES[model_type])
    randomized(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    if model_type == "bloom":
        edit_tensors(folder, _without_root)
    tokenizer().save_pretrained(folder)
    return folder


def save_with_own_code(folder, change="last.mlp.act_fn = torch.nn.Tanh()", layers=3):
    """`change` is a line of its constructor."""
    save_model(folder, num_hidden_layers=layers)
    (folder / "modeling_own.py").write_text(_OWN_CODE.format(change=change))
    classes = {"AutoConfig": "modeling_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    edit_config(folder, model_type="own", architectures=["OwnForCausalLM"], auto_map=classes)
    return folder


def load_decoder(folder):
    has_remote_code = "auto_map" in json.loads((folder / "config.json").read_text())
    model, info = AutoModelForCausalLM.from_pretrained(
        folder, trust_remote_code=has_remote_code, output_loading_info=True
    )
    assert not any(info.values())
    return model.eval()
