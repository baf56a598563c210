"""What is written without --engine, transformers either reads as the job measured it, or fails on."""

import json
from contextlib import suppress

import pytest
import torch

from quantrun import load
from quantrun.config.file import build_job
from quantrun.errors import Refusal
from quantrun.export.command import export_later
from quantrun.formats.engines import schemes_of
from quantrun.formats.registry import FORMATS
from quantrun.plan.plan import make_plan
from quantrun.quant.algorithms import ALGORITHMS as BY_NAME
from tests.support.accuracy import held_out_tokens, independent_figures
from tests.support.current_types import save_current
from tests.support.families import CONFIGS, auto_class, save_family
from tests.support.jobs import errors, make_job, quantrun, run_here
from tests.support.marks import for_release
from tests.support.models import edit_tensors, save_model
from tests.support.served import logit_distance

EVALUATING = "evaluation.enabled=null", "evaluation.samples=24"
# One for each scheme. transformers takes FP4 only in bfloat16, whose own noise would hide the loss of 8 bits.
ALGORITHMS = {
    torch.float32: (
        "fp8",
        "fp8_dynamic",
        "block_fp8",
        "int8_sq",
        "int8_dynamic",
        "int8_weight",
        "int4",
        "w4a8_awq",
        "kv_fp8",
    ),
    torch.bfloat16: ("nvfp4", "nvfp4_weight", "mxfp4"),
}
# These have no algorithm of their name, or are compared in fewer families.
FURTHER = {
    torch.float32: "fp8_weight fp8_tensor_dynamic fp8_tensor_weight w4a8_dynamic w4a8_int8 w4a4",
    torch.bfloat16: "nvfp4_32_weight nvfp4_32_fp8 mxfp4_weight mxfp4_fp8 mxfp4_fp8_dynamic mxfp6_weight mxfp6_mxfp8 "
    "mxfp8 mxfp8_weight",
}
FURTHER_REFUSED = {
    "qwen3_moe": ("w4a4", "nvfp4_32_weight", "nvfp4_32_fp8", "mxfp8", "mxfp8_weight"),
    "llama4_text": ("w4a8_int8", "w4a4"),
}
BY_CHANNEL = "quantization.group_size=channel"
STACKING = ("mixtral", "qwen3_moe")
REFUSED = {
    **{family: {"block_fp8", "int8_sq", *ALGORITHMS[torch.bfloat16]} for family in STACKING},
    **{family: {"kv_fp8", "int8_dynamic"} for family in ("llama4", "llama4_text")},
    "gpt2": {name for names in ALGORITHMS.values() for name in names},
}


def test_every_scheme_is_among_those_compared():
    compared = {BY_NAME[name].scheme for names in ALGORITHMS.values() for name in names}
    assert compared | {*" ".join(FURTHER.values()).split()} == {*schemes_of("hf")}


def in_transformers(folder):
    family = json.loads((folder / "config.json").read_text())["model_type"]
    return auto_class(family).from_pretrained(folder, dtype="auto", attn_implementation="eager").eval()


def assert_agrees(source, checkpoint, output, result):
    kl = independent_figures(in_transformers(source), in_transformers(checkpoint), held_out_tokens(output))["kl"]
    expected = result["kl_in_transformers"] or result["kl"]
    assert 0.8 * expected < kl < 1.25 * expected, (checkpoint, kl, result)


def is_planned(job):
    with suppress(Refusal):
        return bool(make_plan(job))
    return False


def save_source(source, family, dtype):
    if family == "llama":
        save_model(source, dtype=dtype, hidden_size=128, intermediate_size=256, num_hidden_layers=2)
    else:
        save_family(source, family, dtype)
    # A tied head would otherwise be sure of each token's own id, whatever the layers do.
    edit_tensors(source, lambda tensors: [w.mul_(0.04) for name, w in tensors.items() if "embed_tokens" in name])
    return source


@pytest.mark.slow
@pytest.mark.parametrize("family", for_release(["llama", "qwen3_moe", "phi3", "llama4_text"], ["phi3", "llama4_text"]))
@pytest.mark.parametrize(("dtype", "scheme"), [(d, name) for d in FURTHER for name in FURTHER[d].split()], ids=str)
def test_transformers_agrees_in_the_further_schemes(dtype, scheme, family, tmp_path):
    source, out = save_source(tmp_path / "source", family, dtype), tmp_path / "out"
    job = make_job(source, out, *EVALUATING, "quantization.algorithm=null", f"quantization.scheme={scheme}")
    assert is_planned(job) == (scheme not in FURTHER_REFUSED.get(family, ()))
    if is_planned(job):
        (result,) = run_here(job)["evaluation"]["results"].values()
        assert_agrees(source, out / "hf", out, result)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", *CONFIGS])
