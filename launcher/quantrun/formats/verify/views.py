"""Views that map a checkpoint's tensors to the source's modules, however its format names and splits them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from quantrun.formats.verify.encoding import Declared, Encoding
from quantrun.formats.verify.files import Tensors
from quantrun.models.architecture import Architecture, parse_architecture
from quantrun.models.families import FAMILIES
from quantrun.quant.schemes import NumberFormat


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
        """Read one of the module's tensors as `Tensors.get` does. None if it is not stored."""
        name = self.tensor_name(part)
        return self.tensors.get(name, rows, axis) if name in self.tensors.stored else None

    def decode(self, rows: torch.Tensor) -> torch.Tensor:
        return self.encoding.decode(self.get, rows, self.shape[1])


class MatrixSlice(NamedTuple):
    """The rows and columns of one of the source's matrices that a module holds, from its row `first_row` on."""

    module: Module
    rows: range
    columns: range
    first_row: int = 0


@dataclass(frozen=True)
class View:
    """What one serving rank loads, by the source's module names. A Hugging Face style format has a single view."""

    tensors: Tensors
    layers: range
    matrices: dict[str, MatrixSlice]
    # The stored name and the width of each norm's weight.
    norms: dict[str, tuple[str, int]]
    # For each KV scale, the names under which it may be stored.
    cache_scales: list[tuple[str, ...]]
    # Names that a server reads if they are there.
    optional: frozenset[str] = frozenset()
    # The width of each norm's bias, by its stored name.
    norm_biases: dict[str, int] = field(default_factory=dict)
    cache_format: NumberFormat | None = None


def hub_style_view(tensors: Tensors, architecture: Architecture, declared: Declared) -> View:
    """Return the view of a whole model that is stored under the source's names."""
    family, layers = architecture.family, range(architecture.layers)
    table = (architecture.vocabulary, architecture.hidden)

    def encoding_of(name: str) -> Encoding:
        """Return a module's encoding. Other tools' ignore lists may give it the name that it has in transformers."""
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
    matrices = {module.name: MatrixSlice(module, range(module.shape[0]), range(module.shape[1])) for module in modules}

    def linear(layer: int, path: str) -> Module:
        name = family.module_name(layer, path)
        return Module(tensors, name, encoding_of(name), architecture.stored_shape(path), architecture.has_bias(path))

    for layer in layers:
        norms |= {family.module_name(layer, path): width for path, width in architecture.norm_widths().items()}
        for group in architecture.groups_of(layer):
            joined = linear(layer, group.joined_as) if group.joined_as else None
            for path, rows in architecture.joined_rows(group).items():
                module, first_row = (joined, rows.start) if joined else (linear(layer, path), 0)
                matrices[family.module_name(layer, path)] = MatrixSlice(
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


def architecture_of(hub_config: dict[str, Any], folder: Path) -> Architecture | None:
    """Parse a checkpoint's config into an architecture. Returns None for a family that quantrun does not know."""
    if hub_config.get("model_type") not in FAMILIES:
        return None
    return parse_architecture({**hub_config, "quantization_config": None}, folder / "config.json")
