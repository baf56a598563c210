"""Building a model in transformers with its parameters on the meta device."""

from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.core_model_loading import revert_weight_conversion

from quantrun.errors import Refusal
from quantrun.models.auto import runs_its_own_code, transformers_config
from quantrun.models.headers import StoredTensor
from quantrun.models.source import ModelConfig, ModelFiles


def empty_model(source: ModelConfig, dtype: torch.dtype) -> Any:
    """Build the model with empty parameters. Buffers that no file holds, such as RoPE's frequencies, are computed."""
    architecture = source.architecture
    model = _built(source, architecture.class_name, dtype, eager=architecture.has_eager_attention)
    stored = model.state_dict(keep_vars=True)
    for tensor in stored.values():
        tensor._is_hf_initialized = True
    for name, buffer in model.named_buffers(remove_duplicate=False):
        if buffer.is_meta and name not in stored:
            module, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module), attribute, torch.zeros_like(buffer, device="cpu"))
    # As transformers does once it has loaded a model.
    if not runs_its_own_code(source):
        model.initialize_weights()
    return model.eval().requires_grad_(False)


def tensors_of_config(files: ModelFiles) -> dict[str, StoredTensor]:
    """Describe the tensors that transformers would save for a config whose weight files are not at hand."""
    declared = files.config.get("architectures")
    model = _built(files, str(declared[0]) if isinstance(declared, list) and declared else "", torch.bfloat16)
    tied = model.all_tied_weights_keys
    state = revert_weight_conversion(model, {name: t for name, t in model.state_dict().items() if name not in tied})
    return {
        name: StoredTensor(str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape), Path())
        for name, tensor in state.items()
    }


def _built(files: ModelFiles, class_name: str, dtype: torch.dtype, eager: bool = False) -> Any:
    options = {"dtype": dtype, **({"attn_implementation": "eager"} if eager else {})}
    try:
        config = transformers_config(files)
        if runs_its_own_code(files):
            # A repository's code may compute its buffers in the constructor alone, so they must be real there.
            with register_module_parameter_registration_hook(_to_meta):
                return _auto_class(files, config, class_name).from_config(config, trust_remote_code=True, **options)
        # Some constructors make a parameter on the CPU all the same, which would then never be loaded.
        with torch.device("meta"), register_module_parameter_registration_hook(_to_meta):
            if hasattr(transformers, class_name):
                kind = getattr(transformers, class_name)
                # A decoder's class may be named for the checkpoint of a model that also has towers.
                is_of_part = kind.config_class is type(config.get_text_config()) is not type(config)
                return kind._from_config(config.get_text_config() if is_of_part else config, **options)
            return _auto_class(files, config, class_name).from_config(config, trust_remote_code=False, **options)
    except Refusal:
        raise
    except Exception as error:  # transformers validates a config with errors of many types.
        if "trust_remote_code" in str(error) and not files.trusts_code:
            raise Refusal(
                f"the model in {files.folder} runs code of its own. Read it, then pass --trust-remote-code."
            ) from None
        reason = " ".join(str(error).split())[:300]
        raise Refusal(f"transformers cannot build the model in {files.folder}: {reason}") from None


def _auto_class(files: ModelFiles, config: Any, class_name: str) -> Any:
    """Return the Auto class for a model whose class transformers does not have under that name."""
    auto_map = files.config.get("auto_map") if runs_its_own_code(files) else None
    classes = [name for name, code in (auto_map or {}).items() if str(code).endswith(f".{class_name}")]
    if named := [name for name in classes if name.startswith("AutoModel") and hasattr(transformers, name)]:
        return getattr(transformers, max(named, key=len))
    if "ForSequenceClassification" in class_name:
        return transformers.AutoModelForSequenceClassification
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if files.config.get("is_encoder_decoder"):
        return transformers.AutoModelForSeq2SeqLM
    is_bare = class_name.endswith("Model") and "LMHead" not in class_name
    is_encoder = (
        getattr(config, "is_decoder", None) is False and type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    )
    return transformers.AutoModel if is_bare or is_encoder else transformers.AutoModelForCausalLM


def _to_meta(module: Any, name: str, parameter: torch.nn.Parameter | None) -> Any:
    """Move a parameter to the meta device as it is registered, which leaves buffers real."""
    return None if parameter is None or parameter.is_meta else torch.nn.Parameter(parameter.to("meta"))
