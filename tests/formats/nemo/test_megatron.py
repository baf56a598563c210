"""The installed megatron-core and modelopt as judges of the `nemo` format, and as writers of Megatron-Bridge's."""

import json
import shutil

import pytest
import torch
import yaml

from quantrun.models.configs import read_numerics
from tests.support.exports import journalled
from tests.support.jobs import make_job, run_here
from tests.support.judges import SHAPE, ask
from tests.support.megatron_on_cpu import PROMPT
from tests.support.models import load_model, read_tensors, save_model
from tests.support.served import assert_restored, distance, quantized_logits

pytestmark = pytest.mark.slow

# SmolLM2-135M's, but for its depth and vocabulary.
SMOL = {
    "num_hidden_layers": 3,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "initializer_range": 0.02,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100000.0},
}
KV, GROUPS = "quantization.kv_cache=fp8", "quantization.group_size=32"
# (variant, algorithm, *settings)
QUANTIZED = [
    ("llama", "fp8", KV),
    ("llama", "kv_fp8"),
    ("llama-biased", "int8", "quantization.ignore=model.layers.1.mlp"),
    ("qwen2", "int8_sq"),
    ("qwen3", "block_fp8", GROUPS, KV),
    ("qwen3", "int4", GROUPS),
    ("llama", "int4_awq", GROUPS, KV),
    ("qwen2", "w4a8_awq", GROUPS),
    ("llama", "int4_gptq", GROUPS, "output.nemo_tp=2"),
]
PLAIN = {"use_sliding_window": False, "num_key_value_heads": 2}
LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


def to_nemo(model, output, algorithm="no_quant", *settings):
    run_here(make_job(model, output, "output.formats=nemo", *settings, algorithm=algorithm))
    return output / "nemo"


def to_hf(model, output):
    run_here(make_job(model, output, algorithm="no_quant"))
    return output / "hf"


def assert_same_model(folder, original):
    got, expected = read_tensors(folder), read_tensors(original)
    assert got.keys() == expected.keys()
    assert all(got[name].dtype == expected[name].dtype and got[name].equal(expected[name]) for name in got)
    configs = [json.loads((path / "config.json").read_text()) for path in (folder, original)]
    assert read_numerics(configs[0]) == read_numerics(configs[1])
    for key in ("model_type", "tie_word_embeddings", "max_position_embeddings", "vocab_size"):
        assert configs[0][key] == configs[1][key]
    with torch.no_grad():
        assert load_model(folder)(PROMPT).logits.equal(load_model(original)(PROMPT).logits)


@pytest.fixture(scope="module")
def judged(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("megatron")
    smol = to_nemo(save_model(scratch / "smol", **SMOL), scratch / "smol-out")
    tasks = {"smol": ("restore", {"folder": smol, "tp": 1})}
    for number, (variant, algorithm, *settings) in enumerate(QUANTIZED):
        model = save_model(scratch / f"model{number}", variant, **SHAPE | PLAIN)
        folder = to_nemo(model, scratch / f"out{number}", algorithm, *settings)
        tasks |= {f"{number} at {tp}": ("restore", {"folder": folder, "tp": tp}) for tp in (1, 2)}
    fp4 = to_nemo(scratch / "model0", scratch / "fp4", "nvfp4", "quantization.kv_cache=nvfp4")
    tasks["nvfp4"] = "restore", {"folder": fp4, "tp": 2, "can_run": False}
    rope = {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **LLAMA3}, "max_position_embeddings": 2**15}
    plain = to_nemo(save_model(scratch / "trained", "llama-biased", **SHAPE | PLAIN | rope), scratch / "plain")
    for apart in (False, True):
        iteration = scratch / f"run-{apart}" / "iter_0000007"
        tasks[f"bridge {apart}"] = (
            "save_as_bridge",
            {"folder": plain, "destination": iteration, "tp": 2, "apart": apart},
        )
    return scratch, ask("megatron_judge.py", tasks, scratch)


def test_smollm2s_shape_goes_to_nemo_and_back_and_megatron_agrees(judged, tmp_path):
    scratch, results = judged
    assert_same_model(to_hf(scratch / "smol-out" / "nemo", tmp_path), scratch / "smol")
    with torch.no_grad():
        assert distance(results["smol"]["logits"], load_model(scratch / "smol")(PROMPT).logits) < 1e-5


@pytest.mark.parametrize("variant", ["llama", "llama-biased", "mistral", "qwen2", "qwen3"])
def test_every_family_goes_to_nemo_and_back(variant, converted, tmp_path):
    model, checkpoint = converted(variant)
    assert_same_model(to_hf(checkpoint, tmp_path), model)
    for name in ("tokenizer.json", "chat_template.jinja", "generation_config.json"):
        assert (tmp_path / "hf" / name).read_bytes() == (model / name).read_bytes()


@pytest.mark.parametrize("rope", [{"rope_type": "linear", "factor": 2.0}, {"rope_type": "llama3", **LLAMA3}], ids=str)
def test_rope_scaling_and_bfloat16_survive(rope, tmp_path):
    rope = {**rope, "rope_theta": 5e5}
    model = save_model(tmp_path / "model", dtype=torch.bfloat16, rope_parameters=rope, max_position_embeddings=2**15)
    assert_same_model(to_hf(to_nemo(model, tmp_path / "nemo"), tmp_path / "back"), model)


@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("case", QUANTIZED, ids=" ".join)
def test_todays_modelopt_restores_an_export_with_the_quantized_models_logits(case, tp, judged):
    (scratch, results), number, algorithm = judged, QUANTIZED.index(case), case[1]
    restored, model = results[f"{number} at {tp}"], scratch / f"model{number}"
    assert restored["quantizers"] == {"kv_fp8": 0, "int8": 6}.get(algorithm, 8)
    expected = quantized_logits(model, scratch / f"out{number}", algorithm, PROMPT)
    assert_restored(restored["logits"], expected, algorithm)


def test_todays_modelopt_restores_nvfp4_with_its_kv_cache(judged):
    scratch, results = judged
    scale = journalled(scratch / "fp4", "nvfp4")[1]["model.layers.1.self_attn.v_scale"]
    amax = results["nvfp4"]["amaxes"]["decoder.layers.1.self_attention.core_attention.v_bmm_quantizer._amax"]
    assert (results["nvfp4"]["quantizers"], float(amax)) == (8, pytest.approx(float(scale) * 6 * 448))


@pytest.mark.parametrize("apart", [False, True], ids=["stacked", "per-layer"])
def test_a_megatron_bridge_run_is_read(apart, judged, tmp_path):
    scratch = judged[0]
    run, model = scratch / f"run-{apart}", scratch / "trained"
    settings = yaml.safe_load((scratch / "plain" / "nemo" / "context" / "model.yaml").read_text())["config"]
    settings = {key: value for key, value in settings.items() if key not in ("scale_factor", "generation_config")}
    settings |= {
        "_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider",
        "activation_func": {"_call_": False, "_target_": "torch.nn.functional.silu"},
        "rope_scaling": True,
        "rope_scaling_factor": 32.0,
    }
    (run / "iter_0000007" / "run_config.yaml").write_text(yaml.safe_dump({"model": settings, "peft": None}))
    shutil.copytree(model, run / "iter_0000007" / "tokenizer", ignore=shutil.ignore_patterns("model*", "config.json"))
    (run / "iter_0000009").mkdir()
    assert_same_model(to_hf(run, tmp_path), model)
