"""vLLM's loader on the further families."""

import json

import pytest
import torch

from tests.exporters.test_real_readers import run_reader
from tests.support.families import CONFIGS, save_family
from tests.support.jobs import make_job, run_here

pytestmark = pytest.mark.slow

# (family, algorithm, format)
CASES = [
    (family, algorithm, format_name)
    for family in CONFIGS
    for algorithm, format_name in [("fp8", "hf"), ("fp8", "modelopt"), ("int4_gptq", "hf"), ("int8_sq", "hf")]
]


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    scratch, folders = tmp_path_factory.mktemp("vllm"), {}
    models = {family: save_family(scratch / family, family, torch.bfloat16) for family in CONFIGS}
    for case in CASES:
        family, algorithm, format_name = case
        settings = f"output.formats={format_name}", "quantization.ignore=*.layers.1.self_attn.o_proj", "data.samples=2"
        cache = ["quantization.kv_cache=fp8"] * (algorithm == "fp8")
        run_here(make_job(models[family], scratch / "-".join(case), *settings, *cache, algorithm=algorithm))
        folders[case] = scratch / "-".join(case) / format_name
    run_reader("vllm", "vllm_loader.py", scratch / "results.json", *folders.values())
    return {case: json.loads((scratch / "results.json").read_text())[str(folder)] for case, folder in folders.items()}


@pytest.mark.parametrize("case", CASES, ids="-".join)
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
    assert len(plain) == 1 and plain[0].endswith("layers.1.self_attn.o_proj.weight")
