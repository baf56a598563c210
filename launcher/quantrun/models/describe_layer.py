"""One layer's description from the paths and shapes of its tensors: fused groups, attention, experts and norms."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from quantrun.errors import Refusal
from quantrun.models.architecture import Attention, Experts, Layer, LinearGroup, Shape, Split, Stacks, is_within
from quantrun.models.configs import size_in
from quantrun.models.hints import hints_of
from quantrun.store.tensor_files import TensorSpec

MAX_EXPERTS = 4096


class _Role(NamedTuple):
    """A kind of fused group."""

    name: str
    split: Split
    # The ways in which a module names its linears, each a list with spaces. The first that is all there wins.
    spellings: tuple[str, ...]


# In the order of the forward pass. The linears that share a group are those that vLLM fuses.
_ROLES = (
    _Role("qkv_a", "replicate", ("q_a_proj kv_a_proj_with_mqa", "wq_a wkv", "q_a_proj kv_proj", "kv_a_proj_with_mqa")),
    _Role(
        "qkv",
        "column",
        (
            *("q_proj k_proj v_proj index_q_proj index_k_proj", "q_proj k_proj v_proj indexer.index_qk_proj"),
            *("q_proj k_proj v_proj", "q_proj k_proj", "q_proj", "query key value", "q_lin k_lin v_lin", "wq wk wv"),
            *("qkv_proj", "query_key_value", "c_attn", "Wqkv"),
        ),
    ),
    _Role("q_b", "column", ("q_b_proj", "wq_b")),
    _Role("kv_b", "column", ("kv_b_proj",)),
    _Role("in", "column", ("in_proj_qkv in_proj_z", "in_proj_qkvz", "in_proj")),
    _Role("o", "row", ("o_proj", "out_proj", "wo_b", "o_b_proj", "wo")),
    _Role("key_value", "replicate", ("key_proj value_proj",)),
    _Role("gate_up", "column", ("gate_proj up_proj", "w1 w3", "c_fc_0 c_fc_1", "gate_up_proj")),
    _Role("up", "column", ("c_fc", "fc1", "up_proj", "dense_h_to_4h")),
    _Role("down", "row", ("down_proj", "w2", "fc2", "dense_4h_to_h", "c_proj")),
)
_ATTENTION = re.compile(r"attn|attention|mixer")
_CROSS_ATTENTION = re.compile(r"cross|encoder_attn|EncDec")
# The norms that may feed a group of each name, by their paths in the layer or beside the group's linears.
_ATTENTION_NORMS = ("input_layernorm", "ln_1", "attn_norm", "attention_norm", "self_attn_layer_norm", "operator_norm")
_MLP_NORMS = ("pre_feedforward_layernorm", "pre_ff_layernorm", "post_attention_layernorm", "ln_2", "ffn_norm")
_NORMS_BEFORE = {
    **dict.fromkeys(("qkv", "qkv_a", "in"), (*_ATTENTION_NORMS, "norm")),
    **dict.fromkeys(("gate_up", "up"), (*_MLP_NORMS, "final_layer_norm", "norm")),
    "q_b": ("q_a_layernorm", "q_a_norm", "q_norm"),
}
# Matrices that no published recipe quantizes, or that vLLM builds unquantized, by their paths.
_LEFT_ALONE = {
    "a router": r"(^|\.)(router|gate\.wg)\b|shared_expert_gate",
    "a small gate": r"\.(in_proj_(a|b|ba)|dt_proj)$",
    "part of an indexer": r"indexer\.|\.index_[qk]_proj|compressor\.",
    "a mixer of residual streams": r"hyper_connection|altup",
    "a grouped linear": r"\.(wo_a|o_a_proj)$",
    "a projection around latent experts": r"latent_proj$",
}
_NO_LINEAR = re.compile(r"norm$|relative_attention_bias|embedding|embed_|emb$")
_LEAST_WIDTH = 8
_SINGLE_EXPERT = re.compile(r"((?:.*\.)?experts)\.(0|[1-9]\d*)\.(\w+)\.weight")
_EXPERT_LINEARS: tuple[tuple[str, ...], ...] = (
    ("gate_proj", "up_proj", "down_proj"),
    ("w1", "w3", "w2"),
    ("up_proj", "down_proj"),
)
# The endings of the two tensors that stack a layer's experts.
_STACKS = (
    ("experts.gate_up_proj", "experts.down_proj"),
    ("experts.up_proj", "experts.down_proj"),
    ("input_linear.weight", "output_linear.weight"),
    ("experts.fc1.weight", "experts.fc2.weight"),
)


def describe_layer(tensors: Mapping[str, TensorSpec], config: dict[str, Any], is_transposed: bool) -> Layer:
    """Describe a layer, given its tensors by their paths. A refusal's text follows the words "in LAYER,"."""
    experts, routed = _experts(tensors, config)
    weights = {
        path.removesuffix(".weight"): tensor
        for path, tensor in tensors.items()
        if path.endswith(".weight") and all(tensor.shape) and not (experts and is_within(path, experts.path))
    }
    matrices = {
        path: (tensor.shape[is_transposed], tensor.shape[not is_transposed])
        for path, tensor in weights.items()
        if len(tensor.shape) == 2 and not _NO_LINEAR.search(path)
    }
    norms = {path: tensor.shape[0] for path, tensor in weights.items() if len(tensor.shape) == 1}
    biased = {path.removesuffix(".bias") for path in tensors if path.endswith(".bias")}
    if experts and experts.stacks and f"{experts.stacks.down}_bias" in tensors:
        biased |= {path for group in routed for path in group.linears}

    groups = []
    for group in _dense_groups(matrices):
        blocks = {weights[path].fp8_block for path in group.linears}
        group = replace(group, fp8_block=blocks.pop() if len(blocks) == 1 else None)
        group = _split_joined(group, config) if hints_of(config["model_type"]).splits_joined else group
        biased |= {*group.linears} if group.joined_as in biased else set()
        groups.append(group)
    reasons = {group.linears: _reason_to_leave(group, experts, matrices, config) for group in groups}
    attention = _attention(groups, tensors, norms, config)
    groups = _named(groups, [group for group in groups if not reasons[group.linears]])
    layer = Layer(
        (*_with_feeders(groups, attention, experts, norms), *routed),
        (),
        attention,
        experts,
        norms,
        frozenset(biased),
        frozenset(_sharded([group for group in groups if not reasons[group.linears]], attention)),
    )
    return layer.leaving_alone({group.name: reason for group in groups if (reason := reasons[group.linears])})


