"""transformers' own vision processors, around the tests' small tokenizer."""

import copy
from functools import cache

import torch
import transformers

from quantrun.data.images import decoded
from quantrun.data.select import choose_samples
from tests.support.models import tokenizer

_TEMPLATE = (
    "{{% for message in messages %}}{{{{ message.role }}}}: {{% for part in message.content %}}"
    "{{% if part.type == 'image' %}}{image}{{% else %}}{{{{ part.text }}}}{{% endif %}}{{% endfor %}}\n\n{{% endfor %}}"
    "{{% if add_generation_prompt %}}assistant:{{% endif %}}"
)
_SPECIAL_TOKENS = {
    "qwen2_5_vl": ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"],
    "llama4": [
        "<|patch|>",
        "<|image|>",
        "<|image_start|>",
        "<|image_end|>",
        "<|tile_x_separator|>",
        "<|tile_y_separator|>",
    ],
    "gemma3": {"boi_token": "<start_of_image>", "image_token": "<image_soft_token>", "eoi_token": "<end_of_image>"},
    "idefics3": ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
}


def chat_template(image):
    """One that writes `image` in the place of each."""
    return _TEMPLATE.format(image=image)


@cache
def processor(family="qwen2_5_vl"):
    """Each has another way of making an image smaller."""
    text_tokenizer = copy.deepcopy(tokenizer())
    if family == "gemma3":
        marks = {
            "extra_special_tokens": _SPECIAL_TOKENS[family],
            "bos_token": text_tokenizer.bos_token,
            "eos_token": text_tokenizer.eos_token,
        }
        text_tokenizer = type(text_tokenizer)(tokenizer_object=text_tokenizer.backend_tokenizer, **marks)
        images = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64})
        return transformers.Gemma3Processor(
            images, text_tokenizer, chat_template(text_tokenizer.boi_token), image_seq_length=16
        )
    text_tokenizer.add_special_tokens({"extra_special_tokens": _SPECIAL_TOKENS[family]})
    if family == "qwen2_5_vl":
        template = chat_template("<|vision_start|><|image_pad|><|vision_end|>")
        parts = transformers.Qwen2VLImageProcessor(), text_tokenizer, transformers.Qwen2VLVideoProcessor()
        return transformers.Qwen2_5_VLProcessor(*parts, chat_template=template)
    if family == "llama4":
        images = transformers.Llama4ImageProcessor(size={"height": 56, "width": 56}, max_patches=16)
        return transformers.Llama4Processor(images, text_tokenizer, chat_template=chat_template("<|image|>"))
    sizes = {"size": {"longest_edge": 256}, "max_image_size": {"longest_edge": 64}}
    images, template = transformers.Idefics3ImageProcessor(**sizes), chat_template("<image>")
    return transformers.Idefics3Processor(images, text_tokenizer, image_seq_len=4, chat_template=template)


def model_inputs(data, preprocessor):
    """Each sample of a job's data as the model's own processor gives it."""
    samples = choose_samples(data, data.seq_len, preprocessor)
    for number, ids in enumerate(samples.sequences):
        inputs = {"input_ids": torch.tensor([ids])}
        if pictures := samples.pictures.get(number):
            images = list(map(decoded, pictures.files))
            text = preprocessor.image_token * len(images)
            made = preprocessor(text=[text], images=[images], return_tensors="pt", **pictures.options)
            made["pixel_values"] = made["pixel_values"].float()
            inputs |= {name: value for name, value in made.items() if "pixel" in name or "image" in name}
            image_token = getattr(preprocessor.tokenizer, "image_token_id", None) or preprocessor.image_token_id
            is_image = (inputs["input_ids"] == image_token).int()
            inputs |= {name: is_image for name in made if name.endswith("token_type_ids")}
        yield inputs
