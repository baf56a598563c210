"""Checks that need no source: the config against the tensors, and the scales."""

import math
import re
from collections.abc import Container
from functools import partial

import torch

from quantrun.formats.verify.encoding import FLOATS, TensorRule
from quantrun.formats.verify.files import Findings, Tensors
from quantrun.formats.verify.views import Module, View
from quantrun.models.architecture import Architecture
from quantrun.models.hints import PLAIN_TYPES
from quantrun.models.weights import all_finite

_SCALE_NAME = re.compile(r"(scales?|scale_2|scaling_factor(_2)?)$")
_SCALES_AT_ONCE = 64
# Tools that skip calibration write a scale of 1, which in NVFP4 covers this much.
_UNCALIBRATED_RANGE = 2700.0
# Far beyond the largest activations that have been seen in trained models.
_LARGEST_ACTIVATION = 1e7
# NVFP4's global scale may be set to cover this many times a usual input, as its block scales span nearly as much.
_MOST_HEADROOM = 4e4


def check_scales(tensors: Tensors, source_names: Container[str], findings: Findings) -> None:
    """Check that scales are finite, and that single-value scales are positive. `source_names` are skipped.

    Block scales may be zero or negative: some tools write such, with codes to match.
    """
    names = [name for name in tensors.stored if _SCALE_NAME.search(name) and name not in source_names]
    runs = [names[start : start + _SCALES_AT_ONCE] for start in range(0, len(names), _SCALES_AT_ONCE)]
    findings.check_each(runs, list(map(len, runs)), partial(_check_these_scales, tensors))


def _check_these_scales(tensors: Tensors, names: list[str], findings: Findings) -> None:
    for name in names:
        scale = tensors.get(name)
        if scale.dtype == torch.float8_e4m3fn:
            is_finite = (scale.view(torch.uint8) & 127).max() < 127
        else:
            is_finite = scale.max() < 255 if scale.dtype == torch.uint8 else all_finite(scale)
        if not is_finite:
            findings.fault(tensors.subject(name), "holds NaN or infinite values")
        elif scale.numel() == 1 and scale.float() <= 0:
            findings.fault(tensors.subject(name), f"is {float(scale):g}, and a scale must be positive")


def check_tensors(view: View, findings: Findings) -> set[str]:
    """Check the stored names, dtypes and shapes against the config. Returns the names that it has no place for."""
    tensors, explained = view.tensors, set()
    expected: dict[str, TensorRule] = {}
    for module in {held.module.name: held.module for held in view.matrices.values()}.values():
        if _is_stored_as_declared(module, findings):
            parts = module.encoding.parts(*module.shape)
            parts |= {"bias": TensorRule(FLOATS, (module.shape[:1],))} if module.has_bias else {}
            expected |= {module.tensor_name(name): part for name, part in parts.items()}
        else:
            explained |= {name for name in tensors.stored if name.startswith(f"{module.name}.")}
    expected |= {
        name: TensorRule(FLOATS, ((width,),)) for name, width in (*view.norms.values(), *view.norm_biases.items())
    }
    for names in (names for of_layer in view.cache_scales.values() for names in of_layer):
        expected[next((name for name in names if name in tensors.stored), names[0])] = TensorRule(FLOATS, ((), (1,)))
    for name, part in expected.items():
        if (stored := tensors.stored.get(name)) is None:
            if not part.optional:
                findings.fault(tensors.subject(name), "is missing")
        elif stored.dtype not in part.dtypes:
            findings.fault(tensors.subject(name), f"is {stored.dtype}, but the config calls for {part.dtypes[0]}")
        elif stored.shape not in part.shapes:
            shapes = list(stored.shape), list(part.shapes[0])
            findings.fault(tensors.subject(name), "has the shape {}, but the config calls for {}".format(*shapes))
    # transformers rebuilds RoPE's frequencies, and servers ignore them.
    return {
        name for name in tensors.stored.keys() - expected.keys() - explained - view.optional if "rotary_emb" not in name
    }


