"""`quantrun.load`: a checkpoint as a transformers model."""

import os
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file

from quantrun.api.int8_linears import Avx2Linear, TorchaoLinear, lacks_int8_instructions
from quantrun.data.tokenizer import refusing_unknown_types
from quantrun.errors import Refusal
from quantrun.json_object import read_json_object
from quantrun.sources.headers import entry_point, read_headers, read_metadata
from quantrun.sources.model_files import are_plain


def load(
    checkpoint: str | os.PathLike[str],
    *,
    device: str = "cpu",
    dtype: str = "auto",
    reduce_range: bool = False,
    trust_remote_code: bool = False,
) -> Any:
    """The model in an `hf` or `torchao` folder, in evaluation mode.

    `reduce_range` rounds activations to 7 bits, which doubles the speed of `torchao` on x86 CPUs without VNNI.
    """
    folder = Path(checkpoint).expanduser()
    config = read_json_object(folder / "config.json")
    quantization = config.get("quantization_config") or {}
    is_stale = bool(quantization) and bool(entry_point(folder)) and are_plain(read_headers(folder))
    method = None if is_stale else quantization.get("quant_method")
    if "model_type" not in config or method not in (None, "compressed-tensors", "torchao"):
        raise Refusal(f"{folder} is in neither the hf nor the torchao format.")
    if method != "torchao" and (marker := str(config.get("transformers_weights"))).startswith("none, "):
        raise Refusal(f"{folder} cannot be loaded here, {marker.removeprefix('none, '):.200}.")
    if config["model_type"] == "gpt2" and method:
        raise Refusal("transformers skips the scales of GPT-2's Conv1D layers. Load this checkpoint in vLLM.")
    name = str((config.get("architectures") or ["AutoModel"])[0])
    kind = getattr(transformers, name if hasattr(transformers, name) else "AutoModelForCausalLM")
    with refusing_unknown_types(config, folder):
        if method == "torchao":
            return _load_torchao(folder, kind, dtype, device, reduce_range)
        options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        if is_stale:
            options["config"] = transformers.AutoConfig.from_pretrained(folder, **options)
            del options["config"].quantization_config
        return kind.from_pretrained(folder, dtype=dtype, **options).to(device).eval()


def _load_torchao(folder: Path, kind: Any, dtype: str, device: str, reduce_range: bool) -> Any:
    """transformers does not read static input scales, so it gets plain weights, which then make way."""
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
        path = next(own for own in (path, prefix + path, path.removeprefix(prefix)) if own in modules)
        if device == "cpu" and getattr(weight, "act_quant_kwargs", None) and lacks_int8_instructions():
            model.set_submodule(path, Avx2Linear(weight, modules[path].bias, reduce_range))
        else:
            model.set_submodule(path, TorchaoLinear(weight, modules[path].bias))
    return model.to(device)
