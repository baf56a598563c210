"""Load a finished job's hf checkpoint with transformers alone, and show an answer and the sizes."""

import io
import json
import logging
import os
import sys
from contextlib import redirect_stderr
from pathlib import Path
from typing import Any

QUESTION = "What is the capital of France, and what is it known for?"


def main(output: Path) -> None:
    os.environ["TQDM_DISABLE"] = "1"  # Read when tqdm is imported.
    # Where torchao is installed, transformers imports it, and torch warns of how it registers its types.
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: "register_constant" not in record.getMessage())
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(output / "hf")
    with redirect_stderr(io.StringIO()):  # compressed-tensors' progress bars have no switch.
        model: Any = AutoModelForCausalLM.from_pretrained(output / "hf", dtype="float32")
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=80, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    print(f"\nQuestion: {QUESTION}\nAnswer:   {tokenizer.decode(tokens, skip_special_tokens=True)}\n")
    sizes = json.loads((output / "report.json").read_text())["checkpoints"][0]
    print(f"Weights: {sizes['source_weight_bytes'] / 1e6:.0f} MB before, {sizes['weight_bytes'] / 1e6:.0f} MB after")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
