"""Model families as data: where the layers are, and which linears share an input."""

from dataclasses import dataclass, replace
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


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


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
    # Norms of a layer that feed no linear.
    other_norms: tuple[str, ...] = ()
    # What a norm adds to its stored weight.
    norm_offset: float = 0
    default_tied: bool = False
    attention_kernel: str = "sdpa"
    groups: tuple[LinearGroup, ...] = _DENSE_GROUPS
    kv_linears: tuple[str, ...] = ("self_attn.k_proj", "self_attn.v_proj")
    attention: str = "self_attn"
    # Names are those of the hub's weight files. `renamed` has the prefixes that transformers' modules have instead.
    root: str = "model"
    head: str = "lm_head"
    # The vision tower and its projector, which stay as they are.
    vision: tuple[str, ...] = ()
    renamed: tuple[tuple[str, str], ...] = ()
    # The model type of the decoder, where a vision model can have others.
    text_type: str | None = None

    @property
    def layers(self) -> str:
        return f"{self.root}.layers"

    @property
    def embedding(self) -> str:
        return f"{self.root}.embed_tokens"

    @property
    def final_norm(self) -> str:
        return f"{self.root}.norm"

    @property
    def decoder(self) -> str:
        """Within transformers' model."""
        return self.in_model(self.root)

    def in_model(self, name: str) -> str:
        return next((own + name.removeprefix(stored) for stored, own in self.renamed if _is_within(name, stored)), name)

    def on_disk(self, name: str) -> str:
        return next((stored + name.removeprefix(own) for stored, own in self.renamed if _is_within(name, own)), name)

    def is_of_vision(self, name: str) -> bool:
        return any(_is_within(name, module) for module in self.vision)

    def module_name(self, layer: int, path: str) -> str:
        return f"{self.layers}.{layer}.{path}"

    def group(self, name: str) -> LinearGroup:
        return next(group for group in self.groups if group.name == name)

    def group_of(self, path: str) -> LinearGroup | None:
        return next((group for group in self.groups if path in group.linears), None)

    def linear_names(self, group: GroupId) -> list[str]:
        return [self.module_name(group.layer, path) for path in self.group(group.group).linears]


_ATTENTION_BIAS = ("attention_bias", (*_QKV, *_O))

_LLAMA = Family("llama", "LlamaForCausalLM", biases=(_ATTENTION_BIAS, ("mlp_bias", (*_GATE_UP, *_DOWN))))
_QWEN2 = Family("qwen2", "Qwen2ForCausalLM", default_kv_heads=32, biases=((None, _QKV),))
_HEAD_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
_GEMMA2 = Family(
    "gemma2",
    "Gemma2ForCausalLM",
    default_kv_heads=4,
    default_head_dim=256,
    default_tied=True,
    biases=(_ATTENTION_BIAS,),
    groups=tuple(replace(g, fed_by="pre_feedforward_layernorm") if g.name == "gate_up" else g for g in _DENSE_GROUPS),
    other_norms=("post_attention_layernorm", "post_feedforward_layernorm"),
    norm_offset=1,
    # The fused kernel leaves out the cap on attention scores.
    attention_kernel="eager",
)

FAMILIES = {
    family.name: family
    for family in (
        _LLAMA,
        Family("mistral", "MistralForCausalLM", default_kv_heads=8),
        _QWEN2,
        Family(
            "qwen3",
            "Qwen3ForCausalLM",
            default_kv_heads=32,
            default_head_dim=128,
            biases=(_ATTENTION_BIAS,),
            head_norms=_HEAD_NORMS,
        ),
        _GEMMA2,
        replace(
            _GEMMA2,
            name="gemma3_text",
            architecture="Gemma3ForCausalLM",
            head_norms=_HEAD_NORMS,
            attention_kernel="sdpa",
        ),
        replace(
            _QWEN2,
            name="qwen2_5_vl",
            architecture="Qwen2_5_VLForConditionalGeneration",
            default_kv_heads=8,
            vision=("visual",),
            renamed=(("visual", "model.visual"), ("model", "model.language_model")),
        ),
        # SmolVLM.
        replace(
            _LLAMA,
            name="idefics3",
            architecture="Idefics3ForConditionalGeneration",
            root="model.text_model",
            vision=("model.vision_model", "model.connector"),
            text_type="llama",
        ),
    )
}
