"""Holding an `fp8` checkpoint against transformers' own forward pass of its source.

It shares no knowledge of names with quantrun. It watches every matrix product in the model, and finds each quantized
linear among the model's weights by its values.
"""

from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode

import quantrun
from quantrun.quant.tensors import Rounding

_FP8_MAX = 448
# The relative differences that float32's noise explains, and the most that rounding to FP8 moves the logits.
_SCALE_TOLERANCE, _LOGIT_TOLERANCE, _MOST_ROUNDING = 1e-3, 1e-3, 0.5
_MOST_INT8_ROUNDING = 0.1
_LEAST_QUANTIZED = 0.5


class Verdict(NamedTuple):
    # What is wrong, if anything.
    fault: str | None
    # The fraction that is quantized of the weights that the model multiplies, apart from its head.
    quantized: float = 0


class _Products(TorchFunctionMode):
    """Notes the largest input that each parameter is multiplied with, and along which of its axes."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._by_storage = {tensor.untyped_storage().data_ptr(): tensor for tensor in model.parameters()}
        self.largest = defaultdict[torch.Tensor, float](float)
        self.is_transposed: dict[torch.Tensor, bool] = {}

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("linear", "addmm", "matmul", "__matmul__", "mm", "bmm") and len(arguments) > 1:
            inputs, weight = arguments[1:3] if name == "addmm" else arguments[:2]
            parameter = self._by_storage.get(weight.untyped_storage().data_ptr())
            if parameter is not None and inputs.numel():
                self.largest[parameter] = max(self.largest[parameter], float(inputs.abs().max()))
                self.is_transposed[parameter] = weight.stride(-1 if name == "linear" else -2) != 1
        return function(*arguments, **(options or {}))


@torch.no_grad()
def judge(kind: Any, source: Path, checkpoint: Path, samples: list[list[int]]) -> Verdict:
    """Check the input scales of a checkpoint that was calibrated on `samples`, and its logits when it is loaded."""
    model = kind.from_pretrained(source, dtype=torch.float32, experts_implementation="eager").eval()
    with _Products(model) as products:
        original = _logits(model, samples)
    matrices = {p: p.data.mT if is_transposed else p.data for p, is_transposed in products.is_transposed.items()}
    stored = {name: tensor for file in checkpoint.glob("*.safetensors") for name, tensor in load_file(file).items()}
    quantized = 0
    for name in (name.removesuffix(".input_scale") for name in stored if name.endswith(".input_scale")):
        weight = stored[f"{name}.weight"].float() * stored[f"{name}.weight_scale"].float()
        parameter = _overwrite_nearest(weight, matrices)
        # A Conv1D's weight is stored transposed.
        parameter = _overwrite_nearest(weight.T, matrices) if parameter is None else parameter
        if parameter is None:
            return Verdict(f"{name} is near no weight that the model multiplies")
        scale, expected = float(stored[f"{name}.input_scale"]), products.largest[parameter] / _FP8_MAX
        if abs(scale - expected) > _SCALE_TOLERANCE * expected:
            return Verdict(f"{name} has the input scale {scale:.5g}, and should have {expected:.5g}")
        quantized += weight.numel()
    head = getattr(model.get_output_embeddings(), "weight", None)
    fraction = quantized / sum(parameter.numel() for parameter in matrices if parameter is not head)
    if fraction < _LEAST_QUANTIZED:
        return Verdict(f"only {fraction:.0%} of the weights are quantized", fraction)

    reloaded = quantrun.load(checkpoint, dtype="float32")
    if not (error := _distance(_logits(reloaded, samples), original)) < _MOST_ROUNDING:
        return Verdict(f"the reloaded logits are {error:.2g} away from the source's", fraction)
    without_rounded_inputs(reloaded)
    if not (error := _distance(_logits(reloaded, samples), _logits(model, samples))) < _LOGIT_TOLERANCE:
        return Verdict(f"the reloaded logits are {error:.2g} away from those of the decoded weights", fraction)
    return Verdict(None, fraction)


@torch.no_grad()
def judge_packed(kind: Any, source: Path, checkpoint: Path, samples: list[list[int]]) -> str | None:
    """Return what is wrong with the logits of an `int8_weight` checkpoint when it is loaded, if anything."""
    models = kind.from_pretrained(source, dtype=torch.float32).eval(), quantrun.load(checkpoint, dtype="float32")
    original, reloaded = (_logits(model, samples[-2:]) for model in models)
    # The median, since a router that falls the other way moves a few tokens far.
    error = float(((reloaded - original).norm(dim=1) / original.norm(dim=1)).median())
    return None if error < _MOST_INT8_ROUNDING else f"in int8_weight, the reloaded logits are {error:.2g} away"


def without_rounded_inputs(model: Any) -> None:
    """Switch off the rounding of activations in what `quantrun.load` gave, be that transformers' work or its own."""
    for module in model.modules():
        module.quantization_enabled = False
        if isinstance(module, torch.nn.Linear):
            module._forward_pre_hooks.clear()
            vars(module)["rounding"] = Rounding(None)


def _overwrite_nearest(weight: torch.Tensor, matrices: dict[torch.Tensor, torch.Tensor]) -> torch.Tensor | None:
    """Put `weight` in the place of the rows that it is nearly equal to, and return the parameter that has those."""
    for parameter, matrix in matrices.items():
        for of_expert in matrix.view(-1, *matrix.shape[-2:]) if matrix.shape[-1] == weight.shape[1] else ():
            distances, rows = torch.cdist(weight, of_expert).min(dim=1)
            if distances.norm() < 0.1 * weight.norm():
                of_expert[rows] = weight
                return parameter
    return None


def _logits(model: Any, samples: list[list[int]]) -> torch.Tensor:
    batches = (torch.tensor([ids]) for ids in samples)
    logits = (model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False).logits for ids in batches)
    # Some models mask logits with the least float.
    return torch.cat([each.flatten(0, -2) for each in logits]).clamp(min=-100)


def _distance(got: torch.Tensor, wanted: torch.Tensor) -> float:
    return float((got - wanted).norm() / wanted.norm())
