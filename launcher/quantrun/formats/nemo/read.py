"""Reading a NeMo or Megatron-Bridge checkpoint as it is restored, with each weight as its quantizer rounds it."""

import io
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from quantrun.config.job import ModelSection
from quantrun.errors import QuantrunError, first_line
from quantrun.formats.nemo import names
from quantrun.formats.nemo.chunks import read_object, read_part, read_rows
from quantrun.formats.nemo.index import load_inert, read_index
from quantrun.formats.nemo.quantizers import SCALE_BITS
from quantrun.formats.nemo.tensors import ChunkedTensor, TensorFinder, model_tensors
from quantrun.formats.sources import find_model
from quantrun.formats.verify.encoding import FLOATS, Declared, Encoding, Get, TensorRule
from quantrun.formats.verify.files import Findings, Tensors, Unreadable
from quantrun.formats.verify.views import Module, View, hub_style_view
from quantrun.models.architecture import Architecture
from quantrun.models.headers import StoredTensor
from quantrun.models.source import ModelConfig
from quantrun.quant.grid import fit_grid, nearest_codes, rounded_activations, tensor_scale
from quantrun.quant.schemes import KV_CACHE_FORMATS, NumberFormat
from quantrun.quant.tensors import Grid


def open_nemo(folder: Path, findings: Findings) -> tuple[ModelConfig, View]:
    """Open a NeMo or Megatron-Bridge checkpoint for verification, and note in `findings` what is wrong with it."""
    try:
        model = find_model(ModelSection(source=str(folder.absolute()), offline=True))
        assert model.index
        finder, architecture = TensorFinder(model.index), model.architecture
        stored: dict[str, StoredTensor] = {**model_tensors(finder, architecture, model.config)}
        encodings: dict[str, Encoding] = {}
        for layer in range(architecture.layers):
            encodings |= _read_quantizers(finder, architecture, layer, stored, findings)
        second = TensorFinder(read_index(folder / "megatron")) if (folder / "megatron").exists() else None
        if second:
            _check_second_index(second, finder, findings)
        # NeMo 2.7 takes the cache's format from the model's state, so only megatron/ has it by module.
        cache = _cache_format(second or finder)
    except QuantrunError as error:
        raise Unreadable("the checkpoint", f"cannot be restored: {str(error).rstrip('.')}") from None
    for key in finder.unused():
        if "_quantizer." not in key:
            findings.fault(key, "is stored, but the config gives it no place in the model")
    # NeMo's megatron-core reads the state only from common.pt. Later releases may keep it within the index.
    state = model.index.folder / "modelopt_state" / ("common.pt" if model.nemo_context else "metadata.json")
    if encodings and not state.exists():
        findings.fault(str(state.relative_to(folder.absolute())), "is missing, so no quantizer would be restored")
    declared = Declared(
        lambda module: encodings.get(module, Encoding()), (("k_amax",), ("v_amax",)) if cache else (), cache
    )
    view = hub_style_view(_Chunks(stored), architecture, declared)
    matrices = {name: held._replace(module=_Module(**vars(held.module))) for name, held in view.matrices.items()}
    return model, replace(view, matrices=matrices)


class _Chunks(Tensors):
    def chunked(self, name: str) -> ChunkedTensor:
        stored = self.stored[name]
        assert isinstance(stored, ChunkedTensor)
        return stored

    def get(self, name: str, rows: torch.Tensor | None = None, axis: int = 0) -> torch.Tensor:
        assert axis == 0
        return read_part(self.chunked(name)) if rows is None else read_rows(self.chunked(name), rows)