@pytest.mark.parametrize("dtype", ALGORITHMS, ids=str)
def test_transformers_agrees_with_the_job_or_fails(dtype, family, tmp_path):
    source, out = save_source(tmp_path / "source", family, dtype), tmp_path / "out"
    written = [name for name in ALGORITHMS[dtype] if is_planned(make_job(source, out, algorithm=name))]
    assert {*written} == {*ALGORITHMS[dtype]} - REFUSED.get(family, set())
    if not written:
        return
    results = run_here(make_job(source, out, *EVALUATING, algorithm=",".join(written)))["evaluation"]["results"]
    for name in written:
        assert_agrees(source, out / name / "hf", out, results[name])
    for name in {"int8_dynamic", "int8_weight"} & {*written} if family in FORMATS["torchao"].model_types else ():
        export_later(out, {"output.formats": "torchao", "quantization.algorithm": name})
        assert_agrees(source, out / name / "torchao", out, results[name])
    others = {"modelopt": ("fp8", "int4", "nvfp4"), "torchao": ("int8_sq",) * (family == "llama")}
    for format_name, names in others.items():
        for name in {*names} & {*written}:
            asked = {"output.formats": format_name, "quantization.algorithm": name, "output.engine": "quantrun"}
            export_later(out, asked)
            with pytest.raises(ValueError, match="transformers would misread this checkpoint"):
                in_transformers(out / name / format_name)


@pytest.mark.parametrize("scheme", ["mxfp6_weight", "mxfp8_weight"])
def test_load_gives_a_float32_model_in_a_format_that_transformers_decodes_to_bfloat16(scheme, tmp_path):
    source = save_source(tmp_path / "source", "llama", torch.float32)
    run_here(make_job(source, tmp_path / "out", "quantization.algorithm=null", f"quantization.scheme={scheme}"))
    assert 0 < logit_distance(load(tmp_path / "out" / "hf"), in_transformers(source)) < 0.2


def mixed_job(source, out, algorithm, *settings, **overrides):
    job = make_job(source, out, *EVALUATING, *settings, algorithm=algorithm)
    listed = [{"match": f"*.{match.replace('__', '.')}*", "algorithm": name} for match, name in overrides.items()]
    return build_job(job.model_dump(), {"quantization.overrides": listed})


@pytest.mark.parametrize("family", STACKING)
@pytest.mark.parametrize(
    ("algorithm", "settings", "overrides"),
    [
        ("int4", ["quantization.ignore=*.experts"], {}),
        ("int8_dynamic", ["quantization.ignore=*.layers.2.*.experts"], {}),
        ("fp8", ["quantization.ignore=*.layers.2.*.experts"], {}),
        ("int4", [], {"self_attn": "fp8_dynamic"}),
        ("int4", [], {"experts": "int8_weight"}),
        ("int4", [], {"experts": "fp8_dynamic"}),
    ],
)
@pytest.mark.slow
def test_experts_that_differ_from_the_rest_are_laid_out_for_transformers(
    family, algorithm, settings, overrides, tmp_path
):
    source, out = save_family(tmp_path / "source", family), tmp_path / "out"
    results = run_here(mixed_job(source, out, algorithm, *settings, **overrides))["evaluation"]["results"]
    assert_agrees(source, out / "hf", out, results[algorithm])


@pytest.mark.parametrize(
    ("family", "algorithm", "settings", "advice"),
    [
        ("gpt2", "int4", [], "Conv1D layers. Say what will load it: --engine vllm or sglang or quantrun."),
        ("mixtral", "nvfp4_weight", [], "experts in nvfp4_weight. Say what will load it: --engine vllm or sglang or"),
        ("mixtral", "int4", ["quantization.symmetric=false"], "zero points. Say what will load it: --engine vllm"),
        ("qwen3_moe", "int4", ["quantization.ignore=*.layers.2.mlp"], "only some are in int4. Say what"),
        ("mixtral", "int8", [], "not run what is measured. Say what will load it: --engine transformers."),
        ("mixtral", "block_fp8", [], "in block_fp8. Say what will load it: --engine quantrun."),
        ("mixtral", "nvfp4", ["output.engine=transformers"], "--engine transformers does not take hf"),
        ("phi3", "w4a8_awq", ["output.engine=vllm"], "vLLM does not load w4a8_awq in this format. Say what"),
        ("mixtral", "int4", ["output.engine=vllm", "quantization.bits=5", BY_CHANNEL], "5 bits only in groups"),
        ("qwen3_moe", "kv_fp8", ["output.engine=sglang"], "SGLang drops this model type's KV scales"),
        ("phi3", "int4", ["output.formats=modelopt", "quantization.group_size=32"], "no engine is known to load"),
    ],
)
def test_what_its_reader_does_not_take_is_refused(family, algorithm, settings, advice, tmp_path):
    with pytest.raises(Refusal) as refusal:
        make_plan(make_job(save_family(tmp_path / "source", family), tmp_path / "out", *settings, algorithm=algorithm))
    assert advice in str(refusal.value) and "--engine" in str(refusal.value)


