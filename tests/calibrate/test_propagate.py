"""Correcting errors: the drift against plain transformers' two streams, and what the correction gains."""

from collections import defaultdict
from unittest import mock

import pytest
import torch

from quantrun.calibrate.prepare import try_model_and_choose_samples
from quantrun.calibrate.solve import CandidateSolver
from quantrun.plan.plan import make_plan
from quantrun.quant.algorithms import GroupId
from tests.support.current_types import save_current
from tests.support.exports import journalled
from tests.support.families import load_family, save_family
from tests.support.jobs import ANY_ENGINE, make_job, read_report, run_here, run_on_ranks, samples_of
from tests.support.models import CORPUS

PROPAGATE = "quantization.propagate=yes"
GAIN = 0.25


def drifts_of(job):
    """Runs the job, and returns each group's drift as its solver got it."""
    drifts, solve = {}, CandidateSolver.solve

    def noting(solver, stack, statistics, *others):
        drifts.update(zip(stack, statistics.drift.to("cpu", copy=True), strict=True))
        return solve(solver, stack, statistics, *others)

    with mock.patch.object(CandidateSolver, "solve", noting):
        run_here(job)
    return drifts


@torch.no_grad()
def traced(model, samples, layer):
    """The input and the output of each module of a layer, by its path, with the samples' rows one below the other."""
    seen = defaultdict(list)
    hooks = [
        module.register_forward_hook(lambda _, given, output, path=path: seen[path].append((*given, output)))
        for path, module in model.model.layers[layer].named_modules()
        if not path.endswith(("self_attn", "gate"))
    ]
    for ids in samples:
        model(torch.tensor([ids]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return {
        path: [torch.cat([each.flatten(0, -2) for each in of_calls]) for of_calls in zip(*calls, strict=True)]
        for path, calls in seen.items()
    }


def assert_near(got, expected):
    assert (got - expected).norm() < 1e-3 * expected.norm()


def test_each_group_is_solved_against_the_source_after_those_before_it(ragged_data, tmp_path):
    """Granite adds a fraction of each block's output to the residual stream."""
    folder = save_current(tmp_path / "model", "granite", residual_multiplier=GAIN)
    job = make_job(folder, tmp_path / "out", PROPAGATE, data=ragged_data)
    drifts, samples, (linears, _) = drifts_of(job), samples_of(job), journalled(tmp_path / "out", "int4_gptq")
    model = load_family(folder)
    source = traced(model, samples, 1)

    def quantize(prefix):
        for name in (name for name in linears if name.startswith(f"model.layers.{prefix}")):
            model.get_submodule(name).weight.data = linears[name].decode()

    quantize("0.")
    # Each group's first linear, and the tensor that it should make like the source's.
    for group, linear, (compared, place), gain, prefixes in [
        ("qkv", "self_attn.q_proj", ("self_attn.q_proj", 0), 1, ["self_attn.q", "self_attn.k", "self_attn.v"]),
        ("o", "self_attn.o_proj", ("post_attention_layernorm", 0), GAIN, ["self_attn.o"]),
        ("gate_up", "mlp.up_proj", ("mlp.up_proj", 0), 1, ["mlp.gate", "mlp.up"]),
        ("down", "mlp.down_proj", ("", -1), GAIN, []),
    ]:
        got = traced(model, samples, 1)
        assert_near(
            drifts[GroupId(1, group)], got[linear][0].T @ (source[compared][place] - got[compared][place]) / gain
        )
        for prefix in prefixes:
            quantize(f"1.{prefix}")


def test_experts_are_routed_as_in_the_source_and_divide_the_error_by_their_weights(ragged_data, tmp_path):
    folder = save_family(tmp_path / "model", "mixtral")
    job = make_job(folder, tmp_path / "out", PROPAGATE, "engine.expert_ranges=2", data=ragged_data)
    drifts, samples, (linears, _) = drifts_of(job), samples_of(job), journalled(tmp_path / "out", "int4_gptq")
    model = load_family(folder)
    sources = [traced(model, samples, layer) for layer in (0, 1)]
    stacks = [layer.mlp.experts for layer in model.model.layers]

    def as_routed_in_the_source():
        hooks = []
        for stack, source in zip(stacks, sources, strict=False):
            routing = zip(*(part.split(list(map(len, samples))) for part in source["mlp.experts"][1:3]), strict=True)
            hooks.append(stack.register_forward_pre_hook(lambda _, given, routing=routing: (given[0], *next(routing))))
        got = traced(model, samples, 1)
        for hook in hooks:
            hook.remove()
        return got

    def quantize_experts(layer, stack, names):
        for expert, weight in enumerate(getattr(stacks[layer], stack).data):
            prefix = f"model.layers.{layer}.block_sparse_moe.experts.{expert}"
            weight.copy_(torch.cat([linears[f"{prefix}.{name}"].decode() for name in names]))

    for name in (name for name in linears if "self_attn" in name):
        model.get_submodule(name).weight.data = linears[name].decode()
    quantize_experts(0, "gate_up_proj", ("w1", "w3"))
    quantize_experts(0, "down_proj", ("w2",))
    wanted, chosen, weights, _ = sources[1]["mlp.experts"]
    inputs = as_routed_in_the_source()["mlp.experts"][0]
    quantize_experts(1, "gate_up_proj", ("w1", "w3"))
    lacking = sources[1][""][-1] - as_routed_in_the_source()[""][-1]
    for expert in range(4):
        tokens, picks = (chosen == expert).nonzero().T
        assert_near(drifts[GroupId(1, f"expert{expert}_gate_up")], inputs[tokens].T @ (wanted - inputs)[tokens])
        gate, up = (inputs[tokens] @ stacks[1].gate_up_proj.data[expert].T).chunk(2, dim=1)
        share = weights[tokens, picks] / weights[tokens].square().sum(1)
        expected = (stacks[1].act_fn(gate) * up).T @ (share[:, None] * lacking[tokens])
        assert_near(drifts[GroupId(1, f"expert{expert}_down")], expected)


def test_the_rounding_of_a_linears_own_input_is_part_of_its_drift(model, tmp_path):
    job = make_job(model, tmp_path / "out", PROPAGATE, "quantization.algorithm=null", "quantization.scheme=fp8")
    job = job.changed(quantization={"method": "gptq"})
    drift, (linears, _) = drifts_of(job)[GroupId(0, "qkv")], journalled(tmp_path / "out", "fp8_gptq")
    inputs = traced(load_family(model), samples_of(job), 0)["self_attn.q_proj"][0]
    scale = linears["model.layers.0.self_attn.q_proj"].input_scale
    rounded = (inputs / scale).to(torch.float8_e4m3fn).float() * scale
    assert_near(drift, rounded.T @ (inputs - rounded))


@pytest.mark.parametrize(
    ("save", "model_type", "writers"),
    [
        (save_family, "gemma2", []),
        (save_family, "gpt2", ["o", "down"]),
        (save_family, "llama4_text", ["o", "expert_down", "shared_down"]),
        (save_current, "qwen2_moe", ["o", "expert_down"]),
    ],
    ids=["norms after blocks", "Conv1D", "a shared expert", "a gated shared expert"],
)
@pytest.mark.slow_after_first
def test_the_trial_finds_the_linears_that_write_the_residual_stream(save, model_type, writers, tmp_path):
    job = make_job(save(tmp_path / "model", model_type), tmp_path / "out", PROPAGATE, "output.engine=quantrun")
    gains = try_model_and_choose_samples(make_plan(job))[0].source.architecture.largest_layer.residual_gains
    assert [(kind, gain) for kind, gain in gains.items() if gain] == [(kind, 1) for kind in writers]


@pytest.mark.parametrize(
    ("family", "algorithm"),
    [("phi3", "int4_gptq"), ("gemma2", "int4_awq"), ("mixtral", "nvfp4_gptq"), ("llama4_text", "w4a8_awq")],
)
@pytest.mark.slow_after_first
def test_the_result_is_closer_to_the_source_and_passes_verification(family, algorithm, tmp_path):
    """A random model has little that carries over to other text, so this measures on the text that it calibrates on."""
    model, divergences = save_family(tmp_path / "model", family), []
    settings = "data.samples=64", "evaluation.enabled=yes", f"evaluation.source={CORPUS}", "output.engine=quantrun"
    for name, propagates in (("plain", "no"), ("corrected", "yes")):
        job = make_job(model, tmp_path / name, *settings, f"quantization.propagate={propagates}", algorithm=algorithm)
        report = run_here(job.changed(evaluation={"accept": True}))
        divergences.append(report["evaluation"]["results"][algorithm]["kl"])
        assert report["checkpoints"][0]["verification"]
    assert divergences[1] < 0.95 * divergences[0]


@pytest.mark.slow
@pytest.mark.parametrize("layout", [("parallel.tp=2",), ("parallel.dp=2", "parallel.ep=2")], ids=["tp2", "ep2"])
def test_two_ranks_correct_experts_as_one_does(layout, ragged_data, tmp_path):
    model, settings = save_family(tmp_path / "model", "qwen3_moe"), (PROPAGATE, ANY_ENGINE)
    run_here(make_job(model, tmp_path / "alone", *settings, data=ragged_data))
    run_on_ranks(2, [make_job(model, tmp_path / "two", *settings, *layout, data=ragged_data)], tmp_path)
    alone, two = (journalled(tmp_path / name, "int4_gptq")[0] for name in ("alone", "two"))
    same = [(alone[name].codes == two[name].codes).float().mean() for name in alone if ".layers.0." in name]
    assert sum(same) / len(same) > 0.98
    errors = ([each["relative_error"] for each in read_report(tmp_path / name)["layers"]] for name in ("alone", "two"))
    assert sum(next(errors)) == pytest.approx(sum(next(errors)), rel=0.02)
