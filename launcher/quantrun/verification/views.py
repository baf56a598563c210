"""A checkpoint as the parts of a model that its config calls for, whatever the format names and however it splits."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantrun.families import FAMILIES
from quantrun.planning.layout import tp_problem
from quantrun.schemes import NumberFormat
from quantrun.sources.architecture import Architecture, parse_architecture
from quantrun.trtllm_names import TRTLLM_DECODERS, TRTLLM_LINEARS, TRTLLM_NORMS, TRTLLM_PARTS
from quantrun.verification.declared import Declared, nvidia_cache_format, nvidia_encodings
from quantrun.verification.encodings import Encoding
from quantrun.verification.files import Tensors, open_files
from quantrun.verification.findings import Unreadable


@dataclass(frozen=True)
class Module:
    """A linear or an embedding, as it is stored."""

    tensors: Tensors
    name: str
    encoding: Encoding
    shape: tuple[int, int]
    has_bias: bool = False
    # Where the format's names for parts differ from the encoding's.
    renamed: dict[str, str] = field(default_factory=dict)

    def tensor_name(self, part: str) -> str:
        return f"{self.name}.{(self.renamed or self.encoding.renamed).get(part, part)}"

    def subject(self, part: str) -> str:
        return self.tensors.subject(self.tensor_name(part))

    def get(self, part: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor | None:
        name = self.tensor_name(part)
        return self.tensors.get(name, rows, axis) if name in self.tensors.stored else None

    def decode(self, rows: torch.Tensor) -> torch.Tensor:
        return self.encoding.decode(self.get, rows, self.shape[1])


class Held(NamedTuple):
    """Which rows and columns of one of the source's matrices a module holds, and from which of its own rows on."""

    module: Module
    rows: range
    columns: range
    first_row: int = 0


@dataclass(frozen=True)
class View:
    """What one serving rank loads, by the source's module names. In Hugging Face style formats, the whole model."""

    tensors: Tensors
    layers: range
    matrices: dict[str, Held]
    # The stored name and the width of each norm's weight.
    norms: dict[str, tuple[str, int]]
    # For each KV scale, the names under which it may be stored.
    cache_scales: list[tuple[str, ...]]
    # Names that a server reads if they are there.
    optional: frozenset[str] = frozenset()
    # By their names, with their widths.
    norm_biases: dict[str, int] = field(default_factory=dict)
    cache_format: NumberFormat | None = None


def hub_style_view(tensors: Tensors, architecture: Architecture, declared: Declared) -> View:
    family, layers = architecture.family, range(architecture.layers)
    table = (architecture.vocabulary, architecture.hidden)

    def encoding_of(name: str) -> Encoding:
        """Other tools name it as transformers' module."""
        encoding = declared.encoding(name)
        return declared.encoding(family.in_model(name)) if encoding.weights and family.renamed else encoding

    modules = [Module(tensors, name, Encoding(), shape) for name, shape in architecture.tables().items()]
    # A tied head may be stored too, and one that the config quantizes must be.
    head = Module(tensors, family.head, encoding_of(family.head), table)
    is_stored = not architecture.tied or head.encoding.weights or head.tensor_name("weight") in tensors.stored
    if is_stored and not family.is_generic:
        modules.append(head)
    modules += [Module(tensors, name, Encoding(), (architecture.experts, table[1])) for name in architecture.routers()]
    norms = architecture.final_norms()
    matrices = {module.name: Held(module, range(module.shape[0]), range(module.shape[1])) for module in modules}

    def linear(layer: int, path: str) -> Module:
        name = family.module_name(layer, path)
        return Module(tensors, name, encoding_of(name), architecture.stored_shape(path), architecture.has_bias(path))

    for layer in layers:
        norms |= {family.module_name(layer, path): width for path, width in architecture.norm_widths().items()}
        for group in architecture.groups_of(layer):
            joined = linear(layer, group.joined_as) if group.joined_as else None
            for path, rows in architecture.joined_rows(group).items():
                module, first_row = (joined, rows.start) if joined else (linear(layer, path), 0)
                matrices[family.module_name(layer, path)] = Held(
                    module, range(len(rows)), range(module.shape[1]), first_row
                )
    return View(
        tensors,
        layers,
        matrices,
        {name: (f"{name}.weight", width) for name, width in norms.items()},
        [
            tuple(family.module_name(layer, f"{family.cache_owner}.{path}") for path in paths)
            for layer in layers
            for paths in declared.cache_scales
        ],
        norm_biases={f"{name}.bias": width for name, width in norms.items() if family.norms_have_bias},
        cache_format=declared.cache_format,
    )


