"""Llama 4's vision tower and projector: their settings from NeMo and to it, and their tensors' keys."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from quantrun.errors import Refusal
from quantrun.formats.nemo.graph import UNSET, Call, Required, Settings

TOWER, LANGUAGE = "vision_model.", "language_model."
# For each setting: NeMo's name, NeMo's default, transformers' name, transformers' default.
_SIZES = (
    ("num_layers", 34, "num_hidden_layers", 34),
    ("hidden_size", 1408, "hidden_size", 768),
    ("ffn_hidden_size", 5632, "intermediate_size", 5632),
    ("num_attention_heads", 16, "num_attention_heads", 16),
    ("img_h", 336, "image_size", 448),
    ("patch_dim", 14, "patch_size", 14),
    ("output_dim", 4096, "vision_output_dim", 7680),
    ("pixel_shuffle_ratio", 0.5, "pixel_shuffle_ratio", 0.5),
    ("layernorm_epsilon", 1e-6, "norm_eps", 1e-5),
)
TOWER_DEFAULTS = {name: default for name, default, _, _ in _SIZES} | {"img_w": 336}
_ADAPTER_WIDTHS = "projector_input_dim", "projector_output_dim"
_HUB_DEFAULTS: dict[str, Any] = {name: default for _, _, name, default in _SIZES}
_HUB_DEFAULTS |= dict.fromkeys(_ADAPTER_WIDTHS, 4096)
REQUIRED_OF_TOWER: Required = {
    "activation_func": ("gelu",),
    "normalization": ("LayerNorm",),
    "rotary_interleaved": (True,),
    "layernorm_zero_centered_gamma": UNSET,
}
_MOST_LAYERS = 1024


def hub_tower(settings: Settings) -> dict[str, Any]:
    """Return the Hugging Face `vision_config` for NeMo's settings of a tower.

    Settings that are not checked here show in the shapes of the tensors, which are checked.
    """
    settings.require({**REQUIRED_OF_TOWER, "img_w": (settings.count("img_h"),)})
    config = {hub: settings.number(nemo, kinds=(type(default),)) for nemo, default, hub, _ in _SIZES}
    if config["num_hidden_layers"] > _MOST_LAYERS:
        raise Refusal(f"{settings.path}: a vision tower may have {_MOST_LAYERS} layers at most.")
    config |= dict.fromkeys(_ADAPTER_WIDTHS, config["vision_output_dim"])
    if problem := tower_objection(config):
        raise Refusal(f"{settings.path} describes a model that transformers cannot build: Llama 4 {problem}.")
    return config | {"model_type": "llama4_vision_model", "rope_theta": 10000}


def tower_objection(vision_config: dict[str, Any]) -> str | None:
    """Return why NeMo cannot describe this vision tower, or None. The text follows the words 'the format'."""
    config = _HUB_DEFAULTS | vision_config
    if config["intermediate_size"] * config["pixel_shuffle_ratio"] ** 2 != config["hidden_size"]:
        return "has a vision tower whose MLP is as wide as its shuffled patches"
    if any(config[key] != config["vision_output_dim"] for key in _ADAPTER_WIDTHS):
        return "has a vision adapter of one width"
    base = (config.get("rope_parameters") or config).get("rope_theta", 10000)
    return None if base == 10000 else "has a vision tower with the RoPE base 10000"


def nemo_tower(vision_config: dict[str, Any], hidden: int, precision: dict[str, Any]) -> dict[str, Call]:
    """Return the arguments of `Llama4OmniConfig` that describe the tower and the projector."""
    given = _HUB_DEFAULTS | vision_config
    tower = {nemo: given[hub] for nemo, _, hub, _ in _SIZES}
    heads = tower["num_attention_heads"]
    tower |= {"img_w": tower["img_h"], "num_query_groups": heads, "kv_channels": tower["hidden_size"] // heads}
    projector = {"projector_type": "mcore_affine", "input_size": tower["output_dim"], "bias": False}
    projector |= {"hidden_size": hidden, "ffn_hidden_size": hidden, "bias_activation_fusion": False}
    return {
        "vision_transformer_config": Call(
            "nemo.collections.vlm.llama4.model.vision.Llama4VisionConfig", tower | precision
        ),
        "vision_projection_config": Call(
            "nemo.collections.vlm.vision.base.MultimodalProjectorConfig", projector | precision
        ),
    }


class TowerTensor(NamedTuple):
    """One Megatron tensor of the tower or the projector, and the Hugging Face tensors that it holds."""

    # Relative to the model, or to a layer of the tower if `layer` is set.
    key: str
    layer: int | None
    shape: tuple[int, ...]
    # Its Hugging Face name, or those of q, k and v, whose rows are interleaved in `turns` turns, one for each head.
    names: tuple[str, ...]
    turns: int = 1


def tower_tensors(vision_config: dict[str, Any], hidden: int) -> Iterator[TowerTensor]:
    config = _HUB_DEFAULTS | vision_config
    width, mlp, output = config["hidden_size"], config["intermediate_size"], config["vision_output_dim"]
    patches, pixels = (config["image_size"] // config["patch_size"]) ** 2, 3 * config["patch_size"] ** 2
    outside = {
        "class_token": ("class_embedding", (1, 1, width)),
        "position_embeddings.weight": ("positional_embedding_vlm", (patches + 1, width)),
        "conv1._linear.weight": ("patch_embedding.linear.weight", (width, pixels)),
        "adapter.mlp.encoder.linear_fc1.weight": ("vision_adapter.mlp.fc1.weight", (output, mlp)),
        "adapter.mlp.encoder.linear_fc2.weight": ("vision_adapter.mlp.fc2.weight", (output, output)),
        **{
            f"ln_{place}.{part}": (f"layernorm_{place}.{part}", (width,))
            for place in ("pre", "post")
            for part in ("weight", "bias")
        },
    }
    for key, (name, shape) in outside.items():
        yield TowerTensor(TOWER + key, None, shape, (TOWER + name,))
    yield TowerTensor(
        "vision_projection.encoder.weight", None, (hidden, output), ("multi_modal_projector.linear_1.weight",)
    )
    inside: dict[str, tuple[list[str], tuple[int, ...]]] = {
        "self_attention.linear_qkv.layer_norm_": (["input_layernorm"], (width,)),
        "self_attention.linear_qkv.": ([f"self_attn.{kind}_proj" for kind in "qkv"], (3 * width, width)),
        "self_attention.linear_proj.": (["self_attn.o_proj"], (width, width)),
        "mlp.linear_fc1.layer_norm_": (["post_attention_layernorm"], (width,)),
        "mlp.linear_fc1.": (["mlp.fc1"], (mlp, width)),
        "mlp.linear_fc2.": (["mlp.fc2"], (width, mlp)),
    }
    for layer in range(config["num_hidden_layers"]):
        for start, (modules, weight) in inside.items():
            for part, stored in {"weight": weight, "bias": weight[:1]}.items():
                names = tuple(f"{TOWER}model.layers.{layer}.{module}.{part}" for module in modules)
                yield TowerTensor(start + part, layer, stored, names, config["num_attention_heads"] if names[1:] else 1)
