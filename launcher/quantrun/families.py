"""Model families as data: where the layers are, and which linears share an input."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

# Stands where a group's name would, for what belongs to a layer's KV cache.
KV_CACHE = "kv"


class GroupId(NamedTuple):
    layer: int
    group: str


@dataclass(frozen=True)
class LinearGroup:
    """Linears that read one input. Servers fuse them, so they are measured and solved together."""

    name: str
    linears: tuple[str, ...]
    split: Literal["column", "row"]
    # The norm or linear to whose output channels the input is proportional. Smoothing folds into it.
    fed_by: str


_DENSE_GROUPS = (
    LinearGroup("qkv", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "column", "input_layernorm"),
    LinearGroup("o", ("self_attn.o_proj",), "row", "self_attn.v_proj"),
    LinearGroup("gate_up", ("mlp.gate_proj", "mlp.up_proj"), "column", "post_attention_layernorm"),
    LinearGroup("down", ("mlp.down_proj",), "row", "mlp.up_proj"),
)
_QKV, _O, _GATE_UP, _DOWN = (group.linears for group in _DENSE_GROUPS)


@dataclass(frozen=True)
class Family:
    # transformers' model type.
    name: str
    architecture: str
    # What transformers assumes when config.json is silent. None follows from the attention heads.
    default_kv_heads: int | None = None
    default_head_dim: int | None = None
    # Linears with a bias, by the config flag that adds it. Those under None always have one.
    biases: tuple[tuple[str | None, tuple[str, ...]], ...] = ()
    # Norms over each attention head.
    head_norms: tuple[str, ...] = ()
    groups: tuple[LinearGroup, ...] = _DENSE_GROUPS
    kv_linears: tuple[str, ...] = ("self_attn.k_proj", "self_attn.v_proj")
    attention: str = "self_attn"
    layers: str = "model.layers"
    embedding: str = "model.embed_tokens"
    final_norm: str = "model.norm"
    head: str = "lm_head"

    def module_name(self, layer: int, path: str) -> str:
        return f"{self.layers}.{layer}.{path}"

    def group(self, name: str) -> LinearGroup:
        return next(group for group in self.groups if group.name == name)

    def group_of(self, path: str) -> LinearGroup | None:
        return next((group for group in self.groups if path in group.linears), None)

    def linear_names(self, group: GroupId) -> list[str]:
        return [self.module_name(group.layer, path) for path in self.group(group.group).linears]


_ATTENTION_BIAS = ("attention_bias", (*_QKV, *_O))

FAMILIES = {
    family.name: family
    for family in (
        Family("llama", "LlamaForCausalLM", biases=(_ATTENTION_BIAS, ("mlp_bias", (*_GATE_UP, *_DOWN)))),
        Family("mistral", "MistralForCausalLM", default_kv_heads=8),
        Family("qwen2", "Qwen2ForCausalLM", default_kv_heads=32, biases=((None, _QKV),)),
        Family(
            "qwen3",
            "Qwen3ForCausalLM",
            default_kv_heads=32,
            default_head_dim=128,
            biases=(_ATTENTION_BIAS,),
            head_norms=("self_attn.q_norm", "self_attn.k_norm"),
        ),
    )
}
