"""Asking NeMo, or the installed Megatron, about checkpoints. One launch takes all questions."""

import json
import sys

import torch

from tests.support.jobs import torchrun
from tests.support.models import ROOT

# At two KV heads of 32 and blocks of 32, every scheme splits over two ranks.
SHAPE = {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "head_dim": 32}


def ask(script, tasks, scratch, python=sys.executable):
    """`tasks` give, by name, one of the script's functions and its arguments."""
    listing = scratch / "tasks.json"
    listing.write_text(json.dumps(tasks, default=str))
    result = torchrun(2, ROOT / "tests" / "support" / script, listing, python=python, cold=True)
    assert result.returncode == 0, result.stderr[-9000:]
    return torch.load(listing.with_suffix(".pt"))
