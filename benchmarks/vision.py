"""How well a quantized vision-language model still describes a photo that it was not calibrated on."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from transformers import AutoModelForImageTextToText, AutoProcessor

from quantrun.data.images import decoded

PROMPTS = (
    "Describe this photo.",
    "What is the main subject, and what colour is it?",
    "Where might this have been taken?",
    "Write a caption for this picture.",
)
_NEW_TOKENS = 48


def vision(
    images: Annotated[Path, typer.Option(help="A folder of photos.")],
    held_out: Annotated[str, typer.Option(help="The name of the one that is kept out of calibration.")],
    model: str = "HuggingFaceTB/SmolVLM-256M-Instruct",
    algorithms: str = "fp8,int4_gptq,int4_awq",
    pp: int = 2,
    seq_len: int = 512,
) -> None:
    """KL from the source, over the tokens of the source's own answers to four prompts."""
    processor, photo = AutoProcessor.from_pretrained(model), decoded((images / held_out).read_bytes())
    prompts = []
    for text in PROMPTS:
        chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": text}]}]
        rendered = processor.apply_chat_template(chat, add_generation_prompt=True)
        prompts.append(processor(text=[rendered], images=[[photo]], do_image_splitting=False, return_tensors="pt"))
    with tempfile.TemporaryDirectory(prefix="quantrun-vision-") as scratch, torch.no_grad():
        data, output = Path(scratch, "images"), Path(scratch, "out")
        shutil.copytree(images, data, ignore=lambda *_: [held_out])
        flags = {"model": model, "algorithm": algorithms, "data": data, "output": output, "pp": pp, "seq-len": seq_len}
        command = [
            sys.executable,
            "-m",
            "quantrun",
            "run",
            *(f"--{name}={value}" for name, value in flags.items()),
            "--accept",
        ]
        subprocess.run(command, check=True)

        def load(source: object) -> Any:
            return AutoModelForImageTextToText.from_pretrained(str(source), dtype=torch.float32).eval()

        def answer(answering: Any, inputs: Any) -> torch.Tensor:
            tokens: torch.Tensor = answering.generate(**inputs, max_new_tokens=_NEW_TOKENS, do_sample=False)
            return tokens

        def log_probabilities(answering: Any) -> torch.Tensor:
            rows = []
            for inputs, tokens in zip(prompts, answers, strict=True):
                pixels = {name: value for name, value in inputs.items() if "pixel" in name}
                rows.append(answering(input_ids=tokens, **pixels).logits[0, inputs["input_ids"].shape[1] - 1 : -1])
            return torch.cat(rows).log_softmax(-1)

        source, asked = load(model), prompts[0]["input_ids"].shape[1]
        answers = [answer(source, inputs) for inputs in prompts]
        expected = log_probabilities(source)
        print(f"source, over {len(expected)} tokens: {processor.decode(answers[0][0, asked:])!r}", flush=True)
        for folder in sorted(output.glob("**/hf")):
            quantized = load(folder)
            kl = (expected.exp() * (expected - log_probabilities(quantized))).sum(-1).mean()
            said = processor.decode(answer(quantized, prompts[0])[0, asked:])
            print(f"{folder.relative_to(output)}: KL {kl:.3f}: {said!r}", flush=True)
