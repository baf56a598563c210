"""Model families as data: where the layers are, and which linears share an input."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class LinearGroup:
    """Linears that read one input. Servers fuse them, so they are measured and solved together."""

    name: str
    linears: tuple[str, ...]
    split: Literal["column", "row"]


_DENSE_GROUPS = (
    LinearGroup("qkv", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "column"),
    LinearGroup("o", ("self_attn.o_proj",), "row"),
    LinearGroup("gate_up", ("mlp.gate_proj", "mlp.up_proj"), "column"),
    LinearGroup("down", ("mlp.down_proj",), "row"),
)


@dataclass(frozen=True)
class Family:
    architecture: str
    # What transformers assumes when config.json is silent. None follows from the attention heads.
    default_kv_heads: int | None = None
    default_head_dim: int | None = None
    groups: tuple[LinearGroup, ...] = _DENSE_GROUPS
    kv_linears: tuple[str, ...] = ("self_attn.k_proj", "self_attn.v_proj")
    attention: str = "self_attn"
    layers: str = "model.layers"
    embedding: str = "model.embed_tokens"
    head: str = "lm_head"

    def module_name(self, layer: int, path: str) -> str:
        return f"{self.layers}.{layer}.{path}"


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", default_kv_heads=8),
    "qwen2": Family("Qwen2ForCausalLM", default_kv_heads=32),
    "qwen3": Family("Qwen3ForCausalLM", default_kv_heads=32, default_head_dim=128),
}
