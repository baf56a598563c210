"""Model families as data: where the layers are, and which linears share an input."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, NamedTuple

from quantrun.quant.algorithms import GroupId

_MLP_LINEARS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LinearGroup:
    """Linears that read one input. Servers fuse them, so they are measured and solved together."""

    name: str
    linears: tuple[str, ...]
    split: Literal["column", "row"]
    # The norm or linear to whose output channels the input is proportional. Smoothing folds into it.
    # Empty where there is none, or where it also feeds a router. Such an input is not smoothed.
    fed_by: str
    # The routed expert that it belongs to.
    expert: int | None = None
    # Where the model itself fuses the linears: the path of the single linear that holds all their rows.
    joined_as: str = ""
    # Whether it belongs to the shared expert, through which every token passes.
    is_of_shared_expert: bool = False

    @property
    def kind(self) -> str:
        """The group's name without its expert's number."""
        return self.name if self.expert is None else self.name.replace(str(self.expert), "", 1)


def _mlp_groups(
    name: str, module: str, linears: tuple[str, ...], fed_by: str, expert: int | None = None
) -> tuple[LinearGroup, ...]:
    gate, up, down = (f"{module}.{linear}" for linear in linears)
    return (
        LinearGroup(f"{name}gate_up", (gate, up), "column", fed_by, expert),
        LinearGroup(f"{name}down", (down,), "row", up, expert),
    )


@dataclass(frozen=True)
class Experts:
    """How a mixture-of-experts family names, configures and stores its experts."""

    # The name of the layer's MoE block in the weight files, and in transformers' model.
    block: str
    module: str
    # The config's keys for the experts' number, of which any one will do, and for their width.
    count_keys: tuple[str, ...] = ("num_local_experts", "num_experts")
    width_key: str = "intermediate_size"
    # The key for the width of the plain MLP that some layers have instead.
    dense_width_key: str = "intermediate_size"
    # The names of an expert's gate, up and down projections.
    linears: tuple[str, ...] = _MLP_LINEARS
    router: str = "gate"
    # The name of the shared expert, through which every token passes.
    shared: str | None = None
    # Llama 4's router gives a score for every expert, which scales the expert's input, and its block returns a pair.
    weighs_inputs: bool = False
    # Whether a tensor that stacks all experts has each as [inputs, outputs].
    is_transposed: bool = False

    def groups(self, count: int) -> tuple[LinearGroup, ...]:
        """Return the fused groups of the shared expert, if there is one, and of `count` routed experts."""
        shared = _mlp_groups("shared_", f"{self.block}.{self.shared}", _MLP_LINEARS, "") if self.shared else ()
        routed = (_mlp_groups(f"expert{n}_", f"{self.block}.experts.{n}", self.linears, "", n) for n in range(count))
        return (
            *(replace(group, is_of_shared_expert=True) for group in shared),
            *(group for groups in routed for group in groups),
        )


_DENSE_GROUPS = (
    LinearGroup("qkv", ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), "column", "input_layernorm"),
    LinearGroup("o", ("self_attn.o_proj",), "row", "self_attn.v_proj"),
    *_mlp_groups("", "mlp", _MLP_LINEARS, "post_attention_layernorm"),
)
_QKV, _O, _GATE_UP, _DOWN = (group.linears for group in _DENSE_GROUPS)


def _is_within(name: str, module: str) -> bool:
    return f"{name}.".startswith(f"{module}.")


class Parts(NamedTuple):
    """The names of a decoder's modules, within its root."""

    layers: str = "layers"
    embedding: str = "embed_tokens"
    final_norm: str = "norm"
    # A table of learned positions, which the decoder adds to its input.
    positions: str = ""


_USUAL_PARTS = Parts()


