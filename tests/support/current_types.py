"""A small random model of each type that is quantized most today, with its odd parts, in the layout of its release."""

import copy
import json
from functools import cache

import torch
import transformers

from benchmarks.census.small_models import LAYERS, small_model
from tests.support.models import edit_config, edit_tensors, tokenizer
from tests.support.processors import chat_template

_QWEN_VL = "qwen3_5", "qwen3_5_moe", "qwen3_vl", "qwen3_vl_moe", "qwen4_exp"
SEEING = *_QWEN_VL, "glm5_next", "gemma4", "minimax_m3_vl", "kimi_k25", "mistral3", "muse_glimmer"
TYPES = *SEEING, "qwen3_next", "deepseek_v3", "deepseek_v32", "deepseek_v4", "glm4_moe", "glm_moe_dsa", "nemotron_h"
TYPES += "gpt_oss", "minimax_m2"

# Where a release has its MTP layer: under a name of its own, or after the other layers in their list.
MTP = dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_next", "qwen4_exp", "nemotron_h"), "mtp.layers.0")
MTP |= dict.fromkeys(("deepseek_v3", "deepseek_v32", "glm4_moe", "glm_moe_dsa"), f"model.layers.{LAYERS}")
MTP |= {"deepseek_v4": "mtp.0", "glm5_next": f"model.language_model.layers.{LAYERS}"}

# Each special token, by the config key that holds its id, if there is one. The first stands for an image.
_QWEN_TOKENS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start": "<|vision_start|>", "vision_end": "<|vision_end|>"}
_GLM_TOKENS = {"image": "<|image|>", "video": "<|video|>"}
_GLM_TOKENS |= {f"{kind}_start": f"<|begin_of_{kind}|>" for kind in ("image", "video")}
_GLM_TOKENS |= {f"{kind}_end": f"<|end_of_{kind}|>" for kind in ("image", "video")}
_TOKENS = {
    **dict.fromkeys(_QWEN_VL, _QWEN_TOKENS),
    "glm5_next": _GLM_TOKENS,
    "gemma4": {"image": "<|image|>", "boi": "<|image>", "eoi": "<image|>", "boa": "<|audio>", "eoa": "<audio|>"},
    "minimax_m3_vl": {"image": "]<]image[>[", "start": "]<]start of image[>[", "end": "]<]end of image[>["},
    "kimi_k25": {"image": "<|media_pad|>"},
    "mistral3": {"image": "[IMG]", "break": "[IMG_BREAK]", "end": "[IMG_END]"},
    "muse_glimmer": {"image": "<|patch|>", "start": "<|image_start|>", "end": "<|image_end|>"},
}
_OTHER_PROCESSORS = {"glm5_next": "Glm5Next", "minimax_m3_vl": "MiniMaxM3VL", "kimi_k25": "Kimi_K25"}
_OTHER_PROCESSORS |= {"muse_glimmer": "MuseGlimmer", "gemma4": "Gemma4"}


@cache
def preprocessor(model_type):
    """transformers' own processor for the type around the tests' tokenizer, or that alone."""
    if model_type not in SEEING:
        return tokenizer()
    tokens, backend = _TOKENS[model_type], copy.deepcopy(tokenizer().backend_tokenizer)
    named = {f"{key}_token": token for key, token in tokens.items()}
    marks = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    text = type(tokenizer())(tokenizer_object=backend, extra_special_tokens=named, **marks)
    image = "".join(tokens.get(key, "") for key in ("vision_start", "image_start", "image", "image_end", "vision_end"))
    parts = {"tokenizer": text, "chat_template": chat_template(image)}
    if model_type == "mistral3":
        images = transformers.PixtralImageProcessor(patch_size=14)
        return transformers.PixtralProcessor(images, patch_size=14, spatial_merge_size=2, **parts)
    if model_type in _QWEN_VL:
        images = transformers.Qwen2VLImageProcessor(patch_size=16)
        return transformers.Qwen3VLProcessor(images, video_processor=transformers.Qwen3VLVideoProcessor(), **parts)
    name = _OTHER_PROCESSORS[model_type]
    sizes = {"max_soft_tokens": 70} if model_type == "gemma4" else {}
    parts["image_processor"] = getattr(transformers, f"{name}ImageProcessor")(**sizes)
    parts["video_processor"] = getattr(transformers, f"{name}VideoProcessor")()
    parts |= {"feature_extractor": transformers.Gemma4AudioFeatureExtractor()} if model_type == "gemma4" else {}
    return getattr(transformers, f"{name}Processor")(**parts)


def build_current(model_type, **settings):
    model = small_model(model_type, **settings)
    for key, token in _TOKENS.get(model_type, {}).items():
        if hasattr(model.config, f"{key}_token_id"):
            setattr(model.config, f"{key}_token_id", preprocessor(model_type).tokenizer.convert_tokens_to_ids(token))
    return model


def save_current(folder, model_type, dtype=torch.float32, **settings):
    # Qwen3.5's release keeps the stacks that transformers would split.
    model, options = build_current(model_type, **settings), {"save_original_format": model_type != "qwen3_5_moe"}
    kept = [*(model._keep_in_fp32_modules_strict or ())]
    for name, tensor in model.state_dict(keep_vars=True).items():
        if tensor.is_floating_point() and not any(part in name for part in kept):
            tensor.data = tensor.data.to(dtype)
    model.save_pretrained(folder, **options)
    edit_config(folder, dtype=str(dtype).removeprefix("torch."))
    preprocessor(model_type).save_pretrained(folder)
    if model_type == "deepseek_v4":
        edit_tensors(folder, _without_root)
    if mtp := MTP.get(model_type):
        edit_tensors(folder, lambda tensors: tensors.update(_last_layer_as(mtp, tensors)))
        config = json.loads((folder / "config.json").read_text())
        config.get("text_config", config)["num_nextn_predict_layers"] = 1
        edit_config(folder, **config)
    return folder


def _without_root(tensors):
    for name in list(tensors):
        tensors[name.removeprefix("model.").replace("embed_tokens", "embed")] = tensors.pop(name)


def _last_layer_as(module, tensors):
    last = {name: name.partition(f"layers.{LAYERS - 1}.")[2] for name in tensors if "vis" not in name}
    return {f"{module}.{path}": tensors[name].clone() for name, path in last.items() if path}


def load_current(folder, **options):
    """By plain transformers, which must find every tensor that it wants."""
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, info = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not info["missing_keys"] and not info["mismatched_keys"]
    return model.eval()
