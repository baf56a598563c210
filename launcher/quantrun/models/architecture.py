"""A model's shape, and the settings that change what it computes, read from config.json alone."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

from quantrun.errors import Refusal
from quantrun.models.families import FAMILIES, Family, LinearGroup
from quantrun.quant.algorithms import GroupId

MAX_EXPERTS = 4096

# Config keys beyond those of `Numerics` that change what some families compute. Only Hugging Face's configs state them.
FURTHER_NUMERICS = (
    *("activation_function", "layer_norm_epsilon", "scale_attn_weights", "scale_attn_by_inverse_layer_idx"),
    *("hidden_activation", "attn_logit_softcapping", "final_logit_softcapping", "query_pre_attn_scalar"),
    *("norm_topk_prob", "attention_chunk_size", "use_qk_norm"),
)


@dataclass(frozen=True)
class Architecture:
    """A model's family and sizes, from which the shapes of its tensors follow.

    A `path` names a linear within its layer, such as "self_attn.q_proj".
    """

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
    # Routed experts in each of the layers that have them.
    experts: int = 0
    experts_per_token: int = 0
    expert_width: int = 0
    expert_layers: frozenset[int] = frozenset()
    # The number of parameters in the vision tower, if there is one.
    other_parameters: int = 0

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_dim

    @property
    def largest_layer(self) -> int:
        """The index of the layer that estimates go by: the first with experts, or else layer 0."""
        return min(self.expert_layers, default=0)

    def linear_shapes(self) -> dict[str, tuple[int, int]]:
        """Return the (outputs, inputs) of each linear that any layer has, by its path."""
        return self._shapes

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, int]]:
        shapes = {}
        for group in self.family.groups:
            for path in group.linears:
                if path.startswith(self.family.attention):
                    width = self.kv_width if path in self.family.kv_linears else self.heads * self.head_dim
                else:
                    width = self.expert_width if self._is_of_experts(group) else self.intermediate
                shapes[path] = (width, self.hidden) if group.split == "column" else (self.hidden, width)
        return shapes

    def _is_of_experts(self, group: LinearGroup) -> bool:
        return group.expert is not None or group.is_of_shared_expert

    def groups_of(self, layer: int) -> list[LinearGroup]:
        """Return the layer's fused groups, in the order of the forward pass."""
        attention, has_experts = self.family.attention, layer in self.expert_layers
        groups = self.family.groups
        return [g for g in groups if g.linears[0].startswith(attention) or self._is_of_experts(g) == has_experts]

    def linears_of(self, layer: int) -> dict[str, tuple[int, int]]:
        """Return the (outputs, inputs) of each linear in this layer, by its path."""
        return {path: self._shapes[path] for group in self.groups_of(layer) for path in group.linears}

    def joined_rows(self, group: LinearGroup) -> dict[str, range]:
        """Return the rows that each of the group's linears takes when they are joined into one."""
        ends = accumulate(self._shapes[path][0] for path in group.linears)
        return {path: range(end - self._shapes[path][0], end) for path, end in zip(group.linears, ends, strict=True)}

    def stored_shape(self, path: str) -> tuple[int, int]:
        """Return the (outputs, inputs) of a linear. `path` may also be a group's `joined_as`."""
        if path in self._shapes:
            return self._shapes[path]
        parts = next(group.linears for group in self.family.groups if group.joined_as == path)
        return sum(self._shapes[part][0] for part in parts), self._shapes[parts[0]][1]

    def has_bias(self, path: str) -> bool:
        """Whether a linear has a bias. `path` may also be a group's `joined_as`."""
        return next((group.linears[0] for group in self.family.groups if group.joined_as == path), path) in self.biased

    def tables(self) -> dict[str, tuple[int, int]]:
        """Return the shapes of the token embedding and of any learned position embedding, by module name."""
        family = self.family
        tables = {family.embedding: (self.vocabulary, self.hidden)}
        if family.parts.positions and self.max_positions:
            tables[f"{family.root}.{family.parts.positions}"] = (self.max_positions, self.hidden)
        return tables

    def routers(self) -> list[str]:
        """Return the module name of the router in each layer that has experts."""
        kind = self.family.experts
        return [self.family.module_name(n, f"{kind.block}.{kind.router}") for n in sorted(self.expert_layers) if kind]

    def norm_widths(self) -> dict[str, int]:
        """Return the width of each norm in a layer, by its path."""
        family = self.family
        before_groups = filter(None, map(family.norm_before, family.groups))
        wide = dict.fromkeys([*before_groups, *family.other_norms], self.hidden)
        return wide | dict.fromkeys(family.head_norms, self.head_dim)

    def final_norms(self) -> dict[str, int]:
        """Return the width of the norm after the last layer, by its module name."""
        return {self.family.final_norm: self.hidden}

    def rank_slice(self, path: str, tp: int, rank: int) -> tuple[range, range]:
        """Return the rows and columns of a linear that the TP rank `rank` holds, out of `tp`."""
        outputs, inputs = self.linear_shapes()[path]
        group = self.family.group_of(path)
        if group and group.split == "row":
            return range(outputs), range(inputs * rank // tp, inputs * (rank + 1) // tp)
        if path in self.family.kv_linears:
            return self.kv_channels(tp, rank), range(inputs)
        return range(outputs * rank // tp, outputs * (rank + 1) // tp), range(inputs)

    def kv_channels(self, tp: int, tp_rank: int) -> range:
        """Return the channels of K and V that a TP rank holds. With more ranks than KV heads, neighbours share one."""
        parts = min(tp, self.kv_heads)
        part = tp_rank * parts // tp
        return range(self.kv_width * part // parts, self.kv_width * (part + 1) // parts)

    def feeding_channels(self, group: LinearGroup) -> list[int]:
        """Return the output channel of `fed_by` that feeds each input. Query heads share their KV head's channels."""
        if group.fed_by not in self.family.kv_linears:
            return list(range(self.group_shape(group)[1]))
        starts = [head * self.kv_heads // self.heads * self.head_dim for head in range(self.heads)]
        return [start + offset for start in starts for offset in range(self.head_dim)]

    def group_ids(self) -> list[GroupId]:
        return [GroupId(layer, group.name) for layer in range(self.layers) for group in self.groups_of(layer)]

    def group_shape(self, group: LinearGroup) -> tuple[int, int]:
        """Return the (outputs, inputs) of a group's weights, stacked as a server fuses them."""
        shapes = [self.linear_shapes()[linear] for linear in group.linears]
        return sum(outputs for outputs, _ in shapes), shapes[0][1]


def parse_architecture(whole: dict[str, Any], path: Path) -> Architecture:
    """Read the architecture from the whole config of a model with a family record. `path` is only for refusals."""
    family, config = _family(whole, path), text_config(whole)
    if family.text_type not in (None, decoder := config.get("model_type", family.text_type)):
        raise Refusal(
            f"{path} has a decoder of the type {decoder!r:.60}; this family is supported with {family.text_type}."
        )

    if config.get("add_cross_attention"):
        raise Refusal(f"{path} describes a decoder that attends to an encoder, which is not supported.")

    def size(key: str, default: int | None = None) -> int:
        default = dict(family.default_sizes).get(key, default)
        key = key if key in config else dict(family.config_keys).get(key, key)
        value = default if config.get(key) is None else config[key]
        if type(value) is not int or value < 1:
            raise Refusal(f"{path}: '{key}' must be a positive whole number, not {value!r:.40}.")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    absent_kv_heads = None if "num_key_value_heads" in config else family.default_kv_heads
    layers, expert_sizes = size("num_hidden_layers"), dict[str, Any]()
    if kind := family.experts:
        count = size(next((key for key in kind.count_keys if key in config), kind.count_keys[0]))
        if count > MAX_EXPERTS or layers > MAX_EXPERTS:
            raise Refusal(
                f"{path}: a model may have {MAX_EXPERTS} experts in a layer, and as many such layers, at most."
            )
        step = size("interleave_moe_layer_step", size("decoder_sparse_step", 1))
        expert_sizes = {
            "experts": count,
            "experts_per_token": size("num_experts_per_tok"),
            "expert_width": size(kind.width_key),
            "expert_layers": _expert_layers(config, layers, step, path),
        }
        family = replace(family, groups=(*family.groups, *kind.groups(count)))
    usual_width = expert_sizes.get("expert_width") or family.default_widening * hidden or None
    has_limit = "max_position_embeddings" in config or family.parts.positions
    return Architecture(
        family=family,
        **expert_sizes,
        other_parameters=_tower_estimate(whole.get("vision_config")),
        layers=layers,
        hidden=hidden,
        intermediate=size(kind.dense_width_key if kind else "intermediate_size", usual_width),
        heads=heads,
        kv_heads=size("num_key_value_heads", absent_kv_heads or heads),
        head_dim=size("head_dim", family.default_head_dim or hidden // heads),
        vocabulary=size("vocab_size"),
        max_positions=size("max_position_embeddings") if has_limit else None,
        tied=any(section.get("tie_word_embeddings", family.default_tied) for section in (whole, config)),
        biased=tuple(path for flag, paths in family.biases if flag is None or config.get(flag) for path in paths),
    )


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the decoder's part of a config. Text models, and some vision models, keep it at the top level."""
    nested = config.get("text_config")
    return nested if isinstance(nested, dict) else config


def _expert_layers(config: dict[str, Any], layers: int, step: int, path: Path) -> frozenset[int]:
    """Return the layers that have experts. Llama 4's config lists those, and Qwen3's lists those that have none."""
    listed, dense = config.get("moe_layers"), config.get("mlp_only_layers") or []
    if not all(isinstance(numbers, list) and all(type(n) is int for n in numbers) for numbers in (listed or [], dense)):
        raise Refusal(f"{path}: 'moe_layers' and 'mlp_only_layers' must be lists of layer numbers.")
    named = range(step - 1, layers, step) if listed is None else listed
    return frozenset(layer for layer in named if 0 <= layer < layers) - {*dense}


def _tower_estimate(config: Any) -> int:
    """Estimate a vision tower's parameters from its config. The true count replaces it once the headers are read."""
    depth = config.get("depth", config.get("num_hidden_layers")) if isinstance(config, dict) else None
    sizes: Any = (depth, config.get("hidden_size"), config.get("intermediate_size")) if depth else (None,)
    return sizes[0] * (4 * sizes[1] + 2 * sizes[2]) * sizes[1] if all(type(size) is int for size in sizes) else 0


def check_not_quantized(config: dict[str, Any], path: Path) -> None:
    if config.get("quantization_config"):
        raise Refusal(f"{path} describes a model that is already quantized. Give the original model.")


def _family(config: dict[str, Any], path: Path) -> Family:
    check_not_quantized(config, path)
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


class Numerics(NamedTuple):
    """The settings other than shapes that change what a decoder computes."""

    rope_base: float
    # The scaling's settings, with its kind under "rope_type". None for plain RoPE.
    rope_scaling: dict[str, Any] | None
    norm_epsilon: float
    activation: str


def read_numerics(config: dict[str, Any]) -> Numerics:
    """Read the RoPE settings, the norms' epsilon and the activation from a config.

    transformers 5 keeps the RoPE base in `rope_parameters`, and version 4 beside `rope_scaling`. The defaults are right
    for the families that are exported to formats that spell these settings out.
    """
    family, config = FAMILIES.get(str(config.get("model_type")), FAMILIES["llama"]), text_config(config)
    stored = config.get("rope_scaling") or config.get("rope_parameters")
    rope = dict(stored) if isinstance(stored, dict) else {}
    base = rope.pop("rope_theta", None) or config.get("rope_theta") or family.default_rope_base
    older_kind = rope.pop("type", "default")
    scaling = None if rope.setdefault("rope_type", older_kind) == "default" else rope
    return Numerics(base, scaling, config.get("rms_norm_eps", family.default_epsilon), config.get("hidden_act", "silu"))


def sliding_window(config: dict[str, Any]) -> int | None:
    """Return how far back attention reaches in some or all layers, if the model limits that."""
    if config.get("model_type") == "mistral" or config.get("use_sliding_window"):
        window: int | None = config.get("sliding_window", 4096)
        return window
    return config.get("sliding_window") if config.get("model_type") == "mixtral" else None