class _Rounded(Encoding):
    """A linear that is stored in floats, and that its quantizer rounds in each forward pass."""

    is_fake_quantized = True

    def parts(self, outputs: int, inputs: int) -> dict[str, TensorRule]:
        assert self.weights
        blocks = self.weights.scale_shape(outputs, inputs)
        return super().parts(outputs, inputs) | {
            "amax": TensorRule(FLOATS, ((1,), blocks), optional=True),
            "pre_quant_scale": TensorRule(FLOATS, ((inputs,),), optional=True),
            "input_amax": TensorRule(FLOATS, ((1,),), optional=True),
        }

    def input_scale(self, get: Get) -> float | None:
        amax = get("input_amax")
        return None if amax is None or self.inputs is None else float(tensor_scale(amax, self.inputs, torch.float32))


@dataclass(frozen=True)
class _Module(Module):
    tensors: _Chunks

    def decode(self, rows: torch.Tensor) -> torch.Tensor:
        weight, weights = (
            read_rows(self.tensors.chunked(self.tensor_name("weight")), rows).float(),
            self.encoding.weights,
        )
        if weights is None:
            return weight
        amax = self.get("amax")
        if amax is not None and weights.scale_format == "e4m3":
            return rounded_activations(weights, float(tensor_scale(amax, weights, torch.float32)))(weight)
        # Without an amax, scales follow from the weights. A few rows do not show a scale that spans other rows too.
        if amax is None:
            if weights.granularity in ("tensor", "block"):
                return weight
            grid = fit_grid(weight, weights, torch.float32)
        else:
            side = (weights.group_size or 1) if weights.granularity == "block" else 1
            amax_of_rows = amax.view(1, 1) if weights.granularity == "tensor" else amax[rows // side]
            grid = Grid(scale=amax_of_rows.float() / weights.code_range[1])
        return grid.values(nearest_codes(weight, grid, weights))


def _check_second_index(second: TensorFinder, first: TensorFinder, findings: Findings) -> None:
    def spans(finder: TensorFinder) -> set[tuple[str, int, int]]:
        chunks = (chunk for tensor in finder.index.tensors.values() for chunk in tensor.chunks)
        return {(chunk.span.file.name, chunk.span.offset, chunk.span.length) for chunk in chunks}

    if spans(second) != spans(first):
        findings.fault("megatron/.metadata", "does not list the tensors that weights/.metadata does")


def _quantizer_states(finder: TensorFinder, key: str, state_id: str) -> dict[str, Any]:
    """Return the states of a module's enabled quantizers, by name.

    `state_id` ends Megatron's key for the state: an expert's number and the number of experts, or else `0_1`.
    """
    span = finder.index.objects.get(f"{key}._extra_state/shard_{state_id}")
    if span is None:
        return {}
    try:
        (tensor,) = torch.load(io.BytesIO(read_object(span)), map_location="cpu", weights_only=True)
        if not isinstance(tensor, torch.Tensor) or not tensor.numel():
            return {}
        content = tensor.numpy().tobytes()
        is_archive = content.startswith(b"PK")
        state = (
            torch.load(io.BytesIO(content), "cpu", weights_only=True) if is_archive else load_inert(io.BytesIO(content))
        )
        return {
            name: quantizer
            for name, quantizer in state.get("modelopt_quantizer_state", {}).items()
            if not quantizer["_disabled"]
        }
    except Exception as error:  # A malformed pickle can raise nearly anything.
        raise Unreadable(f"{key}._extra_state", f"cannot be read: {first_line(error):.200}") from None


def _number_format(state: dict[str, Any]) -> NumberFormat:
    bits, blocks = state["_num_bits"], state.get("_block_sizes") or {}
    scales: Any = next((name for name, known in SCALE_BITS.items() if known == blocks.get("scale_bits")), "model")
    kind: Any = "int" if isinstance(bits, int) else "float"
    granularity: Any = (
        "block" if -2 in blocks else "group" if blocks else "tensor" if state["_axis"] is None else "channel"
    )
    width = bits if kind == "int" else sum(bits) + 1
    return NumberFormat(kind, width, granularity, blocks.get(-1), scale_format=scales, is_e3m2=bits == (3, 2))


def _cache_format(finder: TensorFinder) -> NumberFormat | None:
    if not finder.shape(f"{names.ATTENTION_CORE}.k_bmm_quantizer._amax", 0):
        return None
    state = _quantizer_states(finder, finder.key(names.ATTENTION_CORE, 0), "0_1").get("k_bmm_quantizer")
    return _number_format(state) if state else KV_CACHE_FORMATS["fp8"]


def _read_quantizers(
    finder: TensorFinder, architecture: Architecture, layer: int, stored: dict[str, StoredTensor], findings: Findings
) -> dict[str, Encoding]:
    """Return the encodings of a layer's quantized linears, and add its amaxes and smoothing scales to `stored`.

    Each linear gets its rows of the fused weight's amax.
    """

    def take(path: str, shape: tuple[int, ...], length: int, rows: names.Rows, expert: int | None) -> ChunkedTensor:
        if expert is None:
            return finder.take(path, layer, shape, length, rows)
        return finder.take(path, layer, (architecture.experts, *shape), length, rows, (expert,))

    def checked(path: str, shape: tuple[int, ...], expert: int | None = None) -> None:
        amax = read_part(take(path, shape, shape[0], names.Rows(), expert))
        if not amax.isfinite().all() or amax.min() < 0 or amax.max() == 0:
            findings.fault(finder.key(path, layer), "must be finite and positive")

    for kind in "kv":
        if finder.shape(path := f"{names.ATTENTION_CORE}.{kind}_bmm_quantizer._amax", layer):
            checked(path, (1,))
            name = architecture.module_name(layer, f"{architecture.attention(layer).path}.{kind}_amax")
            stored[name] = take(path, (1,), 1, names.Rows(), None)
    encodings: dict[str, Encoding] = {}
    for group in architecture.by_layer[layer].groups:
        linear, (outputs, inputs) = names.LINEARS[group.kind], group.shape
        expert, numbered = group.expert, names.numbered_linear(group)
        if any(finder.shape(f"{numbered}.{part}", layer) for part in ("weight", "weight_w")):
            linear, expert = numbered, None
        modules = {path: architecture.module_name(layer, path) for path in group.linears}
        state_id = "0_1" if expert is None else f"{expert}_{architecture.experts}"
        states = _quantizer_states(finder, finder.key(linear, layer), state_id)
        of_inputs = _number_format(states["input_quantizer"]) if "input_quantizer" in states else None
        for name, state in states.items():
            number_format, buffers = _number_format(state), state["_pytorch_state_metadata"]["buffers"]
            is_weights = name in ("weight_quantizer", "weight_quantizer.0")
            encodings |= (
                dict.fromkeys(modules.values(), _Rounded(number_format, inputs=of_inputs)) if is_weights else {}
            )
            if "_amax" not in buffers:
                continue
            is_single, key = number_format.has_tensor_scale or not is_weights, f"{linear}.{name}._amax"
            checked(key, shape := (1,) if is_single else number_format.scale_shape(outputs, inputs), expert)
            rows = {path: max(1, group.shapes[path][0] * shape[0] // outputs) for path in modules}
            # The amaxes of the gate and the up projection lie in the order of the TP ranks that saved them.
            saved_tp = math.prod(shape) // math.prod(buffers["_amax"]["shape"])
            turns = saved_tp if names.is_gated(group.name) else names.turns_of(group, architecture)
            placed = dict.fromkeys(rows, names.Rows()) if is_single else names.interleaved(rows, turns)
            for path, module in modules.items() if is_weights or name == "input_quantizer" else ():
                part = "amax" if is_weights else "input_amax"
                stored[f"{module}.{part}"] = take(key, shape, rows[path], placed[path], expert)
        if finder.shape(key := f"{linear}.input_quantizer._pre_quant_scale", layer):
            smoothing = take(key, (inputs,), inputs, names.Rows(), expert)
            stored |= {f"{module}.pre_quant_scale": smoothing for module in modules.values()}
    return encodings
