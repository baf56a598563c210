"""What Megatron calls the parts of a model, and how it fuses linears."""

from typing import Any, NamedTuple

from quantrun.models.architecture import Architecture, LinearGroup

EMBEDDING, FINAL_NORM, HEAD = "embedding.word_embeddings", "decoder.final_layernorm", "output_layer"
LAYERS, ATTENTION_CORE = "decoder.layers", "self_attention.core_attention"
ROUTER, EXPERTS = "mlp.router", "mlp.experts.experts"
# By the kind of fused group. Experts are stacked under one key, or have their number after `EXPERTS`.
LINEARS = {
    "qkv": "self_attention.linear_qkv",
    "o": "self_attention.linear_proj",
    "gate_up": "mlp.linear_fc1",
    "down": "mlp.linear_fc2",
    "shared_gate_up": "mlp.shared_experts.linear_fc1",
    "shared_down": "mlp.shared_experts.linear_fc2",
    "expert_gate_up": f"{EXPERTS}.linear_fc1",
    "expert_down": f"{EXPERTS}.linear_fc2",
}
# The first is the usual key. The second is used by layers built without Transformer Engine's names, and for a norm
# that feeds experts.
NORM_WEIGHTS = {
    "input_layernorm": ("self_attention.linear_qkv.layer_norm_weight", "input_layernorm.weight"),
    "post_attention_layernorm": ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"),
    "self_attn.q_norm": ("self_attention.q_layernorm.weight",),
    "self_attn.k_norm": ("self_attention.k_layernorm.weight",),
}


class Rows(NamedTuple):
    """Where a linear's rows lie in a fused linear: in runs of `run` rows, from `start` on and `stride` apart."""

    start: int = 0
    run: int = 1
    stride: int = 1

    def of(self, rows: Any) -> Any:
        """Map a row's number, or a tensor of them, to its number in the fused linear."""
        return self.start + rows // self.run * self.stride + rows % self.run


def interleaved(lengths: dict[str, int], turns: int) -> dict[str, Rows]:
    """Return where each member's rows lie in a fused tensor, given how many rows each has.

    The members take `turns` turns. In each, every member in order adds the next 1/`turns` of its rows.
    """
    runs = [length // turns for length in lengths.values()]
    return {path: Rows(sum(runs[:place]), runs[place], sum(runs)) for place, path in enumerate(lengths)}


def numbered_linear(group: LinearGroup) -> str:
    """Return the path of the group's linear. An expert's has its number in it, as when experts are not stacked."""
    return LINEARS[group.kind].replace(EXPERTS, f"{EXPERTS}.{group.expert}")


def is_gated(group_name: str) -> bool:
    return group_name.endswith("gate_up")


def turns_of(group: LinearGroup, architecture: Architecture) -> int:
    """Return in how many turns Megatron interleaves the rows of a fused group.

    QKV has one turn for each KV head, which follows its query heads. Other groups have a single turn, so all of the
    gate comes before the up projection.
    """
    return architecture.attention(0).kv_heads if group.name == "qkv" else 1
