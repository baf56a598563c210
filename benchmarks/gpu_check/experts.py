"""The experts' kernels at real shapes, against torch's products for one expert after another."""

import json
import logging
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch

from quantrun.engine.expert_trial import routed_rows_on
from quantrun.engine.routed_rows import RoutedRows
from quantrun.engine.shares import Share, Sharing

# A product is rounded to bfloat16, and the statistics are float32.
_PRODUCTS, _STATISTICS = 1e-2, 1e-3
_ROUNDS = 3


class Shape(NamedTuple):
    experts: int
    rows: int
    inputs: int
    outputs: int


# The gate projection, for a batch of 4 x 2048 tokens.
REAL_SHAPES = {"Mixtral 8x7B": Shape(8, 2 * 8192, 4096, 14336), "Qwen3-30B-A3B": Shape(128, 8 * 8192, 2048, 768)}
TINY_SHAPES = {"a tiny layer": Shape(3, 50, 32, 48)}


def compare(shape: Shape, device: torch.device) -> tuple[str, list[str]]:
    """The figures, and the problems."""
    kernels = routed_rows_on(device, torch.bfloat16)
    if kernels is RoutedRows and device.type == "cuda":
        return "no figures", ["the kernels failed their trial"]
    (seconds, got), (plain_seconds, expected) = (_timed(kind, shape, device) for kind in (kernels, RoutedRows))
    problems = [
        f"{name} are {distance:.1e} from torch's"
        for name, wanted in expected.items()
        if not (distance := float((got[name] - wanted).norm() / wanted.norm()))
        <= (_PRODUCTS if name == "the products" else _STATISTICS)
    ]
    return f"{1000 * seconds:.1f} ms, against {1000 * plain_seconds:.1f} ms one by one", problems


def _timed(kind: type[RoutedRows], shape: Shape, device: torch.device) -> tuple[float, dict[str, torch.Tensor]]:
    """The quickest round, as the first builds the kernels."""
    torch.manual_seed(0)
    owners = torch.randint(shape.experts, (shape.rows,), device=device).sort().values
    inputs, *weights = (
        torch.randn(rows, shape.inputs, dtype=torch.bfloat16, device=device)
        for rows in (shape.rows, *[shape.outputs] * shape.experts)
    )
    shares, seconds = [Share(Sharing(shape.inputs, 1, True, device.type), 0, device) for _ in weights], []
    for _ in range(_ROUNDS):
        started, routed = time.perf_counter(), kind(owners, shape.experts)
        routed.measure(inputs, shares)
        outputs = routed.times(inputs, weights)
        outputs[0, 0].item()  # Waits for all that is queued.
        seconds.append(time.perf_counter() - started)
    results = {"the products": outputs.float()}
    for part, name in enumerate(("the token counts", "the channel maxima", "the panels of H")):
        results[name] = torch.cat([share.tensors[part] for share in shares]).float()
    return min(seconds), results


if __name__ == "__main__":
    logging.basicConfig()
    shapes = REAL_SHAPES if sys.argv[2] == "cuda" else TINY_SHAPES
    found = {name: compare(shape, torch.device(sys.argv[2])) for name, shape in shapes.items()}
    Path(sys.argv[1]).write_text(json.dumps(found))
