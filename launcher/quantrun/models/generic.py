"""The generic path: the layers and linears of a model that has no family record, as its file headers show them.

Names and shapes only suggest what a tensor is. `forward/generic_trial.py` checks the result against the model's code.
"""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from quantrun.errors import Refusal
from quantrun.models.architecture import Architecture, check_not_quantized
from quantrun.models.families import ENCODERS, FAMILIES, Family, LinearGroup, Parts
from quantrun.models.headers import StoredTensor

# Endings of the transformers classes that choose among tokens or positions.
_WITH_CLASSES = ("MaskedLM", "PreTraining", "QuestionAnswering", "ConditionalGeneration", "MarianMTModel")
_IN_LAYER = re.compile(r"((?:[A-Za-z_]\w*\.)*[A-Za-z_]\w*)\.(0|[1-9]\d{0,3})\.((?:\w+\.)+)weight", re.ASCII)
_DECODER_CLASS = re.compile(r"\w+(ForCausalLM|LMHeadModel)")
_WIDTH_KEYS = ("hidden_size", "n_embd", "d_model", "n_embed", "dim")
# Linears of one module that servers fuse.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q_lin", "k_lin", "v_lin"),
    ("wq", "wk", "wv"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("c_fc_0", "c_fc_1"),
)
# Old releases store causal masks. transformers' classes compute them instead; a repository's code may want them.
_CAUSAL_MASKS = (".attn.bias", ".attention.bias", ".masked_bias")

Shapes = dict[str, tuple[int, int]]


@dataclass(frozen=True)
class GenericArchitecture(Architecture):
    """An architecture that is inferred from file headers, with the shapes of each layer's linears.

    It counts as having one attention head. All that is not a linear of a layer is among `other_parameters`.
    """

    linears: tuple[Shapes, ...] = field(default=(), hash=False)

    @cached_property
    def _shapes(self) -> Shapes:
        return {path: shape for layer in self.linears for path, shape in layer.items()}

    @property
    def largest_layer(self) -> int:
        return max(range(self.layers), key=lambda layer: sum(map(math.prod, self.linears[layer].values())))

    def groups_of(self, layer: int) -> list[LinearGroup]:
        """Return the layer's fused groups, in no particular order."""
        return [group for group in self.family.groups if group.linears[0] in self.linears[layer]]

    def tables(self) -> Shapes:
        return {}

    def norm_widths(self) -> dict[str, int]:
        return {}

    def final_norms(self) -> dict[str, int]:
        return {}


def is_generic(config: dict[str, Any]) -> bool:
    """Whether the model type has no family record."""
    return str(config.get("model_type")) not in FAMILIES


def _kind(config: dict[str, Any]) -> Any:
    if config.get("is_encoder_decoder"):
        return "encoder_decoder"
    return "encoder" if config.get("model_type") in ENCODERS and not config.get("is_decoder") else "decoder"


def has_classes(config: dict[str, Any], family: Family) -> bool:
    """Whether the model's output is a choice among several, unlike an embedding, a regression or separate labels."""
    if family.kind == "decoder" or family.architecture.endswith(_WITH_CLASSES):
        return True
    labels = len(config["id2label"]) if isinstance(config.get("id2label"), dict) else config.get("num_labels", 2)
    is_single = config.get("problem_type") in (None, "single_label_classification") and labels != 1
    return is_single and family.architecture.endswith(("Classification", "NextSentencePrediction"))


def generic_refusal(model_type: str, reason: str) -> Refusal:
    """Make the refusal of a model on the generic path. `reason` follows a colon, and ends with a full stop."""
    return Refusal(f"the model type {model_type!r:.60} has no family record, and the generic path refuses it: {reason}")


def check_generic_config(config: dict[str, Any], path: Path) -> None:
    """Refuse a model that the generic path cannot take, as far as its config shows."""
    model_type, classes = config.get("model_type"), config.get("architectures")
    check_not_quantized(config, path)
    if not isinstance(model_type, str) or not re.fullmatch(r"[\w.-]{1,60}", model_type):
        raise Refusal(f"{path}: 'model_type' must be the name of a model type, not {model_type!r:.60}.")
    has_custom_class = isinstance(config.get("auto_map"), dict) and "AutoModelForCausalLM" in config["auto_map"]
    is_decoder = (
        not classes or has_custom_class or (isinstance(classes, list) and _DECODER_CLASS.fullmatch(str(classes[0])))
    )
    families = f"Families: {', '.join(FAMILIES)}. Encoders: {', '.join(ENCODERS)}."
    if config.get("add_cross_attention"):
        raise generic_refusal(model_type, f"it attends to an encoder that it lacks. {families}")
    if "vision_config" in config or "audio_config" in config:
        raise generic_refusal(model_type, f"it takes more than text. {families}")
    if not is_decoder and _kind(config) == "decoder":
        raise generic_refusal(model_type, f"{classes!r:.80} is no causal language model. {families}")


