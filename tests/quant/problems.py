"""Small problems for the solvers, with inputs like a trained model's."""

from dataclasses import replace

import torch

from quantrun.plan.recipes import resolve_recipe
from quantrun.quant.algorithms import ALGORITHMS, Algorithm, GroupId
from quantrun.quant.smoothing import choose_smoothing
from quantrun.quant.solve import solve_stack
from quantrun.quant.statistics import InputStatistics
from tests.support.jobs import DEVICE
from tests.support.models import llama_architecture

_SHAPE = llama_architecture(1, 160, 64, 1, 1)


def recipe(name="int4_gptq", method=None, **options):
    """Of an algorithm or a scheme, for 160 inputs and 64 outputs, which take groups and blocks of 32."""
    resolved = resolve_recipe(ALGORITHMS.get(name, Algorithm(name)), options, _SHAPE, [GroupId(0, "gate_up")])
    return replace(resolved, method=method or resolved.method)


def problem(tokens=1000, seed=0):
    """A weight, and correlated inputs with a few loud channels."""
    torch.manual_seed(seed)
    rows = torch.randn(tokens, 160) + torch.randn(tokens, 8) @ torch.randn(8, 160)
    rows *= torch.empty(160).log_normal_(mean=0, std=0.8)
    return (torch.randn(64, 160) * 0.05).to(DEVICE), rows.to(DEVICE)


def statistics(*inputs):
    """Of a stack with a member for each of the inputs."""
    maxima, hessians = zip(*((rows.abs().amax(dim=0), rows.T @ rows) for rows in inputs), strict=True)
    return InputStatistics(tuple(map(len, inputs)), torch.stack(maxima), torch.stack(hessians))


def solve(weight, rows, recipe, dtype=torch.float32):
    fused, records = solve_stack(weight.float()[None], (len(weight),), statistics(rows), recipe, dtype)
    return fused.map(lambda part: part[0]), records[0][0]


def smoothing_for(weight, rows, recipe, dtype=torch.float32):
    return choose_smoothing(weight[None], statistics(rows), recipe, torch.arange(160), dtype)[0]