@dataclass(frozen=True)
class Family:
    """A family record: the module names, fused groups and config defaults of one model type."""

    # transformers' model type.
    name: str
    # transformers' class, as config.json names it under `architectures`.
    architecture: str
    # Whether the record was made from a model's file headers.
    is_generic: bool = field(default=False, kw_only=True)
    # An encoder's tokens also attend to later ones. Only the generic path takes other kinds than decoders.
    kind: Literal["decoder", "encoder", "encoder_decoder"] = field(default="decoder", kw_only=True)
    # Each layer's module name, where the layers are in several lists, as an encoder-decoder's are.
    layer_names: tuple[str, ...] = field(default=(), kw_only=True)
    # A trial of the model's code finds the next three. Whether a decoder's tokens also attend to later ones.
    looks_ahead: bool = field(default=False, kw_only=True)
    # Whether its layers cannot run a window at a time in the dtype of the evaluation.
    is_evaluated_whole: bool = field(default=False, kw_only=True)
    # Whether its code needs each linear's `weight`, which a packed linear lacks.
    needs_unpacked_weights: bool = field(default=False, kw_only=True)
    # Whether some linears get a batch as one matrix, without an axis for its samples.
    flattens_inputs: bool = field(default=False, kw_only=True)
    # The family's own names for the usual keys of config.json.
    config_keys: tuple[tuple[str, str], ...] = ()
    # What transformers assumes when config.json is silent. None follows from the attention heads.
    default_kv_heads: int | None = None
    default_head_dim: int | None = None
    default_sizes: tuple[tuple[str, int], ...] = ()
    # The MLP's default width, as a multiple of the hidden size.
    default_widening: int = 0
    default_rope_base: float = 1e4
    default_epsilon: float = 1e-6
    # Linears with a bias, by the config flag that adds it. Those under None always have one.
    biases: tuple[tuple[str | None, tuple[str, ...]], ...] = ()
    # Norms over each attention head.
    head_norms: tuple[str, ...] = ()
    # Norms of a layer that feed no linear.
    other_norms: tuple[str, ...] = ()
    # What a norm adds to its stored weight.
    norm_offset: float = 0
    norms_have_bias: bool = False
    # Whether linears are transformers' Conv1D, whose weight is [inputs, outputs].
    is_transposed: bool = False
    # The endings of tensors that old releases hold, and that are no part of the model.
    stale: tuple[str, ...] = ()
    default_tied: bool = False
    attention_kernel: str = "sdpa"
    groups: tuple[LinearGroup, ...] = _DENSE_GROUPS
    kv_linears: tuple[str, ...] = ("self_attn.k_proj", "self_attn.v_proj")
    attention: str = "self_attn"
    # The module under which servers want the KV scales, if they do not find them under the attention's own name.
    served_attention: str = ""
    # Names are those of the hub's weight files. The root is the module that holds the `parts`.
    root: str = "model"
    # Whether a release may be saved from the bare decoder, so that its tensors' names lack the root.
    may_lack_root: bool = False
    parts: Parts = _USUAL_PARTS
    head: str = "lm_head"
    # The vision tower and its projector, which stay as they are.
    vision: tuple[str, ...] = ()
    # Pairs of a prefix in the weight files and the prefix that transformers' modules have instead.
    renamed: tuple[tuple[str, str], ...] = ()
    # Whether an image's tokens also attend to later tokens of the same image.
    sees_images_whole: bool = False
    # The model type of the decoder, where a vision model can have others.
    text_type: str | None = None
    # `parse_architecture` appends the experts' groups to `groups`, once the config has given their number.
    experts: Experts | None = None

    @property
    def layers(self) -> str:
        return f"{self.root}.{self.parts.layers}".lstrip(".")

    @property
    def embedding(self) -> str:
        return f"{self.root}.{self.parts.embedding}"

    @property
    def final_norm(self) -> str:
        return f"{self.root}.{self.parts.final_norm}"

    @property
    def norm_parameters(self) -> tuple[str, ...]:
        return ("weight", "bias") if self.norms_have_bias else ("weight",)

    @property
    def decoder(self) -> str:
        """The root's name in transformers' model."""
        return self.in_model(self.root)

    @property
    def hides_padding(self) -> bool:
        """Whether padding leaves the real tokens alone. It is on the right, where only causal attention hides it."""
        return self.kind == "decoder" and not self.looks_ahead

    def in_model(self, name: str) -> str:
        """Translate a name in the weight files to the one in transformers' model."""
        name = name.replace(f".{self.experts.block}.", f".{self.experts.module}.") if self.experts else name
        return next((built + name.removeprefix(hub) for hub, built in self.renamed if _is_within(name, hub)), name)

    def on_disk(self, name: str) -> str:
        """Translate a name in transformers' model to the one in the weight files."""
        name = name.replace(f".{self.experts.module}.", f".{self.experts.block}.") if self.experts else name
        return next((hub + name.removeprefix(built) for hub, built in self.renamed if _is_within(name, built)), name)

    def both_names(self, name: str) -> list[str]:
        """Return a name in the weight files and, if it differs, the one in transformers' model."""
        return list(dict.fromkeys((name, self.in_model(name))))

    def is_of_vision(self, name: str) -> bool:
        return any(_is_within(name, module) for module in self.vision)

    def is_stored_transposed(self, name: str) -> bool:
        return self.is_transposed and name.endswith(
            tuple(f".{group.joined_as or path}.weight" for group in self.groups for path in group.linears)
        )

    def module_name(self, layer: int, path: str) -> str:
        return f"{self.layer_names[layer]}.{path}" if self.layer_names else f"{self.layers}.{layer}.{path}"

    @cached_property
    def _by_name_or_linear(self) -> dict[str, LinearGroup]:
        return {key: group for group in self.groups for key in (group.name, *group.linears)}

    def group(self, name: str) -> LinearGroup:
        return self._by_name_or_linear[name]

    def norm_before(self, group: LinearGroup) -> str | None:
        """Return the norm that feeds the group and takes its smoothing, if there is one."""
        return group.fed_by if group.fed_by and not self.group_of(group.fed_by) else None

    @property
    def cache_owner(self) -> str:
        """The module under which checkpoints hold the KV scales."""
        return self.served_attention or self.attention

    def group_of(self, path: str) -> LinearGroup | None:
        """Return the group that holds the linear at `path`, or None for another module, such as a norm."""
        return self._by_name_or_linear.get(path)

    @cached_property
    def _by_feeder(self) -> dict[str, LinearGroup]:
        return {group.fed_by: group for group in self.groups}

    def group_fed_by(self, path: str) -> LinearGroup | None:
        return self._by_feeder.get(path)

    def linear_names(self, group: GroupId) -> list[str]:
        """Return the full module names of a group's linears."""
        return [self.module_name(group.layer, path) for path in self.group(group.group).linears]

    def stored_names(self, group: GroupId) -> list[str]:
        """Return the group's module names as the weight files have them: a single one if its linears are joined."""
        joined = self.group(group.group).joined_as
        return [self.module_name(group.layer, joined)] if joined else self.linear_names(group)


