"""vLLM's loader on the further families."""

import json

import pytest
import torch

from tests.formats.test_real_readers import run_reader
from tests.support.families import CONFIGS, save_family
from tests.support.jobs import ANY_ENGINE, make_job, run_here
from tests.support.marks import for_release, selected

pytestmark = pytest.mark.slow

MIXTURES = ["mixtral", "qwen3_moe", "llama4_text", "llama4"]
# (family, algorithm, format). vLLM has no layer for int4 experts on a CPU.
CASES = [
    *((family, "fp8", format_name) for family in CONFIGS for format_name in ("hf", "modelopt")),
    *((family, name, "hf") for family in CONFIGS if family not in MIXTURES for name in ("int4_gptq", "int8_sq")),
]
CASES += [("gpt2", "int4_awq", "gptq")]
# Each family is loaded in FP8 on every run, and so are the other cases of three families.
OF_RELEASE = [case for case in CASES if case[1:] != ("fp8", "hf") and case[0] not in ("phi3", "gpt2", "qwen3_moe")]
REFUSED = [("mixtral", "int8_sq", "hf"), ("mixtral", "fp8_dynamic", "modelopt")]


def ignored_in(family):
    return "h.1.attn.c_proj" if family == "gpt2" else "layers.1.self_attn.o_proj"


@pytest.fixture(scope="module")
def loaded(tmp_path_factory, request):
    scratch, folders = tmp_path_factory.mktemp("vllm"), {}
    models = {family: save_family(scratch / family, family, torch.bfloat16) for family in CONFIGS}
    for case in selected(request, "case"):
        family, algorithm, format_name = case
        settings = f"output.formats={format_name}", f"quantization.ignore=*.{ignored_in(family)}", "data.samples=2"
        engines = f"{ANY_ENGINE},trtllm"
        cache = ["quantization.kv_cache=fp8"] * (algorithm == "fp8")
        report = run_here(
            make_job(models[family], scratch / "-".join(case), *settings, *cache, engines, algorithm=algorithm)
        )
        assert ("vLLM" in report["checkpoints"][0]["engines"]) == (case in CASES)
        folders[case] = scratch / "-".join(case) / format_name
    # With a group that has no members, for transformers.
    job = make_job(models["qwen3_moe"], scratch / "plain-experts", "quantization.ignore=*.experts", algorithm="int4")
    folders["plain-experts"] = run_here(job)["checkpoints"][0]["path"]
    run_reader("vllm", "vllm_loader.py", scratch / "results.json", *folders.values())
    return {case: json.loads((scratch / "results.json").read_text())[str(folder)] for case, folder in folders.items()}


@pytest.mark.parametrize("case", for_release(CASES, OF_RELEASE), ids="-".join)
def test_vllm_fills_every_parameter(case, loaded):
    found = loaded[case]
    assert "error" not in found, found["error"]
    optional = ("q_scale", "prob_scale", "q_zero_point", "k_zero_point", "v_zero_point")
    optional += () if case[1] == "fp8" else ("attn.k_scale", "attn.v_scale")
    assert [name for name in found["unfilled"] if not name.endswith(optional)] == []
    decoder = {name: dtype for name, dtype in found["dtypes"].items() if "vis" not in name and "connector" not in name}
    plain = [
        name for name, dtype in decoder.items() if name.endswith(("proj.weight", "w13_weight")) and "bfloat16" in dtype
    ]
    assert len(plain) == 1 and plain[0].endswith(f"{ignored_in(case[0])}.weight")


def test_vllm_takes_unquantized_experts_as_they_are_laid_out_for_transformers(loaded):
    found = loaded["plain-experts"]
    assert "error" not in found, found["error"]
    assert {dtype for name, dtype in found["dtypes"].items() if name.endswith("w13_weight")} == {"torch.bfloat16"}
    assert [name for name in found["unfilled"] if "proj" in name or "experts" in name] == []


@pytest.mark.parametrize("case", REFUSED, ids="-".join)
def test_what_vllm_is_said_to_refuse_it_does(case, loaded):
    assert "moe" in loaded[case]["traceback"].lower()
