"""Decoders of less usual designs, and with code of their own, against plain transformers."""

import json
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers

from benchmarks.census.command import examine
from quantrun import load
from quantrun.calibrate.prepare import try_model_and_choose_samples
from quantrun.config.file import build_job
from quantrun.errors import Refusal
from quantrun.formats.verify.checkpoint import verify_checkpoint
from quantrun.plan.forecast import checkpoint_bytes
from quantrun.plan.plan import make_plan
from tests.support.accuracy import held_out_tokens, independent_figures
from tests.support.exports import journalled, source_of
from tests.support.jobs import ANY_ENGINE, fail, imported, make_job, quantrun, read_report, run_here, run_on_ranks
from tests.support.models import edit_config, edit_tensors, mark_as_quantized, tokenizer
from tests.support.other_decoders import TYPES, load_decoder, save_decoder, save_with_own_code
from tests.support.served import TOKENS, distance

MODELS = *TYPES, "own"
LAYOUTS = {"alone": (1, 1), "pp2-dp2": (2, 2)}
TRUSTING = "model.trust_remote_code=true"
each_model = pytest.mark.parametrize("name", MODELS)


@pytest.fixture(scope="module", autouse=True)
def own_modules_folder(tmp_path_factory):
    """transformers copies a model's code to a folder in the user's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_MODULES_CACHE", folder := str(tmp_path_factory.mktemp("modules")))
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", folder)
        yield


class Runs:
    def __init__(self, scratch):
        self.scratch = scratch
        self.models = {name: save_decoder(scratch / name, name) for name in TYPES}
        self.models["own"] = save_with_own_code(scratch / "own")
        # Of unequal lengths, so that batches are padded.
        self.data = scratch / "data.jsonl"
        self.samples = [TOKENS.flatten().roll(n).tolist()[: 9 + 2 * n] for n in range(7)]
        self.data.write_text("".join(f'{{"input_ids": {ids}}}\n' for ids in self.samples))
        self.output = cache(self._output)

    def job(self, name, output, *settings, algorithm="int4_gptq,fp8"):
        engines = [ANY_ENGINE] * (name == "mamba")
        folder = self.scratch / f"{name}-{output}"
        return make_job(self.models[name], folder, TRUSTING, *engines, *settings, algorithm=algorithm, data=self.data)

    def _output(self, layout):
        pp, dp = LAYOUTS[layout]
        jobs = [self.job(name, layout, f"parallel.pp={pp}", "engine.window=2") for name in MODELS]
        run_on_ranks(pp * dp, jobs, self.scratch)
        return {name: self.scratch / f"{name}-{layout}" for name in MODELS}

    def probes(self, name, layout, kind):
        files = sorted((self.output(layout)[name] / "probes").iterdir())
        return {key: value for file in files for key, value in torch.load(file)[kind].items()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return Runs(tmp_path_factory.mktemp("generic"))


def layers_of(model):
    return next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))


@each_model
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_outputs_and_statistics_are_those_of_the_plain_forward_pass(name, layout, runs):
    model, outputs, inputs = load_decoder(runs.models[name]), [], {}
    described = source_of(runs.models[name]).architecture.by_layer
    statistics, staged = (runs.probes(name, layout, kind) for kind in ("statistics", "outputs"))
    layers_of(model)[-1].register_forward_hook(lambda _, __, output: outputs.append(output[0].flatten(0, -2)))
    measured = {(layer, path) for layer, group in statistics for path in described[layer].group(group).linears}
    modules = ((index, *named) for index, layer in enumerate(layers_of(model)) for named in layer.named_modules())
    linears = {(index, path) for index, path, module in modules if isinstance(module, torch.nn.Linear)}
    ignored = {(index, "mixer.dt_proj") for index in range(3) if name == "mamba"}
    assert measured == linears - ignored
    for layer, group in statistics:
        rows = inputs[layer, group] = []
        linear = layers_of(model)[layer].get_submodule(described[layer].group(group).linears[0])
        linear.register_forward_pre_hook(lambda _, given, rows=rows: rows.append(given[0].flatten(0, -2)))
    assert len(staged) == len(runs.samples) and {layer for layer, _ in statistics} == {0, 1, 2}
    for ids, output in staged.items():
        with torch.no_grad():
            model(torch.tensor([ids]), use_cache=False)
        assert distance(output, outputs[-1]) < 1e-5
    for group, got in statistics.items():
        rows = torch.cat(inputs[group])
        assert got["tokens"] == len(rows)
        assert distance(got["hessian"], rows.T @ rows) < 1e-5
        assert distance(got["channel_max"], rows.abs().amax(dim=0)) < 1e-5


@each_model
@pytest.mark.parametrize("algorithm", ["int4_gptq", "fp8"])
@pytest.mark.slow
def test_the_export_reloads_in_transformers(name, algorithm, runs):
    output, expected = runs.output("alone")[name], load_decoder(runs.models[name])
    for module, linear in journalled(output, algorithm, "")[0].items():
        layers_of(expected).get_submodule(module[1:]).weight.data = linear.decode()
    (entry,) = (entry for entry in read_report(output)["checkpoints"] if entry["algorithm"] == algorithm)
    is_said_to_fail = "transformers" not in entry["engines"]
    assert is_said_to_fail == ((name, algorithm) == ("mamba", "int4_gptq"))
    if is_said_to_fail:
        edit_config(output / algorithm / "hf", transformers_weights=None)
        with pytest.raises(AttributeError, match="weight"):
            load_decoder(output / algorithm / "hf")
        return
    reloaded = load_decoder(output / algorithm / "hf")
    with torch.no_grad():
        reloaded(TOKENS, use_cache=False)
        for module in reloaded.modules():
            module.quantization_enabled = False
        assert distance(*(model(TOKENS, use_cache=False).logits for model in (reloaded, expected))) < 1e-5
    assert "SGLang has not been tried" in " ".join(read_report(output)["notes"]) and "SGLang" not in entry["engines"]


@each_model
@pytest.mark.slow
def test_the_sample_is_what_transformers_generates(name, runs):
    algorithm = "fp8_dynamic" if name == "mamba" else "int4"
    report = run_here(
        runs.job(name, "sample", "output.generate_sample=true", "output.prompt=Why?", algorithm=algorithm)
    )
    ids = tokenizer()("Why?", return_tensors="pt").input_ids
    for answer, folder in {"original": runs.models[name], algorithm: runs.scratch / f"{name}-sample/hf"}.items():
        made = load_decoder(folder).generate(ids, max_new_tokens=30, do_sample=False, eos_token_id=1)
        assert report["sample"]["answers"][answer] == tokenizer().decode(made[0, len(ids[0]) :], True)


@torch.no_grad()
def test_propagation_schemes_and_ignore_lists_work_together(runs):
    settings = "quantization.propagate=true", "quantization.ignore=h.1.mlp", "quantization.bits=8"
    job = runs.job("bloom", "mixed", *settings, algorithm="int4_gptq")
    run_here(build_job(job.model_dump(), {"quantization.overrides": [{"match": "h.2.*", "algorithm": "fp8_dynamic"}]}))
    reloaded = load_decoder(runs.scratch / "bloom-mixed/hf")
    schemes = [getattr(layer.mlp.dense_h_to_4h, "quantization_scheme", None) for layer in layers_of(reloaded)]
    assert [scheme and scheme.weights.type for scheme in schemes] == ["int", None, "float"]
    assert distance(reloaded(TOKENS).logits, load_decoder(runs.models["bloom"])(TOKENS).logits) < 0.05


def test_the_plan_needs_no_torch_and_knows_the_size(runs):
    flags = "--model", runs.models["opt"], "--algorithm", "fp8", "--output", runs.scratch / "unused"
    result = quantrun("plan", *flags, PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0 and "torch" not in imported(result)
    assert "vLLM has not been tried" in result.stdout
    plan = make_plan(runs.job("opt", "planned", algorithm="fp8"))
    written = sum(file.stat().st_size for file in (runs.output("alone")["opt"] / "fp8/hf").iterdir())
    assert checkpoint_bytes(plan, plan.targets[0]) == pytest.approx(written, rel=0.05)


def test_a_format_that_only_untried_engines_load_needs_one_named(runs):
    with pytest.raises(Refusal, match=r"has not been tried with this model type.* --engine vllm"):
        make_plan(runs.job("granite", "refused", "output.formats=modelopt", algorithm="fp8"))
    plan = make_plan(runs.job("granite", "named", "output.formats=modelopt", "output.engine=vllm", algorithm="fp8"))
    assert plan.targets[0].engines == ("vLLM",) and "vLLM has not been tried" in plan.warnings[0]


_CARRIES_STATE = (
    "first.mlp.register_forward_hook(lambda _, __, output: setattr(self, 'kept', output)); "
    "last.mlp.register_forward_hook(lambda _, __, output: output + self.kept)"
)
UNFIT = {
    "state": (_CARRIES_STATE, "a layer at a time"),
    "another layer's weight": (
        "last.mlp.register_forward_hook(lambda _, __, output: output + output @ first.self_attn.q_proj.weight)",
        "a layer at a time",
    ),
    "changes weights": (
        "last.register_forward_pre_hook(lambda *_: first.mlp.up_proj.weight.mul_(2).numel() and None)",
        "changes its weights as it runs",
    ),
    "loops": (
        "self.model.forward = lambda f=self.model.forward, **inputs: f(inputs_embeds=f(**inputs)[0], use_cache=False)",
        "once each, in their order",
    ),
    "missing tensor": ("self.extra = torch.nn.Parameter(torch.ones(3))", "the tensor extra, which its weight files"),
    "fails": ("last.mlp.act_fn = None", "failed on a few tokens with TypeError"),
}


@pytest.mark.parametrize("case", UNFIT)
def test_a_model_that_cannot_be_run_in_windows_is_refused(case, tmp_path):
    model = save_with_own_code(tmp_path / "model", UNFIT[case][0])
    with pytest.raises(Refusal, match=UNFIT[case][1]):
        try_model_and_choose_samples(make_plan(make_job(model, tmp_path / "out", TRUSTING)))


_EXPERT_MODULES = (
    "kind, last.mlp = type(last.mlp), torch.nn.Module(); "
    "last.mlp.experts = torch.nn.ModuleList(kind(config) for _ in range(2)); "
    "last.mlp.forward = lambda x, experts=last.mlp.experts: sum(torch.zeros_like(x).index_put("
    "(mask,), expert(x[mask])) for expert, mask in zip(experts, (x[..., 0] > 0, x[..., 0] <= 0)))"
)
ODD = {
    "looks ahead": "last.mlp.register_forward_hook(lambda _, __, output: output.flip(1))",
    "mixes samples": "first.mlp.register_forward_hook(lambda _, __, output: output - output.mean(0))",
    "twice": "last.mlp.forward = lambda x, forward=last.mlp.forward: forward(forward(x))",
    "positions first": "last.mlp.forward = lambda x, f=last.mlp.forward: f(x.transpose(0, 1)).transpose(0, 1)",
}


@pytest.mark.parametrize("case", ODD)
@torch.no_grad()
def test_a_model_that_padding_would_mislead_gets_the_scales_of_its_samples_alone(case, runs, tmp_path):
    model = save_with_own_code(tmp_path / "model", ODD[case])
    run_here(make_job(model, tmp_path / "out", TRUSTING, algorithm="fp8", data=runs.data))
    plain, largest = load_decoder(model), []
    plain.model.layers[2].mlp.down_proj.register_forward_pre_hook(lambda _, given: largest.append(given[0].abs().max()))
    for ids in runs.samples:
        plain(torch.tensor([ids]), use_cache=False)
    scale = journalled(tmp_path / "out", "fp8")[0]["model.layers.2.mlp.down_proj"].input_scale
    assert float(scale) == pytest.approx(float(max(largest)) / 448, rel=1e-5)


def test_nothing_is_folded_through_a_clamp_that_only_one_layer_has(tmp_path):
    change = (
        "[vars(layer.mlp).update(limit=1.0 if number == 3 else 1e30, forward=lambda x, m=layer.mlp: "
        "m.down_proj(m.gate_proj(x) * m.up_proj(x).clamp(max=m.limit))) "
        "for number, layer in enumerate(self.model.layers)]"
    )
    model = save_with_own_code(tmp_path / "model", change, layers=5)
    plan, _ = try_model_and_choose_samples(make_plan(make_job(model, tmp_path / "out", TRUSTING, algorithm="int4_awq")))
    assert [bool(layer.group("down").fed_by) for layer in plan.source.architecture.by_layer] == [1, 1, 1, 0, 1]


def test_experts_that_are_modules_of_their_own_get_the_scales_of_their_tokens(runs, tmp_path):
    model, out = save_with_own_code(tmp_path / "model", _EXPERT_MODULES), tmp_path / "out"

    def add_experts(tensors):
        for name in [name for name in tensors if name.startswith("model.layers.2.mlp.")]:
            weight = tensors.pop(name)
            tensors |= {name.replace("mlp.", f"mlp.experts.{n}."): weight.roll(n, 0) for n in range(2)}

    edit_tensors(model, add_experts)
    run_on_ranks(2, [make_job(model, out, TRUSTING, "parallel.tp=2", algorithm="fp8", data=runs.data)], tmp_path)
    plain, seen = load_decoder(model), []
    for expert in plain.model.layers[2].mlp.experts:
        expert.down_proj.register_forward_pre_hook(lambda _, given: seen.append(given[0].detach()))
    for ids in runs.samples:
        plain(torch.tensor([ids]), use_cache=False)
    linear = journalled(out, "fp8")[0]["model.layers.2.mlp.experts.1.down_proj"]
    assert float(linear.input_scale) == pytest.approx(float(torch.cat(seen).abs().max()) / 448, rel=1e-5)


@pytest.mark.parametrize("model_type", ["diffllama", "cpmant"])
@pytest.mark.slow
def test_the_census_passes_types_that_were_once_misread(model_type):
    """One makes parameters on the CPU whatever the default device. The other ties a head to no known embedding."""
    assert examine(model_type).result == "pass"


def test_linears_that_servers_would_fuse_wrongly_are_left_alone(tmp_path):
    change = "last.mlp.forward = lambda x, m=last.mlp: m.down_proj(m.gate_proj(x) * m.up_proj(-x))"
    report = run_here(make_job(save_with_own_code(tmp_path / "model", change), tmp_path / "out", TRUSTING))
    quantized = journalled(tmp_path / "out", "int4_gptq")[0]
    assert [layer for layer in range(3) if f"model.layers.{layer}.mlp.up_proj" in quantized] == [0, 1]
    assert "a linear of another input" in " ".join(report["notes"])


@torch.no_grad()
def test_state_does_not_matter_without_calibration(tmp_path):
    model = save_with_own_code(tmp_path / "model", _CARRIES_STATE)
    settings = TRUSTING, "evaluation.enabled=null", "evaluation.samples=3"
    report = run_here(make_job(model, tmp_path / "out", *settings, algorithm="int8_weight"))
    expected = independent_figures(
        load_decoder(model), load_decoder(tmp_path / "out/hf"), held_out_tokens(tmp_path / "out")
    )
    # Its tied head is sure of each token's own id, so only the perplexity shows the difference.
    measured = report["evaluation"]["results"]["int8_weight"]
    assert measured["perplexity"] == pytest.approx(expected["perplexity"], rel=5e-5) != measured["source_perplexity"]
    assert 0 < distance(*(load_decoder(folder)(TOKENS).logits for folder in (tmp_path / "out/hf", model))) < 0.03


def test_a_mask_that_a_models_own_code_keeps_arrives(tmp_path):
    model = save_with_own_code(
        tmp_path / "model", "last.attn = torch.nn.Module(); last.attn.register_buffer('bias', torch.zeros(2))"
    )
    edit_tensors(model, lambda tensors: tensors.update({"model.layers.2.attn.bias": torch.ones(2)}))
    run_here(make_job(model, tmp_path / "out", TRUSTING, algorithm="fp8_dynamic"))
    assert load_decoder(tmp_path / "out/hf").model.layers[2].attn.bias.tolist() == [1, 1]


def test_packed_weights_that_a_models_code_fails_on_need_another_engine(runs):
    job = make_job(runs.models["mamba"], runs.scratch / "unused", algorithm="int4")
    with pytest.raises(Refusal, match=r"not packed.* Say what will load it: --engine vllm"):
        try_model_and_choose_samples(make_plan(job))


def test_transformers_has_no_scale_for_each_token_of_a_flattened_batch(runs):
    with pytest.raises(Refusal, match=r"one scale for the batch.* --engine vllm"):
        try_model_and_choose_samples(make_plan(runs.job("opt", "unused", algorithm="int8_dynamic")))


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_transformers_agrees_with_the_jobs_evaluation(name, runs):
    algorithms = "fp8_dynamic" if name in ("opt", "mamba") else "fp8_dynamic,int8_dynamic,int8_weight"
    job = runs.job(name, "evaluated", "evaluation.enabled=null", "evaluation.samples=4", algorithm=algorithms)
    report = run_here(job.changed(data={"source": None}))
    samples = held_out_tokens(runs.scratch / f"{name}-evaluated")
    for entry in report["checkpoints"]:
        expected = independent_figures(load_decoder(runs.models[name]), load_decoder(Path(entry["path"])), samples)
        measured = report["evaluation"]["results"][entry["algorithm"]]["kl"]
        assert measured == pytest.approx(expected["kl"], rel=0.25, abs=1e-7)


def test_a_models_code_runs_only_when_trusted_and_is_part_of_its_identity(tmp_path):
    model = save_with_own_code(tmp_path / "model")
    job = make_job(model, tmp_path / "out", TRUSTING)
    before = make_plan(job).source.fingerprint()
    with (model / "modeling_own.py").open("a") as code:
        code.write(f"\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n")
    assert make_plan(job).source.fingerprint() != before
    with pytest.raises(Refusal, match="then pass --trust-remote-code"):
        try_model_and_choose_samples(make_plan(make_job(model, tmp_path / "out")))
    assert not (tmp_path / "ran").exists()
    try_model_and_choose_samples(make_plan(job))
    assert (tmp_path / "ran").exists()


def _add_expert(tensors):
    tensors["model.layers.0.mlp.experts.0.w1.weight"] = torch.ones(4, 4)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda model: edit_tensors(model, _add_expert), "the linears w1, which is no known set"),
        (lambda model: edit_config(model, model_type=None), "must be the name of a model type"),
        (lambda model: edit_config(model, model_type="unheard_of"), "which transformers .* lacks"),
        (
            lambda model: edit_config(model, num_hidden_layers=4),
            "the layer model.layers.3, which its weight files lack",
        ),
        (lambda model: edit_config(model, intermediate_size=64), r"config calls for \[64, 64\]"),
        (mark_as_quantized, "already quantized"),
    ],
)
def test_other_kinds_of_model_are_refused(damage, message, tmp_path):
    damage(model := save_decoder(tmp_path / "model", "granite"))
    with pytest.raises(Refusal, match=message):
        try_model_and_choose_samples(make_plan(make_job(model, tmp_path / "out")))


@pytest.mark.parametrize(
    "name",
    ["model.decoder.layers.1.fc1.weight_scale", "model.decoder.layers.1.fc1.bias", "model.decoder.project_in.weight"],
)
def test_verification_finds_a_changed_tensor_or_config(name, runs, tmp_path):
    run_here(make_job(runs.models["opt"], tmp_path, algorithm="int8_weight"))
    edit_tensors(tmp_path / "hf", lambda tensors: tensors[name].mul_(2))
    (fault,) = verify_checkpoint(tmp_path / "hf", source_of(runs.models["opt"])).faults
    assert name.rpartition(".")[0] in str(fault)
    edit_config(tmp_path / "hf", do_layer_norm_before=False)
    assert "do_layer_norm_before" in str(verify_checkpoint(tmp_path / "hf", source_of(runs.models["opt"])).faults)


def test_a_parameter_that_is_named_like_a_scale_is_not_checked_as_one(tmp_path):
    model = save_with_own_code(tmp_path / "model", "self.model.residual_scale = torch.nn.Parameter(torch.ones(1))")
    edit_tensors(model, lambda tensors: tensors.update({"model.residual_scale": torch.tensor([-0.1])}))
    assert run_here(make_job(model, tmp_path / "out", TRUSTING, algorithm="int8_weight"))["checkpoints"]


@pytest.mark.parametrize("algorithm", ["int4", "int4_gptq"])
def test_a_type_that_transformers_lacks_asks_for_an_upgrade(algorithm, model, tmp_path):
    edit_config(model, model_type="llama9", architectures=["Llama9ForCausalLM"])
    message = rf"type 'llama9', which transformers {transformers.__version__} lacks\. Upgrade it"
    fail(make_job(model, tmp_path / "out", algorithm=algorithm), Refusal, message)
    with pytest.raises(Refusal, match=message):
        load(model)


def test_a_part_that_transformers_lacks_asks_for_an_upgrade(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llava", "text_config": {"model_type": "llama9"}}))
    with pytest.raises(Refusal, match=r"type 'llama9', which transformers .* Upgrade it"):
        load(tmp_path)