_ATTENTION_BIAS = ("attention_bias", (*_QKV, *_O))

_LLAMA = Family("llama", "LlamaForCausalLM", biases=(_ATTENTION_BIAS, ("mlp_bias", (*_GATE_UP, *_DOWN))))
_QWEN2 = Family("qwen2", "Qwen2ForCausalLM", default_kv_heads=32, biases=((None, _QKV),))
_PHI3_JOINED = {"qkv": "self_attn.qkv_proj", "gate_up": "mlp.gate_up_proj"}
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
_GEMMA3 = replace(
    _GEMMA2,
    name="gemma3_text",
    architecture="Gemma3ForCausalLM",
    default_sizes=(("num_attention_heads", 8), ("vocab_size", 262208)),
    head_norms=_HEAD_NORMS,
    attention_kernel="sdpa",
)
_LLAMA4 = Family(
    "llama4_text",
    "Llama4ForCausalLM",
    flattens_inputs=True,
    default_kv_heads=8,
    default_head_dim=128,
    default_rope_base=5e5,
    default_epsilon=1e-5,
    biases=(_ATTENTION_BIAS,),
    groups=(*_DENSE_GROUPS[:2], *_mlp_groups("", "feed_forward", _MLP_LINEARS, "post_attention_layernorm")),
    experts=Experts(
        "feed_forward",
        "feed_forward",
        dense_width_key="intermediate_size_mlp",
        router="router",
        shared="shared_expert",
        weighs_inputs=True,
        is_transposed=True,
    ),
)
_GPT2_GROUPS = (
    LinearGroup("qkv", ("attn.q_proj", "attn.k_proj", "attn.v_proj"), "column", "ln_1", joined_as="attn.c_attn"),
    LinearGroup("o", ("attn.c_proj",), "row", "attn.v_proj"),
    LinearGroup("up", ("mlp.c_fc",), "column", "ln_2"),
    LinearGroup("down", ("mlp.c_proj",), "row", ""),
)
_GPT2 = Family(
    "gpt2",
    "GPT2LMHeadModel",
    config_keys=(
        ("hidden_size", "n_embd"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
        ("intermediate_size", "n_inner"),
        ("max_position_embeddings", "n_positions"),
    ),
    default_sizes=(("max_position_embeddings", 1024),),
    default_widening=4,
    default_tied=True,
    biases=((None, tuple(path for group in _GPT2_GROUPS for path in group.linears)),),
    norms_have_bias=True,
    is_transposed=True,
    stale=(".attn.bias", ".attn.masked_bias"),
    groups=_GPT2_GROUPS,
    kv_linears=("attn.k_proj", "attn.v_proj"),
    attention="attn",
    served_attention="attn.attn",
    root="transformer",
    may_lack_root=True,
    parts=Parts("h", "wte", "ln_f", "wpe"),
)

LLAMA4 = ("llama4", "llama4_text")
# The model types of encoders. They have no family record, and are tested on the generic path.
ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta")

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
        Family(
            "phi3",
            "Phi3ForCausalLM",
            groups=tuple(replace(group, joined_as=_PHI3_JOINED.get(group.name, "")) for group in _DENSE_GROUPS),
        ),
        _GPT2,
        _GEMMA2,
        _GEMMA3,
        replace(
            _GEMMA3,
            name="gemma3",
            architecture="Gemma3ForConditionalGeneration",
            root="language_model.model",
            head="language_model.lm_head",
            vision=("vision_tower", "multi_modal_projector"),
            renamed=(
                ("language_model.model", "model.language_model"),
                ("language_model.lm_head", "lm_head"),
                ("vision_tower.vision_model", "model.vision_tower"),
                ("vision_tower", "model.vision_tower"),
                ("multi_modal_projector", "model.multi_modal_projector"),
            ),
            sees_images_whole=True,
        ),
        replace(
            _QWEN2,
            name="qwen2_5_vl",
            architecture="Qwen2_5_VLForConditionalGeneration",
            default_kv_heads=8,
            vision=("visual",),
            renamed=(("visual", "model.visual"), ("model", "model.language_model")),
        ),
        Family(
            "mixtral",
            "MixtralForCausalLM",
            default_kv_heads=8,
            default_rope_base=1e6,
            default_epsilon=1e-5,
            experts=Experts("block_sparse_moe", "mlp", linears=("w1", "w3", "w2")),
        ),
        Family(
            "qwen3_moe",
            "Qwen3MoeForCausalLM",
            default_kv_heads=4,
            biases=(_ATTENTION_BIAS,),
            head_norms=_HEAD_NORMS,
            experts=Experts("mlp", "mlp", width_key="moe_intermediate_size"),
        ),
        _LLAMA4,
        replace(
            _LLAMA4,
            name="llama4",
            architecture="Llama4ForConditionalGeneration",
            root="language_model.model",
            head="language_model.lm_head",
            vision=("vision_model", "multi_modal_projector"),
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
