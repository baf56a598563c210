"""What a server should compute from a journal, put together by hand on the source model."""

import torch

from quantrun.families import GroupId
from quantrun.journal import Journal
from tests.support.models import load_model

TOKENS = torch.arange(2, 50)[None]


def model_from_journal(source, output, candidate):
    """Weights only: activations and the KV cache are not rounded."""
    model, journal = load_model(source), Journal(output / "work" / "journal")
    for index, layer in enumerate(model.model.layers):
        for group in ("qkv", "o", "gate_up", "down"):
            if solved := journal.find(candidate, GroupId(index, group)):
                weights = {f"{path}.weight": linear.decode() for path, linear in solved.linears.items()}
                for path, tensor in {**weights, **solved.tensors}.items():
                    layer.get_parameter(path).data = tensor.float()
    return model


@torch.no_grad()
def logit_distance(first, second):
    got, expected = first(TOKENS).logits.float(), second(TOKENS).logits.float()
    return float((got - expected).norm() / expected.norm())
