"""Megatron-Bridge 0.8 as the judge of the `bridge` format, and as the writer of checkpoints that are read."""

import pytest
import torch
import yaml

import quantrun
from tests.support.families import save_family
from tests.support.jobs import make_job, reader_python, run_here
from tests.support.judges import SHAPE, ask
from tests.support.megatron_on_cpu import PROMPT
from tests.support.models import edit_tensors, load_model, save_model, save_qwen3_moe, tokenizer
from tests.support.served import distance, typical_distance

pytestmark = pytest.mark.release

GROUPS = "quantization.group_size=32"
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
# (model, algorithm, *settings)
EXPORTED = [
    ("llama", "no_quant"),
    ("llama", "fp8", "quantization.kv_cache=fp8"),
    ("llama", "int4_gptq", GROUPS),
    ("mistral", "int8_sq"),
    ("qwen2", "int4_awq", GROUPS),
    ("qwen3", "int8", "quantization.ignore=model.layers.1.mlp"),
    ("mixtral", "no_quant"),
    ("mixtral", "int4_gptq", GROUPS),
    ("qwen3_moe", "no_quant"),
    ("even", "fp8"),
    ("unnormalized", "int4_awq", GROUPS),
]
MX = {"mxint8": ["qwen3_moe"], "mxfp6_e3m2": ["llama", "quantization.kv_cache=nvfp4_cast"]}
CONVERTED = [("llama", "builder"), ("llama", "provider"), ("mistral", "provider"), ("qwen3_moe", "builder")]


def layouts(name):
    return [(1, 1), (2, 1), *[(1, 2)] * (name in ("mixtral", "qwen3_moe", "even", "unnormalized"))]


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    scratch, tasks = tmp_path_factory.mktemp("bridge"), {}
    rope = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "max_position_embeddings": 2**15}
    for variant, settings in {
        "llama": rope,
        "mistral": {},
        "qwen2": {"use_sliding_window": False},
        "qwen3": {},
    }.items():
        save_model(scratch / variant, variant, **SHAPE | settings)
    save_family(scratch / "mixtral", "mixtral")
    for name, normalizes in {"qwen3_moe": True, "unnormalized": False}.items():
        save_qwen3_moe(scratch / name, norm_topk_prob=normalizes)
    # Megatron weighs an expert's activations before it rounds them. A weight of one half changes few FP8 codes.
    even = save_qwen3_moe(scratch / "even", num_experts=2)
    edit_tensors(even, lambda tensors: [tensor.zero_() for name, tensor in tensors.items() if ".gate." in name])
    for number, (name, algorithm, *settings) in enumerate(EXPORTED):
        settings += ["output.formats=bridge,modelopt" if algorithm == "fp8" else "output.formats=bridge,hf"]
        output = scratch / str(number)
        run_here(make_job(scratch / name, output, "output.engine=bridge,quantrun", *settings, algorithm=algorithm))
        for tp, ep in layouts(name):
            tasks[f"{number} {tp} {ep}"] = "restore", {"folder": output / "bridge", "tp": tp, "ep": ep}
    run_here(make_job(scratch / "qwen3_moe", scratch / "fp4", "output.formats=bridge", algorithm="nvfp4"))
    tasks["nvfp4"] = "restore", {"folder": scratch / "fp4" / "bridge", "tp": 1, "ep": 2, "can_run": False}
    for scheme, (name, *settings) in MX.items():
        settings += ["output.formats=bridge", "quantization.algorithm=null", f"quantization.scheme={scheme}"]
        run_here(make_job(scratch / name, scratch / scheme, *settings))
        tasks[scheme] = "restore", {"folder": scratch / scheme / "bridge", "tp": 1, "can_run": False}
    for name, form in CONVERTED:
        arguments = {"model": scratch / name, "destination": scratch / f"{name}-{form}", "tp": 2, "form": form}
        tasks[f"{name} {form}"] = "convert", arguments
    return scratch, ask("bridge_judge.py", tasks, scratch, python=reader_python("bridge"))


@torch.no_grad()
@pytest.mark.parametrize("case", EXPORTED, ids=" ".join)
def test_load_megatron_model_gives_the_quantized_models_logits(case, judged):
    (scratch, results), number = judged, EXPORTED.index(case)
    twin = scratch / str(number) / ("modelopt" if case[1] == "fp8" else "hf")
    expected = quantrun.load(twin, dtype="float32")(PROMPT).logits
    assert (typical_distance(load_model(scratch / case[0])(PROMPT).logits, expected) > 1e-3) == (case[1] != "no_quant")
    for tp, ep in layouts(case[0]):
        restored = results[f"{number} {tp} {ep}"]
        assert bool(restored["quantizers"]) == (case[1] != "no_quant")
        assert typical_distance(restored["logits"], expected) < (1e-3 if case[0] == "even" else 1e-5), (tp, ep)
        assert restored["tokens"] == tokenizer().encode("the cat")


def test_nvfp4_experts_are_restored(judged):
    amaxes = judged[1]["nvfp4"]["amaxes"]
    assert amaxes["decoder.layers.1.mlp.experts.local_experts.1.linear_fc1.weight_quantizer._amax"] > 0


@pytest.mark.parametrize(("scheme", "bits"), [("mxint8", 8), ("mxfp6_e3m2", (3, 2))])
def test_mx_quantizers_are_restored_as_modelopts_presets_make_them(scheme, bits, judged):
    restored = judged[1][scheme]
    of_linears = [found for name, found in restored["formats"].items() if "bmm" not in name]
    assert of_linears == [(bits, {-1: 32, "type": "dynamic", "scale_bits": (8, 0)})] * 2 * restored["quantizers"] != []
    # Only the cast KV cache has any.
    amaxes = [float(amax) for amax in restored["amaxes"].values()]
    assert amaxes == pytest.approx([448] * (scheme == "mxfp6_e3m2") * 2 * SHAPE["num_hidden_layers"])


@torch.no_grad()
@pytest.mark.parametrize(("name", "form"), CONVERTED)
def test_a_model_that_megatron_bridge_converted_is_read(name, form, judged, tmp_path):
    run = judged[0] / f"{name}-{form}"
    described = yaml.safe_load((run / "iter_0000000" / "run_config.yaml").read_text())["model"]
    assert ("_builder_" in described) == (form == "builder")
    run_here(make_job(run, tmp_path, algorithm="no_quant"))
    assert distance(load_model(tmp_path / "hf")(PROMPT).logits, load_model(judged[0] / name)(PROMPT).logits) < 1e-6