def _is_stored_as_declared(module: Module, findings: Findings) -> bool:
    """Whether the config and the tensors agree on whether the module is quantized. Reports a fault if not."""
    stored, subject = module.tensors.stored, module.tensors.subject(module.name)
    is_quantized = module.is_stored_quantized
    weight = stored.get(module.tensor_name("weight"))
    if module.encoding.is_fake_quantized:
        return True
    if is_quantized and not module.encoding.weights:
        findings.fault(subject, "is stored quantized, but the config's ignore list or targets leave it out")
    elif module.encoding.weights and not is_quantized and weight and weight.dtype in FLOATS:
        findings.fault(subject, "is stored unquantized, but the config's ignore list does not name it")
    else:
        return True
    return False


def check_groups(view: View, architecture: Architecture, findings: Findings) -> None:
    """Check each fused group's input scales and layout vectors, and what a server assumes when it fuses them.

    The tensors must have passed `check_tensors`.
    """

    def check_layer(layer: int, found: Findings) -> None:
        for group in architecture.by_layer[layer].groups:
            modules = [view.matrices[architecture.module_name(layer, path)].module for path in group.linears]
            # The output of a norm with a bias is not bounded by its weight. In other types, the name may mislead.
            is_bounded = not view.norm_biases and architecture.model_type in PLAIN_TYPES
            norm = view.norms.get(architecture.module_name(layer, group.fed_by)) if is_bounded else None
            for module in modules:
                _check_input_scale(module, view.tensors.get(norm[0]).float().abs() + 1 if norm else None, found)
                _check_layout_vectors(module, found)
                if module is not modules[0]:
                    _check_fused(modules[0], module, found)

    findings.check_each(view.layers, [len(architecture.by_layer[layer].groups) for layer in view.layers], check_layer)


def _check_fused(first: Module, module: Module, findings: Findings) -> None:
    if module.encoding != first.encoding:
        findings.fault(
            module.tensors.subject(module.name), f"has another scheme than {first.name}, and servers fuse them"
        )
        return
    for part, is_fatal in module.encoding.shared_parts().items():
        value, first_value = module.get(part), first.get(part)
        if value is None or first_value is None or torch.equal(value.float(), first_value.float()):
            continue
        difference = f"differs from {first.tensor_name(part)}, and servers keep one for both"
        if is_fatal:
            findings.fault(module.subject(part), difference)
        else:
            findings.warnings.append(f"{module.subject(part)} {difference}, at some loss of accuracy.")


def _check_input_scale(module: Module, norm: torch.Tensor | None, findings: Findings) -> None:
    """Report an input scale that is far too large, as when it is stored as its reciprocal.

    The bound comes from the weight of the `norm` before the linear, if any: its output cannot exceed √width times that.
    The caller adds 1 to the weight, as some norms do.
    """
    if (found := module.encoding.input_range(module.get)) is None:
        return
    (part, covered), limit = found, _LARGEST_ACTIVATION
    if norm is not None:
        factor = module.get("pre_quant_scale")
        gain = (norm.float() if factor is None else norm.float() * factor).abs().max()
        limit = max(_UNCALIBRATED_RANGE, 4 * math.sqrt(len(norm)) * float(gain))
        if (inputs := module.encoding.inputs) and inputs.bits == 4:
            limit = max(limit, _MOST_HEADROOM * float(norm.square().mean().sqrt()))
    if covered > limit:
        findings.fault(module.subject(part), f"is made for inputs of up to {covered:.3g}, which this linear never gets")


def _check_layout_vectors(module: Module, findings: Findings) -> None:
    """Check the stored `weight_shape` and group indices against the config."""
    if (shape := module.get("weight_shape")) is not None and tuple(shape.tolist()) != module.shape:
        findings.fault(
            module.subject("weight_shape"), f"is {shape.tolist()}, but the config calls for {list(module.shape)}"
        )
    for part in ("g_idx", "weight_g_idx"):
        if (order := module.get(part)) is not None and module.encoding.weights and order.max() >= 0:
            plain = torch.arange(len(order)) // (module.encoding.weights.group_size or len(order))
            if not torch.equal(order.sort().values if module.encoding.reads_order else order, plain.int()):
                findings.fault(module.subject(part), "does not assign the columns to groups as the config says")
