import pytest

from quantrun.config.file import build_job
from quantrun.errors import Refusal
from quantrun.plan.recipes import resolve_quantization
from quantrun.quant.algorithms import GroupId
from tests.support.models import llama_architecture

MODEL = llama_architecture(12, 512, 1024, 8, 2)


def resolve(architecture=MODEL, **settings):
    job = build_job({"model": "m", "output": "o", "quantization": settings}, {})
    return resolve_quantization(job.quantization, architecture)


def recipes(architecture=MODEL, **settings):
    (candidate,) = resolve(architecture, **settings).candidates
    return candidate.recipes


@pytest.mark.parametrize(("width", "size"), [(1024, 128), (576, 64), (96, 32)])
def test_the_default_group_size_is_the_largest_that_fits(width, size):
    resolved = resolve(llama_architecture(12, 512, width, 8, 2), algorithm="int4_gptq")
    assert resolved.settled["group_size"] == size and f"group size {size}" in resolved.notes[0]


def test_an_ignored_linear_does_not_limit_the_group_size():
    odd = llama_architecture(12, 512, 48, 8, 2)
    with pytest.raises(Refusal, match=r"mlp\.down_proj\. Use --group-size 16"):
        resolve(odd, algorithm="int4")
    assert resolve(odd, algorithm="int4", ignore="*.down_proj").settled["group_size"] == 128


def test_an_algorithm_is_its_scheme_and_method():
    assert recipes(algorithm="int8_gptq") == recipes(scheme="int8_dynamic", method="smoothquant_gptq")


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("model.layers.1", [(1, "qkv"), (1, "o"), (1, "gate_up"), (1, "down")]),
        ("model.layers.1.mlp", [(1, "gate_up"), (1, "down")]),
        ("*.1?.mlp.down_proj.weight", [(10, "down"), (11, "down")]),
        ("*.2.*o_proj, *.3.*o_proj", [(2, "o"), (3, "o")]),
        (r"re:.*\.1{2,3}\.mlp\.(gate|up)_proj$", [(11, "gate_up")]),
    ],
)
def test_patterns_select_by_module_or_tensor_name(ignore, left):
    quantized = recipes(ignore=ignore)
    assert [group for group in MODEL.group_ids() if group not in quantized] == left


def test_an_override_without_effect_is_reported():
    resolved = resolve(ignore="*.mlp", overrides=[{"match": "*.down_proj", "algorithm": "int4"}])
    assert resolved.warnings == ("quantization.overrides[0] decides no linear, so it has no effect.",)


def test_the_last_override_wins_and_one_with_an_algorithm_starts_afresh():
    overrides = [{"match": "*.mlp", "group_size": "channel"}, {"match": "*.down_proj", "algorithm": "int4"}]
    chosen = recipes(algorithm="int4_gptq", bits=3, overrides=overrides)
    assert [str(chosen[GroupId(0, group)].scheme.weights) for group in ("o", "gate_up", "down")] == [
        "int3 per group of 128",
        "int3 per channel",
        "int4 per group of 128",
    ]


@pytest.mark.parametrize(
    "settings",
    [
        {"algorithm": "int4,int4_gptq,nvfp4,block_fp8,int8_sq"},
        {"scheme": "w4a8", "method": "awq_gptq", "overrides": [{"match": "*.mlp", "algorithm": "int4", "bits": 8}]},
    ],
)
def test_the_settled_job_resolves_to_the_same_recipes(settings):
    narrow = llama_architecture(12, 512, 1024, 8, 1)
    first = resolve(narrow, **settings)
    assert resolve(narrow, **settings | first.settled).candidates == first.candidates


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"ignore": "*.q_proj"}, "selects model.layers.0.self_attn.q_proj but not model.layers.0.self_attn.k_proj"),
        ({"overrides": [{"match": "*.up_proj", "algorithm": "int4"}]}, r"overrides\[0\] selects .* Servers fuse"),
        ({"overrides": [{"match": "lm_head", "algorithm": "int4"}]}, "only the linears of decoder layers"),
        ({"overrides": [{"match": "*.mlp", "alpha": 1}]}, "alpha has no effect on fp8"),
        ({"overrides": [{"match": "*.mlp", "algoritm": "int4"}]}, "Did you mean 'algorithm'"),
        ({"overrides": [{"algorithm": "int4"}]}, "needs a 'match' key"),
        ({"overrides": [{"match": "*.mlp", "algorithm": "kv_fp8"}]}, "Pass --kv-cache"),
        ({"ignore": "re:("}, "not a regular expression"),
        ({"ignore": "*"}, "nothing to quantize"),
        ({"algorithm": "nvfp4", "group_size": 32}, "group_size has no effect on nvfp4"),
        ({"algorithm": "int4", "group_size": 0}, "positive whole number, or 'channel'"),
        ({"algorithm": "int4", "bits": 9}, "bits.* 8"),
        ({"algorithm": "block_fp8", "group_size": 256}, "128 outputs of self_attn.k_proj"),
        ({"algorithm": "int4", "scheme": "fp8"}, "both an algorithm and a scheme"),
        ({"method": "gptq"}, "needs quantization.scheme"),
        ({"scheme": "none", "method": "awq"}, "needs a scheme other than"),
        ({"algorithm": "kv_fp8", "kv_cache": "int8"}, "contradicts"),
        ({"algorithm": "fp8,int4_gptq", "propagate": True}, "a single algorithm"),
        ({"propagate": True}, "uses GPTQ or AWQ"),
    ],
)
def test_a_recipe_that_cannot_work_is_refused(settings, message):
    with pytest.raises(Refusal, match=message):
        resolve(**settings)