def _module_of(group: LinearGroup) -> str:
    return group.linears[0].rpartition(".")[0]


def _dense_groups(matrices: dict[str, Shape]) -> Iterator[LinearGroup]:
    """Yield the fused groups, each under the name of its role. A matrix without a role is a group by itself."""
    left = dict(sorted(matrices.items()))
    for module in sorted({path.rpartition(".")[0] for path in left}, key=lambda m: (not _ATTENTION.search(m), m)):
        for role, spelling in ((each, text) for each in _ROLES for text in each.spellings):
            paths = tuple(f"{module}.{name}".lstrip(".") for name in spelling.split())
            if all(path in left for path in paths) and len({left[path][1] for path in paths}) == 1:
                shapes = [left.pop(path) for path in paths]
                name = "o" if spelling == "c_proj" and _ATTENTION.search(module) else role.name
                yield LinearGroup(name, paths, tuple(outputs for outputs, _ in shapes), shapes[0][1], role.split)
    yield from (LinearGroup("", (path,), (outputs,), inputs, "replicate") for path, (outputs, inputs) in left.items())


def _named(groups: list[LinearGroup], quantizable: list[LinearGroup]) -> list[LinearGroup]:
    """Give each group a name that is unique in the layer. It is part of the journal's file names."""

    def usual(group: LinearGroup) -> str:
        return "shared_" * ("share" in _module_of(group)) + group.name

    counts = Counter(map(usual, quantizable))
    return [
        replace(
            group,
            name=usual(group)
            if group.name and group in quantizable and counts[usual(group)] == 1
            else f"of-{group.linears[0].replace('.', '-')}",
        )
        for group in groups
    ]


