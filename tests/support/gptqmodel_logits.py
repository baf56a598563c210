"""Runs in gptqmodel's own environment, and saves each checkpoint's logits.

Usage: python gptqmodel_logits.py RESULTS.safetensors TOKENS_AS_JSON {gptqmodel|transformers}:CHECKPOINT...
"""

import json
import sys

import torch
from safetensors.torch import save_file

if __name__ == "__main__":
    from gptqmodel import BACKEND, GPTQModel
    from transformers import AutoModelForCausalLM, GPTQConfig

    torch._dynamo.config.disable = True  # Compiling its kernels takes a minute for each model.
    tokens, logits = torch.tensor(json.loads(sys.argv[2])), {}
    for case in sys.argv[3:]:
        reader, _, checkpoint = case.partition(":")
        if reader == "gptqmodel":
            model = GPTQModel.load(checkpoint, device="cpu", backend=BACKEND.TORCH).model
        else:
            model = AutoModelForCausalLM.from_pretrained(
                checkpoint, device_map="cpu", quantization_config=GPTQConfig(4, backend="torch")
            )
        with torch.no_grad():
            logits[case] = model(tokens).logits.float()
    save_file(logits, sys.argv[1])
