"""`quantrun.load`: a checkpoint as a transformers model, with the int8 linears that the torchao format runs on."""

import os
import platform
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from quantrun.errors import Refusal
from quantrun.formats.hf.spec import BLOCK_FLOATS
from quantrun.models.auto import refusing_unknown_types
from quantrun.models.headers import entry_point, read_headers, read_metadata
from quantrun.models.hints import CONV1D_TYPES, NATIVE_TYPES
from quantrun.models.source import are_plain
from quantrun.models.weights import torch_dtype
from quantrun.store.files import read_json_object

# The zero point of activations that are rounded to 7 bits.
_ZERO_POINT = 64


def load(
    checkpoint: str | os.PathLike[str],
    *,
    device: str = "cpu",
    dtype: str = "auto",
    reduce_range: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """Load the model in an `hf`, `modelopt`, `gptq` or `torchao` folder, in evaluation mode.

    `reduce_range` rounds activations to 7 bits, which doubles the speed of `torchao` on x86 CPUs without VNNI.
    """
    folder = Path(checkpoint).expanduser()
    config = read_json_object(folder / "config.json")
    quantization = config.get("quantization_config") or {}
    is_stale = bool(quantization) and bool(entry_point(folder)) and are_plain(read_headers(folder))
    method = None if is_stale else quantization.get("quant_method")
    if "model_type" not in config or method not in (None, "compressed-tensors", "modelopt", "gptq", "torchao"):
        raise Refusal(f"{folder} is in none of the formats hf, modelopt, gptq and torchao.")
    if method in ("modelopt", "gptq") or (not is_stale and (folder / "hf_quant_config.json").exists()):
        return load_decoded(folder, dtype, device, trust_remote_code)
    # The first release left GPT-2 unmarked, although transformers skips the scales of its Conv1D layers.
    is_misread = str(config.get("transformers_weights")).startswith("none, ") or config["model_type"] in CONV1D_TYPES
    # transformers decodes NVFP4 and the MX formats to bfloat16, whatever the model's dtype.
    has_block_floats = any(storage in str(quantization) for storage in BLOCK_FLOATS.values())
    is_misread |= has_block_floats and (config.get("dtype") if dtype == "auto" else dtype) != "bfloat16"
    if method == "compressed-tensors" and is_misread:
        return load_decoded(folder, dtype, device, trust_remote_code)
    name = str((config.get("architectures") or ["AutoModel"])[0])
    kind = getattr(transformers, name if hasattr(transformers, name) else "AutoModelForCausalLM")
    with refusing_unknown_types(config, folder):
        if method == "torchao":
            return _load_torchao(folder, kind, dtype, device, reduce_range)
        options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        if is_stale:
            options["config"] = transformers.AutoConfig.from_pretrained(folder, **options)
            del options["config"].quantization_config
        model, found = kind.from_pretrained(folder, dtype=dtype, output_loading_info=True, **options)
    if method and found["missing_keys"]:
        # transformers has given those tensors random values. Other tools' configs do not say that it misreads them.
        del model
        return load_decoded(folder, dtype, device, trust_remote_code)
    return model.to(device).eval()


def load_decoded(folder: Path, dtype: str, device: str, trust_remote_code: bool) -> Any:
    """Load a checkpoint without transformers' quantizers: decode its weights, and round its inputs with hooks."""
    from quantrun.evaluate.readers import checkpoint_alone
    from quantrun.forward.fake_quant import served_model

    config = read_json_object(folder / "config.json")
    reader = checkpoint_alone(folder, config, trust_remote_code and config["model_type"] not in NATIVE_TYPES)
    model = served_model(
        reader, torch.device(device), torch_dtype(reader.source.dtype if dtype == "auto" else dtype)
    ).model
    vars(model.config).pop("transformers_weights", None)
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    return model


def _load_torchao(folder: Path, kind: Any, dtype: str, device: str, reduce_range: bool) -> Any:
    """Build the model from dequantized weights, and then replace its quantized linears.

    transformers cannot load it directly, since it does not read static input scales.
    """
    try:
        from torchao.prototype.safetensors.safetensors_support import unflatten_tensor_state_dict
    except ImportError:
        raise Refusal("the torchao format needs torchao. Install quantrun with its torchao extra.") from None
    files = sorted(folder.glob("*.safetensors"))
    stored = {name: tensor for file in files for name, tensor in load_file(file, backend="pread").items()}
    described, others = unflatten_tensor_state_dict(stored, read_metadata(files))
    quantized = {name: weight for name, weight in described.items() if type(weight) is not torch.Tensor}
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    vars(config).pop("transformers_weights", None)
    plain = others | described | {name: weight.dequantize() for name, weight in quantized.items()}
    model = kind.from_pretrained(None, config=config, state_dict=plain, dtype=dtype).eval()
    if (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    modules = dict(model.named_modules())
    for name, weight in quantized.items():
        path, prefix = name.removesuffix(".weight"), f"{model.base_model_prefix}."
        path = next(spelling for spelling in (path, prefix + path, path.removeprefix(prefix)) if spelling in modules)
        if device == "cpu" and getattr(weight, "act_quant_kwargs", None) and lacks_int8_instructions():
            model.set_submodule(path, Avx2Linear(weight, modules[path].bias, reduce_range))
        else:
            model.set_submodule(path, TorchaoLinear(weight, modules[path].bias))
    return model.to(device)


def lacks_int8_instructions() -> bool:
    """Whether this is an x86 CPU without VNNI, for which PyTorch has oneDNN.

    Without VNNI, torchao's int8 product is a plain loop, some 30 times slower than float32.
    """
    is_x86 = platform.machine() in ("x86_64", "AMD64")
    return is_x86 and torch.backends.mkldnn.is_available() and not torch.cpu._is_vnni_supported()


class TorchaoLinear(torch.nn.Module):
    """A linear whose weight is one of torchao's quantized tensors, and which runs on torchao's kernels."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = torch.nn.Parameter(weight, requires_grad=False), bias

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        # A static scale must have as many axes as the input, and it is stored with two.
        rows = inputs.reshape(-1, inputs.shape[-1])
        return torch.nn.functional.linear(rows, self.weight, self.bias).view(*inputs.shape[:-1], -1)


class Avx2Linear(torch.nn.Module):
    """An int8 linear that runs on oneDNN, for x86 CPUs without VNNI.

    AVX2 sums pairs of products in 16 bits, which 8-bit inputs can overflow and 7-bit ones cannot. So the positive and
    the negative inputs are multiplied separately, unless they are to be rounded to 7 bits.
    """

    def __init__(self, weight: Any, bias: torch.Tensor | None, reduce_range: bool) -> None:
        """Pack `weight`, which is torchao's Int8Tensor, for oneDNN."""
        super().__init__()
        self.bias, self._reduces_range, self._input_scale = bias, reduce_range, weight.act_quant_scale
        self._multiplier = weight.act_pre_scale
        self._packed = torch.ops.onednn.qlinear_prepack(weight.qdata.contiguous(), None)
        self._scales = weight.scale.float().flatten()
        self._zero_points = torch.zeros(len(self._scales), dtype=torch.long)

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        rows = inputs.detach().reshape(-1, inputs.shape[-1]).float()
        rows, step = rows if self._multiplier is None else rows * self._multiplier, self._input_scale
        if step is None:
            step = (rows.abs().amax(1, keepdim=True) / 127.5).clamp_(min=torch.finfo(torch.float32).eps)
        if self._reduces_range:
            step = 2 * step
            output = self._product(
                (rows / step).round_().add_(_ZERO_POINT).clamp_(0, 2 * _ZERO_POINT), zero_point=_ZERO_POINT
            )
        else:
            codes = (rows / step).round_()
            output = self._product(codes.clamp(0, 127)).sub_(self._product(codes.neg_().clamp_(0, 128)))
        output = output.mul_(step) if self.bias is None else output.mul_(step).add_(self.bias.detach())
        return output.to(inputs.dtype).view(*inputs.shape[:-1], -1)

    def _product(self, codes: torch.Tensor, zero_point: int = 0) -> torch.Tensor:
        operands = codes.to(torch.uint8), 1.0, zero_point, self._packed, self._scales, self._zero_points, None
        product: torch.Tensor = torch.ops.onednn.qlinear_pointwise(*operands, 1.0, 0, torch.float32, "none", [], "")
        return product
