"""A model's shape, read from config.json alone."""

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal, first_line
from quantrun.families import FAMILIES, Family, GroupId, LinearGroup


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    max_positions: int | None
    tied: bool
    # The linears of a layer that have a bias.
    biased: tuple[str, ...] = ()
    # Only for models that can be planned and not run: routed experts beside the shared one.
    experts: int = 0
    experts_per_token: int = 0
    # Of a vision tower.
    other_parameters: int = 0

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """(outputs, inputs) of each linear in a layer."""
        query, key_value = self.heads * self.head_dim, self.kv_width
        return {
            "self_attn.q_proj": (query, self.hidden),
            "self_attn.k_proj": (key_value, self.hidden),
            "self_attn.v_proj": (key_value, self.hidden),
            "self_attn.o_proj": (self.hidden, query),
            "mlp.gate_proj": (self.intermediate, self.hidden),
            "mlp.up_proj": (self.intermediate, self.hidden),
            "mlp.down_proj": (self.hidden, self.intermediate),
        }

    def norm_widths(self) -> dict[str, int]:
        """Of each norm in a layer."""
        before_groups = [group.fed_by for group in self.family.groups if not self.family.group_of(group.fed_by)]
        wide = dict.fromkeys([*before_groups, *self.family.other_norms], self.hidden)
        return wide | dict.fromkeys(self.family.head_norms, self.head_dim)

    def rank_slice(self, path: str, tp: int, rank: int) -> tuple[range, range]:
        """The rows and columns of a linear that one of `tp` ranks holds. Beyond the KV heads, ranks repeat them."""
        outputs, inputs = self.linear_shapes()[path]
        group = self.family.group_of(path)
        if group and group.split == "row":
            return range(outputs), range(inputs * rank // tp, inputs * (rank + 1) // tp)
        parts = min(tp, self.kv_heads) if path in self.family.kv_linears else tp
        part = rank * parts // tp
        return range(outputs * part // parts, outputs * (part + 1) // parts), range(inputs)

    def feeding_channels(self, group: LinearGroup) -> list[int]:
        """For each input, the channel of `fed_by` that feeds it. Query heads share their KV head's channels."""
        if group.fed_by not in self.family.kv_linears:
            return list(range(self.group_shape(group)[1]))
        starts = [head * self.kv_heads // self.heads * self.head_dim for head in range(self.heads)]
        return [start + offset for start in starts for offset in range(self.head_dim)]

    def copies_and_passes(self, group: LinearGroup) -> tuple[int, int]:
        """How many groups of this shape a layer has, and through how many of them a token passes."""
        in_attention = group.linears[0].startswith(self.family.attention)
        return (1, 1) if in_attention else (1 + self.experts, 1 + self.experts_per_token)

    def group_ids(self) -> list[GroupId]:
        return [GroupId(layer, group.name) for layer in range(self.layers) for group in self.family.groups]

    def group_shape(self, group: LinearGroup) -> tuple[int, int]:
        """(outputs, inputs) of a group's weights stacked as a server fuses them."""
        shapes = [self.linear_shapes()[linear] for linear in group.linears]
        return sum(outputs for outputs, _ in shapes), shapes[0][1]


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise Refusal(f"cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {first_line(error)}.") from None
    if not isinstance(content, dict):
        raise Refusal(f"{path} does not hold a JSON object.")
    return content


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """That of the decoder. Some vision models keep it at the top."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def parse_architecture(whole: dict[str, Any], path: Path) -> Architecture:
    family, config = _family(whole, path), text_config(whole)
    if family.text_type not in (None, decoder := config.get("model_type", family.text_type)):
        raise Refusal(
            f"{path} has a decoder of the type {decoder!r:.60}; this family is supported with {family.text_type}."
        )

    def size(key: str, default: int | None = None) -> int:
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise Refusal(f"{path}: '{key}' must be a positive whole number, not {value!r:.40}.")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    absent_kv_heads = None if "num_key_value_heads" in config else family.default_kv_heads
    return Architecture(
        family=family,
        layers=size("num_hidden_layers"),
        hidden=hidden,
        intermediate=size("intermediate_size"),
        heads=heads,
        kv_heads=size("num_key_value_heads", absent_kv_heads or heads),
        head_dim=size("head_dim", family.default_head_dim or hidden // heads),
        vocabulary=size("vocab_size"),
        max_positions=size("max_position_embeddings") if "max_position_embeddings" in config else None,
        tied=any(own.get("tie_word_embeddings", family.default_tied) for own in (whole, config)),
        biased=tuple(path for flag, paths in family.biases if flag is None or config.get(flag) for path in paths),
    )


def parse_for_planning(config: dict[str, Any], path: Path) -> Architecture:
    """Also takes Llama 4 with experts in every layer, which is a Llama whose MLP comes many times."""
    text, vision = config.get("text_config", config), config.get("vision_config") or {}
    if config.get("model_type") not in ("llama4", "llama4_text") or not isinstance(text, dict):
        return parse_architecture(config, path)
    try:
        experts, per_token = int(text["num_local_experts"]), int(text["num_experts_per_tok"])
        width, mlp, depth = (int(vision.get(k, 0)) for k in ("hidden_size", "intermediate_size", "num_hidden_layers"))
    except (KeyError, TypeError, ValueError, AttributeError):
        return parse_architecture(config, path)
    if text.get("interleave_moe_layer_step", 1) != 1 or experts < 1:
        return parse_architecture(config, path)
    dense = parse_architecture({**text, "model_type": "llama", "architectures": None}, path)
    return replace(
        dense, experts=experts, experts_per_token=per_token, other_parameters=depth * (4 * width + 2 * mlp) * width
    )


def _family(config: dict[str, Any], path: Path) -> Family:
    if config.get("quantization_config"):
        raise Refusal(f"{path} describes a model that is already quantized. Give the original model.")
    model_type = str(config.get("model_type"))
    if model_type not in FAMILIES:
        raise Refusal(
            f"the model type {model_type!r:.60} in {path} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    declared = config.get("architectures")
    if declared and declared != [family.architecture]:
        raise Refusal(f"{path} describes {declared!r:.80}; of this family only {family.architecture} is supported.")
    return family