@pytest.mark.parametrize(
    ("model_type", "algorithm", "format_name", "reason"),
    [
        ("gpt_oss", "fp8", "hf", "does not take gpt-oss's experts"),
        ("deepseek_v3", "kv_fp8", "hf", "drops the KV scales of latent attention"),
        ("qwen4_exp", "kv_fp8", "hf", "takes no KV scales"),
        ("qwen4_exp", "nvfp4", "modelopt", "takes this model type's q, k and v only unquantized"),
        ("minimax_m3_vl", "fp8", "hf", "fails on per-tensor scales, as fp8 has"),
        ("minimax_m3_vl", "nvfp4", "modelopt", "fails on per-tensor scales, as nvfp4 has"),
    ],
)
def test_vllm_is_not_promised_what_its_models_do_not_load(model_type, algorithm, format_name, reason, tmp_path):
    settings, model = ("output.engine=vllm", f"output.formats={format_name}"), save_current(tmp_path / "m", model_type)
    with pytest.raises(Refusal, match=f"vLLM {reason}"):
        make_plan(make_job(model, tmp_path / "out", *settings, algorithm=algorithm))


@pytest.mark.parametrize(("algorithm", "settings"), [("fp8_dynamic", []), ("fp8", ["quantization.ignore=*.self_attn"])])
def test_vllm_is_offered_minimax_m3_without_tensor_scales_in_its_attention(algorithm, settings, tmp_path):
    model = save_current(tmp_path / "m", "minimax_m3_vl")
    plan = make_plan(make_job(model, tmp_path / "out", "output.engine=vllm", *settings, algorithm=algorithm))
    assert "vLLM" in plan.targets[0].engines


@pytest.mark.parametrize("non_experts", ["no_quant", "fp8"])
@pytest.mark.slow_after_first
def test_a_config_names_linears_as_vllm_can_translate_and_fuse_them(non_experts, tmp_path):
    """It translates no regex. Gemma 4's full attention has no v_proj, and vLLM's has."""
    settings = "output.engine=vllm", "output.formats=hf,modelopt", f"quantization.non_experts={non_experts}"
    run_here(make_job(save_current(tmp_path / "m", "gemma4"), tmp_path / "out", *settings, algorithm="nvfp4"))
    for format_name in ("hf", "modelopt"):
        config = json.loads((tmp_path / "out" / format_name / "config.json").read_text())["quantization_config"]
        lists = [config["ignore"], *(group["targets"] for group in config["config_groups"].values())]
        fused = {f"model.language_model.layers.1.self_attn.{kind}_proj" for kind in "qkv"}
        assert [fused <= {*names} for names in lists].count(True) == 1


def test_with_its_engine_named_it_is_written_and_transformers_fails_on_it(tmp_path):
    source, out = save_family(tmp_path / "source", "mixtral"), tmp_path / "out"
    flags = "run", "--model", source, "--algorithm=nvfp4_weight", "--no-eval", "--output", out
    result = quantrun(*flags)
    assert result.returncode == 2 and "--engine vllm" in errors(result.stderr)[0] and not out.exists()
    assert quantrun(*flags, "--engine=SGLang").returncode == 0
    assert "sglang.launch_server" in (out / "hf" / "README.md").read_text()
    with pytest.raises(ValueError, match="Load it in vLLM or SGLang"):
        in_transformers(out / "hf")
    assert 0 < logit_distance(load(out / "hf"), in_transformers(source)) < 0.2


def test_an_export_is_checked_too_and_keeps_the_jobs_engine_where_that_applies(tmp_path):
    source, out = save_family(tmp_path / "source", "mixtral"), tmp_path / "out"
    run_here(make_job(source, out, "output.formats=nemo", "output.engine=nemo", algorithm="nvfp4"))
    with pytest.raises(Refusal, match=r"transformers cannot serve hf.*--engine vllm"):
        export_later(out, {"output.formats": "hf"})
    assert export_later(out, {"output.formats": "modelopt"})[0].engines == ["TensorRT-LLM", "vLLM", "SGLang"]
    assert export_later(out, {"output.formats": "hf", "output.engine": "vllm"})


@pytest.mark.parametrize("engine", ["null", "vllm"])
@pytest.mark.slow_after_first
def test_tuning_ends_with_a_mix_that_the_engine_takes(engine, tmp_path):
    source, out = save_family(tmp_path / "source", "qwen3_moe"), tmp_path / "out"
    settings = *EVALUATING, "tune.target_bits=7", f"output.engine={engine}"
    report = run_here(make_job(source, out, *settings, algorithm="int4"))
    widened = [module for part in report["tuning"]["widened"] for module in part["modules"]]
    assert widened and any("experts" in module for module in widened) == (engine == "vllm")
    if engine == "null":
        assert_agrees(source, out / "hf", out, report["evaluation"]["results"]["int4_tuned"])