def generic_architecture(config: dict[str, Any], tensors: dict[str, StoredTensor]) -> GenericArchitecture:
    """Infer a model's layers, linears and fused groups from the names and shapes of its tensors."""
    model_type = config["model_type"]
    if expert := next((name for name in tensors if re.search(r"expert|\.moe\.|_moe\.", name)), None):
        raise generic_refusal(model_type, f"it has experts, as {expert:.200} shows.")
    lists = _layers(model_type, tensors, 2 if _kind(config) == "encoder_decoder" else 1)
    linears = tuple(layer for stack in lists.values() for layer in stack)
    root, _, layers = next(iter(lists)).rpartition(".")
    names = [f"{prefix}.{index}" for prefix, stack in lists.items() for index in range(len(stack))]
    declared = config.get("architectures")
    family = Family(
        model_type,
        str(declared[0]) if isinstance(declared, list) and declared else "",
        is_generic=True,
        kind=_kind(config),
        layer_names=tuple(names) if len(lists) > 1 else (),
        groups=_groups(model_type, linears),
        stale=() if "auto_map" in config else _CAUSAL_MASKS,
        root=root.rpartition(".")[0] if len(lists) > 1 else root,
        parts=Parts(layers, "", ""),
    )
    inputs = Counter(shape[1] for layer in linears for shape in layer.values())
    stated = (config[key] for key in _WIDTH_KEYS if type(config.get(key)) is int and config[key] > 0)
    hidden = next(stated, inputs.most_common(1)[0][0])
    kept = (tensor.shape for name, tensor in tensors.items() if not name.endswith(family.stale))
    return GenericArchitecture(
        family,
        layers=len(linears),
        hidden=hidden,
        intermediate=max(inputs),
        heads=1,
        kv_heads=1,
        head_dim=hidden,
        vocabulary=0,
        max_positions=None,
        tied=False,
        other_parameters=sum(map(math.prod, kept)) - sum(math.prod(s) for layer in linears for s in layer.values()),
        linears=linears,
    )


def _layers(model_type: str, tensors: dict[str, StoredTensor], count: int) -> dict[str, list[Shapes]]:
    """Find the `count` numbered lists of modules that hold the most weights, with an encoder's first.

    Returns the shapes of each module's matrices, by the list's name.
    """
    lists = defaultdict[str, dict[int, Shapes]](dict)
    for name, tensor in sorted(tensors.items()):
        if len(tensor.shape) == 2 and all(tensor.shape) and (found := _IN_LAYER.fullmatch(name)):
            path = found[3].rstrip(".")
            if not re.search("norm|relative_attention_bias", path.rpartition(".")[2]):
                lists[found[1]].setdefault(int(found[2]), {})[path] = (tensor.shape[0], tensor.shape[1])
    if len(lists) < count:
        raise generic_refusal(model_type, "its weight files hold no numbered layers with linears.")
    by_size = sorted(
        lists, key=lambda prefix: -sum(math.prod(s) for layer in lists[prefix].values() for s in layer.values())
    )
    chosen = sorted(by_size[:count], key=lambda prefix: "encoder" not in prefix)
    if len({prefix.rpartition(".")[2] for prefix in chosen}) > 1:
        raise generic_refusal(model_type, f"its lists of layers, {' and '.join(chosen)}, are not named alike.")
    for prefix in chosen:
        if missing := sorted(set(range(max(lists[prefix]))) - lists[prefix].keys()):
            raise generic_refusal(model_type, f"its weight files hold no linear of {prefix}.{missing[0]}.")
    return {prefix: [layer for _, layer in sorted(lists[prefix].items())] for prefix in chosen}


def _groups(model_type: str, layers: tuple[Shapes, ...]) -> tuple[LinearGroup, ...]:
    """Return the fused groups of all layers. Refuses a linear whose shape or group differs between layers."""
    shapes, groups = Shapes(), dict[str, tuple[str, ...]]()
    for layer in layers:
        for path, shape in layer.items():
            members = _fused_with(path, layer)
            if shapes.setdefault(path, shape) != shape or groups.setdefault(path, members) != members:
                raise generic_refusal(model_type, f"its layers differ in {path} or in the linears beside it.")
    # A group's name is part of file names. "of-" keeps it apart from the names that have a meaning in family records.
    return tuple(
        LinearGroup(f"of-{members[0].replace('.', '-')}", members, "column", "")
        for members in dict.fromkeys(groups.values())
    )


def _fused_with(path: str, layer: Shapes) -> tuple[str, ...]:
    """Return the linears of the layer that a server fuses with the one at `path`, itself included."""
    name = path.rpartition(".")[2]
    neighbours = (path.removesuffix(name) + other for names in _FUSED if name in names for other in names)
    return tuple(other for other in neighbours if other in layer and layer[other][1] == layer[path][1]) or (path,)
