"""Holding a job's result to that of the same job on one CPU rank, within what docs/running.md promises."""

from collections.abc import Iterator
from typing import Any

import torch

from quantrun.config.job import Job
from quantrun.quant.algorithms import KV_CACHE
from quantrun.quant.tensors import SolvedGroup
from quantrun.store.files import read_json_object
from quantrun.store.folder import OutputFolder
from quantrun.store.journal import Journal

# A GPU divides by multiplying with the reciprocal, so even codes that need no data can differ where they tie.
_EQUAL_CODES, _SCALES, _OUTPUT_ERROR, _KL = 0.999, 1e-4, 0.01, 0.05
_ROUTED_ELSEWHERE, _EXPERT_ERROR, _CLOSE_EXPERTS, _EXPERT_KL = 0.03, 0.05, 0.95, 0.25


def report_of(job: Job) -> dict[str, Any] | None:
    output = OutputFolder.of(job)
    file = output.report if job.output.export else output.report_draft
    return read_json_object(file) if file.exists() else None


def fallbacks(report: dict[str, Any]) -> Iterator[str]:
    """Yield a problem for each kernel that failed, or that a rank on a GPU did without."""
    for rank in report["ranks"]:
        for task, kernel in rank["kernels"].items():
            if kernel["failure"] or (rank["device"] != "cpu" and kernel["used"] != "triton"):
                yield f"rank {rank['rank']} fell back to torch for {task}: {kernel['failure']}"


def expert_layer_disagreements(job: Job, reference: Job) -> Iterator[str]:
    """Yield where a job on a layer of experts in bfloat16 differs too much from its reference in float32.

    Rounding sends a few tokens to other experts, so the limits are wider than in `disagreements`.
    """
    report, expected = report_of(job), report_of(reference)
    if report is None or expected is None:
        yield "the job did not finish"
        return
    routed, wanted = (torch.tensor(each["experts"][0]["tokens"]) for each in (report, expected))
    if routed.sum() != wanted.sum() or not (routed - wanted).abs().sum() <= _ROUTED_ELSEWHERE * wanted.sum():
        yield f"{int((routed - wanted).abs().sum())} of the {int(wanted.sum())} routed rows are counted elsewhere"
    errors, wanted = (
        torch.tensor([linear["relative_error"] or 0 for linear in each["layers"]]) for each in (report, expected)
    )
    if not (close := float(errors.isclose(wanted, _EXPERT_ERROR, 0).float().mean())) >= _CLOSE_EXPERTS:
        yield f"only {close:.0%} of the linears have an output error within {_EXPERT_ERROR:.0%} of the CPU's"
    (kl,), (wanted_kl,) = ([r["kl"] for r in each["evaluation"]["results"].values()] for each in (report, expected))
    if kl is None or not abs(kl - wanted_kl) <= _EXPERT_KL * wanted_kl:
        yield f"KL is {kl}, and {wanted_kl} on the CPU"


def disagreements(job: Job, reference: Job) -> Iterator[str]:
    """Yield where a job differs too much from its reference: in KL if it was evaluated, or else in its journal."""
    report, expected = report_of(job), report_of(reference)
    if report is None or expected is None:
        yield "the job did not finish"
    elif expected["evaluation"]:
        for name, on_cpu in expected["evaluation"]["results"].items():
            kl = report["evaluation"]["results"][name]["kl"]
            if kl is None or not abs(kl - on_cpu["kl"]) <= _KL * on_cpu["kl"]:
                yield f"{name}: KL is {kl}, and {on_cpu['kl']} on the CPU"
    else:
        yield from _of_journals(*(Journal(OutputFolder.of(each).journal) for each in (job, reference)))


def _of_journals(journal: Journal, reference: Journal) -> Iterator[str]:
    for candidate in reference.candidates():
        layers = [int(file.name[:4]) for file in (reference.folder / candidate.name).glob(f"*.{KV_CACHE}.safetensors")]
        for entry in candidate.entries(layers):
            is_searched = entry in candidate.recipes and candidate.recipes[entry].needs_hessian
            got, expected = (each.read(candidate.name, entry) for each in (journal, reference))
            problems = _of_searches(got, expected) if is_searched else _of_roundings(got, expected)
            yield from (f"{candidate.name}, layer {entry.layer}: {problem}" for problem in problems)


def _of_searches(got: SolvedGroup, expected: SolvedGroup) -> Iterator[str]:
    for path, record in expected.records.items():
        error, wanted = got.records[path].relative_error or 0, record.relative_error or 0
        if not abs(error - wanted) <= _OUTPUT_ERROR * wanted:
            yield f"{path} has the output error {error:.4g}, and {wanted:.4g} on the CPU"


def _of_roundings(got: SolvedGroup, expected: SolvedGroup) -> Iterator[str]:
    pairs = {name: (got.tensors[name], tensor) for name, tensor in expected.tensors.items()}
    for path, linear in expected.linears.items():
        solved = got.linears[path]
        if not (equal := float(solved.codes.float().eq(linear.codes.float()).float().mean())) >= _EQUAL_CODES:
            yield f"only {equal:.2%} of the codes of {path} are the CPU's"
        if not (equal := float(torch.isclose(solved.step, linear.step, _SCALES, 0).float().mean())) >= _EQUAL_CODES:
            yield f"only {equal:.2%} of the scales of {path} are the CPU's"
        if solved.input_scale is not None and linear.input_scale is not None:
            pairs[f"{path}.input_scale"] = solved.input_scale, linear.input_scale
    for name, (tensor, wanted) in pairs.items():
        if not (distance := float((tensor - wanted).norm() / wanted.norm())) <= _SCALES:
            yield f"{name} is {distance:.1e} from the CPU's"