def trtllm_as_hub_config(config: dict[str, Any]) -> dict[str, Any]:
    """The model that TensorRT-LLM would build, with its defaults, in the words of a Hugging Face config."""
    by_class = {family.architecture: name for name, family in FAMILIES.items()}
    family = by_class.get(config["architecture"], config["architecture"])
    return {
        **config,
        "model_type": family,
        "head_dim": config.get("head_size"),
        "attention_bias": config.get("attn_bias", TRTLLM_DECODERS.get(family) == "qwen"),
        "rope_theta": config.get("rotary_base"),
        "rope_scaling": config.get("rotary_scaling"),
        "rms_norm_eps": config.get("norm_epsilon", 1e-5),
        "max_position_embeddings": config.get("max_position_embeddings") or 1,
    }


def open_ranks(folder: Path, config: dict[str, Any]) -> list[Tensors]:
    mapping = config.get("mapping") or {}
    ranks = mapping.get("tp_size", 1) * mapping.get("pp_size", 1)
    if mapping.get("world_size", 1) != ranks or (folder / f"rank{ranks}.safetensors").exists():
        raise Unreadable("config.json", "has a mapping that does not fit the rank files")
    return [open_files([file], file.name) for file in (folder / f"rank{rank}.safetensors" for rank in range(ranks))]


def trtllm_views(ranks: list[Tensors], config: dict[str, Any], architecture: Architecture) -> list[View]:
    tp = (config.get("mapping") or {}).get("tp_size", 1)
    pp, family = len(ranks) // tp, architecture.family
    if problem := tp_problem(tp, architecture):
        raise Unreadable("config.json", f"has a tp_size that {problem}")
    if architecture.layers % pp:
        raise Unreadable("config.json", f"has a pp_size that does not divide its {architecture.layers} layers")
    quantization = config.get("quantization") or {}
    encoding, depth = nvidia_encodings(quantization, for_engine=True), architecture.layers // pp

    def view(tensors: Tensors, stage: int, rank: int) -> View:
        def table(name: str, own: Encoding, is_split: bool) -> Held:
            share = -(-architecture.vocabulary // (tp if is_split else 1))
            module = Module(tensors, name, own, (share, architecture.hidden), renamed=TRTLLM_PARTS)
            return Held(
                module, range(architecture.vocabulary)[rank * share * is_split :][:share], range(module.shape[1])
            )

        layers = range(stage * depth, (stage + 1) * depth)
        matrices, norms, caches = {}, {}, []
        if stage == 0:
            is_split = bool(config.get("use_parallel_embedding"))
            matrices[family.embedding] = table("transformer.vocab_embedding", Encoding(), is_split)
        if stage == pp - 1:
            norms[family.final_norm] = "transformer.ln_f.weight", architecture.hidden
            if not config.get("share_embedding_table"):
                matrices[family.head] = table("lm_head", encoding("lm_head"), is_split=True)
        for local, layer in enumerate(layers):
            prefix = f"transformer.layers.{local}."
            for path, width in architecture.norm_widths().items():
                norms[family.module_name(layer, path)] = f"{prefix}{TRTLLM_NORMS[path]}.weight", width
            for name, paths in TRTLLM_LINEARS.items():
                slices = [architecture.rank_slice(path, tp, rank) for path in paths]
                shape = sum(len(rows) for rows, _ in slices), len(slices[0][1])
                has_bias = paths[0] in architecture.biased
                module = Module(tensors, prefix + name, encoding(prefix + name), shape, has_bias, TRTLLM_PARTS)
                first_row = 0
                for path, (rows, columns) in zip(paths, slices, strict=True):
                    matrices[family.module_name(layer, path)] = Held(module, rows, columns, first_row)
                    first_row += len(rows)
            if nvidia_cache_format(quantization):
                caches.append(f"{prefix}attention.kv_cache_scaling_factor")
        separate = frozenset(name.replace(".kv_cache", f".{kind}_cache") for name in caches for kind in "kv")
        return View(
            tensors,
            layers,
            matrices,
            norms,
            [(name,) for name in caches],
            separate,
            cache_format=nvidia_cache_format(quantization),
        )

    return [view(tensors, *divmod(number, tp)) for number, tensors in enumerate(ranks)]


def architecture_of(hub_config: dict[str, Any], folder: Path) -> Architecture | None:
    """None for a family that quantrun does not know."""
    if hub_config.get("model_type") not in FAMILIES:
        return None
    return parse_architecture({**hub_config, "quantization_config": None}, folder / "config.json")