def _split_joined(group: LinearGroup, config: dict[str, Any]) -> LinearGroup:
    """Return a group of one joined linear as a group of its parts."""
    (outputs, inputs), heads = group.shape, size_in(config, "num_attention_heads", "n_head") or 1
    if len(group.linears) > 1 or group.name not in ("qkv", "gate_up"):
        return group
    parts = {"gate_proj": outputs // 2, "up_proj": outputs // 2}
    if group.name == "qkv":
        kv_heads = size_in(config, "num_key_value_heads") or heads
        head_dim = size_in(config, "head_dim") or inputs // heads
        parts = {"q_proj": heads * head_dim, "k_proj": kv_heads * head_dim, "v_proj": kv_heads * head_dim}
    if (expected := sum(parts.values())) != outputs:
        raise Refusal(f"{group.linears[0]} has {outputs} outputs, but the config calls for {expected}.")
    paths = tuple(f"{_module_of(group)}.{name}" for name in parts)
    return replace(group, linears=paths, outputs=tuple(parts.values()), joined_as=group.linears[0])


def _reason_to_leave(
    group: LinearGroup, experts: Experts | None, matrices: dict[str, Shape], config: dict[str, Any]
) -> str | None:
    path, by_hint = group.linears[0], hints_of(config["model_type"]).left_alone
    if experts and path == experts.router:
        return "a router"
    if reason := next((reason for reason, pattern in _LEFT_ALONE.items() if re.search(pattern, path)), None):
        return reason
    # vLLM fuses all of Kimi's delta attention with its small gates.
    if f"{_module_of(group)}.f_a_proj" in matrices or (by_hint and re.match(by_hint, path)):
        return "unquantized in vLLM"
    return "a small gate" if min(group.shape) < _LEAST_WIDTH else None


def _attention(
    groups: list[LinearGroup], tensors: Mapping[str, TensorSpec], norms: dict[str, int], config: dict[str, Any]
) -> Attention | None:
    """Find the layer's attention over a KV cache. Linear attention has the same linears, and a convolution too."""
    recurrent = {path.partition(".")[0] for path in tensors if re.search(r"A_log|[qkv]_conv1d", path)}
    modules = (_module_of(group) for group in groups if group.name in ("qkv", "qkv_a"))
    module = next((m for m in modules if m.partition(".")[0] not in recurrent and not _CROSS_ATTENTION.search(m)), None)
    if not module:
        return None
    by_role = {group.name: group for group in groups if _module_of(group) == module}
    heads, out = size_in(config, "num_attention_heads", "n_head", "n_heads"), by_role.get("o")
    if "qkv_a" in by_role:
        heads = heads if "kv_b" in by_role and out and heads and not out.inputs % heads else 0
        return Attention(module, heads, heads, out.inputs // heads if out and heads else 0, is_latent=True)
    shapes, key, value = by_role["qkv"].shapes, f"{module}.k_proj", f"{module}.v_proj"
    if not out or key not in shapes:
        return Attention(module)
    width = shapes[key][0]
    stated = size_in(config, "head_dim"), heads and out.inputs // heads
    head_dim = next(
        (size for size in (norms.get(f"{module}.q_norm"), *stated) if size and size < out.inputs + (heads == 1)), 0
    )
    if not head_dim or out.inputs % head_dim or width % head_dim or out.inputs % width:
        return Attention(module)
    has_value = shapes.get(value) == shapes[key]
    return Attention(module, out.inputs // head_dim, width // head_dim, head_dim, key, value * has_value)


def _with_feeders(
    groups: list[LinearGroup], attention: Attention | None, experts: Experts | None, norms: dict[str, int]
) -> Iterator[LinearGroup]:
    """Yield the groups, each with the norm or linear that its name suggests as its feeder."""
    taken = set[str]()
    for group in groups:
        module, options = _module_of(group), list[str]()
        if group.name == "o" and attention and attention.path == module:
            options = [attention.value]
        elif group.name.endswith("down"):
            gated = (other for other in groups if other.name.endswith("gate_up") and _module_of(other) == module)
            options = [other.linears[1] for other in gated if other.outputs[1:] == (group.inputs,)]
        # The norm before a mixture's block also feeds its router.
        elif not (experts and is_within(module, experts.path.rpartition(".")[0])):
            beside = f"{module}." * (group.name == "q_b")
            paths = (beside + name for name in _NORMS_BEFORE.get(group.name, ()))
            options = [path for path in paths if norms.get(path) == group.inputs]
        fed_by = next((path for path in options[:1] if path not in taken), "")
        taken.add(fed_by)
        yield replace(group, fed_by=fed_by)


def _sharded(groups: list[LinearGroup], attention: Attention | None) -> Iterator[str]:
    """Yield the linears of the blocks that look as if TP can divide them: attention by heads, and MLPs by channels."""
    by_module = defaultdict[str, dict[str, LinearGroup]](dict)
    for group in groups:
        by_module[_module_of(group)][group.name.removeprefix("shared_")] = group
    for module, by_role in by_module.items():
        if attention and attention.heads and attention.path == module and "o" in by_role:
            by_heads = (by_role[name] for name in ("qkv", "q_b", "kv_b", "o") if name in by_role)
            yield from (path for group in by_heads for path in group.linears if "index" not in path)
        elif (up := by_role.get("gate_up") or by_role.get("up")) and (down := by_role.get("down")):
            yield from (*up.linears, *down.linears) if {*up.outputs} == {down.inputs} else ()


def _experts(tensors: Mapping[str, TensorSpec], config: dict[str, Any]) -> tuple[Experts | None, list[LinearGroup]]:
    """Find the layer's routed experts, stored singly or in stacks, and return them with their groups."""
    hints, singles = hints_of(config["model_type"]), defaultdict[int, dict[str, TensorSpec]](dict)
    for path, tensor in tensors.items():
        if (found := _SINGLE_EXPERT.fullmatch(path)) and len(tensor.shape) == 2:
            module, singles[int(found[2])][found[3]] = found[1], tensor
    if singles:
        count, stacks = max(singles) + 1, hints.stacks
        first = max(singles.values(), key=len)
        linears = next((names for names in _EXPERT_LINEARS if {*names} == first.keys()), ())
        if not linears:
            raise Refusal(f"the experts have the linears {', '.join(first):.200}, which is no known set.")
        (hidden, width), block = first[linears[-1]].shape, first[linears[-1]].fp8_block
    elif found_stacks := _stacks(tensors):
        stacks = hints.stacks or found_stacks
        down, is_gated = tensors[found_stacks.down], not found_stacks.up.endswith(".up_proj")
        module = re.sub(r"(experts\.)?\w+(\.weight)?$", "experts", found_stacks.down)
        count, block = down.shape[0], down.fp8_block
        hidden, width = down.shape[:0:-1] if stacks.is_transposed else down.shape[1:]
        linears = hints.expert_linears[not is_gated :]
    else:
        return None, []
    if count > MAX_EXPERTS:
        raise Refusal(f"there are {count} experts, and a layer may have {MAX_EXPERTS} at most.")
    parent = module.removesuffix("experts")
    routers = (f"{parent}{name}" for name in ("gate", "router", "router.layer", "router.proj"))
    router = next((path for path in routers if f"{path}.weight" in tensors), "")
    groups = []
    for expert in range(count):
        *ups, down_path = (f"{module}.{expert}.{name}" for name in linears)
        name = "gate_up" if len(ups) > 1 else "up"
        groups += [
            LinearGroup(f"expert{expert}_{name}", (*ups,), (width,) * len(ups), hidden, "column", "", 0, expert),
            LinearGroup(f"expert{expert}_down", (down_path,), (hidden,), width, "row", ups[-1], 0, expert),
        ]
    for path, shape in (item for group in groups for item in group.shapes.items()) if singles else ():
        if (tensor := tensors.get(f"{path}.weight")) is None or tensor.shape != shape:  # type: ignore[assignment]
            raise Refusal(f"the weight files lack a {path}.weight of the shape {list(shape)}, as other experts have.")
    groups = [replace(group, fp8_block=block) for group in groups] if block else groups
    return Experts(module, count, width, linears, router, stacks), groups


def _stacks(tensors: Mapping[str, TensorSpec]) -> Stacks | None:
    """Find the two tensors that stack the experts. Their shapes together show whether they are transposed."""
    for up_ending, down_ending in _STACKS:
        for up in (path for path in tensors if f".{path}".endswith(f".{up_ending}") and "attention" not in path):
            down = up.removesuffix(up_ending) + down_ending
            if down not in tensors or not len(tensors[up].shape) == len(tensors[down].shape) == 3:
                continue
            (count, rows, columns), parts = tensors[down].shape, 1 if up.endswith(".up_proj") else 2
            if tensors[up].shape == (count, parts * columns, rows):
                return Stacks(up, down)
            if tensors[up].shape == (count, columns, parts * rows):
                return Stacks(up, down, is_transposed=True)
            raise Refusal(f"{up} has the shape {list(tensors[up].shape)}, which does not fit that of {down}.")
    return None
