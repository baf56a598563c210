"""vLLM's engine on all that the table of engines says it takes, against quantrun's reading of the same checkpoint.

It runs on the CPU with `tests/support/vllm_kernels.py`, so none of its compiled kernels does.
"""

import json
import re
import shutil
from functools import cache
from typing import NamedTuple

import pytest
import torch
from transformers import AutoTokenizer

import quantrun
from quantrun.api.load import load_decoded
from quantrun.config.names import VLLM
from quantrun.formats.engines import SUPPORT
from quantrun.quant.algorithms import ALGORITHMS
from tests.support.current_types import load_current, save_current
from tests.support.engines import ask_vllm, log_probabilities
from tests.support.families import CONFIGS, save_family
from tests.support.jobs import make_job, run_here
from tests.support.marks import for_release, selected
from tests.support.models import VARIANTS, edit_config, edit_tensors, save_model

pytestmark = pytest.mark.slow

KNOWN = SUPPORT[VLLM]
# Now and then an activation rounds the other way in float32, and all later tokens of its prompt feel that. So there are
# several short prompts, and the median token counts.
PROMPTS = torch.randint(5, 380, (9, 12), generator=torch.Generator().manual_seed(0))
MARGIN = 0.1
KV, HEAD = "quantization.kv_cache=fp8", "quantization.head=same"


class Case(NamedTuple):
    model_type: str
    format: str
    algorithm: str
    settings: tuple[str, ...] = ()

    def __str__(self):
        return "-".join([*self[:3], *(setting.partition(".")[2] for setting in self.settings)])


def of_scheme(format_name, scheme):
    """On a model that also has experts, if vLLM is said to take them."""
    algorithm = {"none": "no_quant", "int8": "int8_sq", "int4": "int4_gptq"}.get(scheme, scheme)
    settings = () if algorithm in ALGORITHMS else ("quantization.algorithm=null", f"quantization.scheme={scheme}")
    takes_experts = scheme in KNOWN.formats[format_name].experts
    return Case("qwen3_moe" if takes_experts else "llama", format_name, algorithm, settings)


def of_type(model_type, format_name):
    """With KV scales and a quantized head, where vLLM is said to take them."""
    is_latent = model_type in ("deepseek_v3", "deepseek_v32", "glm_moe_dsa", "glm5_next")
    settings = [] if is_latent or (model_type, format_name) == ("qwen4_exp", "hf") else [KV]
    settings += [HEAD] * (format_name == "hf" and model_type not in KNOWN.lacks_head)
    settings += ["quantization.ignore=*.experts"] * (model_type == "gpt_oss")
    return Case(model_type, format_name, "fp8", tuple(settings))


SCHEMES = [of_scheme(name, scheme) for name, loads in KNOWN.formats.items() for scheme in loads.schemes]
TYPES = [of_type(model_type, name) for model_type in KNOWN.types for name in ("hf", "modelopt")]
IGNORING = "quantization.ignore=*.layers.0.mlp,*.1.self_attn.[qkv]_proj"
STACKED = [Case("llama4", "modelopt", name, ("output.engine=trtllm,vllm",)) for name in ("fp8", "nvfp4")]
VARIED = [
    Case("llama", "hf", "kv_fp8"),
    Case("llama-biased", "hf", "int4_awq", (IGNORING, HEAD)),
    Case("qwen2", "hf", "int4_gptq", ("quantization.bits=3",)),
    Case("qwen2", "hf", "int4_gptq", ("quantization.bits=5",)),
    Case("llama", "hf", "w4a8_int8", (*of_scheme("hf", "w4a8_int8").settings, "quantization.bits=8")),
    Case("qwen3_moe", "hf", "int4_gptq", ("quantization.symmetric=no",)),
    Case("qwen3_moe", "hf", "int4", ("quantization.ignore=*.experts",)),
    Case("qwen3_moe", "modelopt", "fp8", ("quantization.ignore=*.layers.0.mlp.experts,*.layers.1.mlp",)),
    *(Case("qwen3_moe", name, "nvfp4", ("quantization.non_experts=fp8",)) for name in ("hf", "modelopt")),
    Case("qwen3_moe", "hf", "nvfp4_weight", (HEAD,)),
    Case("qwen3", "gptq", "int4_gptq", (IGNORING,)),
    Case("gpt2", "gptq", "int4_awq"),
    *STACKED,
]
CASES = [*SCHEMES, *TYPES, *VARIED]
IN_CI = "llama", "gpt2", "qwen2_5_vl", "llama4", "gemma4", "granitemoe", "deepseek_v3", "qwen3_5_moe"
OF_RELEASE = [case for case in TYPES if case.model_type not in IN_CI]
# What vLLM is said not to take. The job is told that another engine will.
DROPPED = Case("deepseek_v3", "modelopt", "fp8", (KV, "output.engine=trtllm"))
REFUSED = [
    Case("mixtral", "hf", "int8_sq", ("output.engine=transformers",)),
    *(Case(name, "hf", "fp8", (HEAD, "output.engine=quantrun")) for name in ("gemma2", "qwen3_next", "qwen4_exp")),
]

# The keys that vLLM reads from a release's config, and for which transformers' classes have no default.
ROUTING = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}
RELEASED_KEYS = {
    "qwen3_vl_moe": {"text_config": {"norm_topk_prob": True}},
    "gemma4": {"vision_config": {"default_output_length": 70}},
    "glm4_moe": {"": {"head_dim": 32}},
    "minimax_m2": {"": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True}},
    "deepseek_v32": {"": ROUTING},
    "glm_moe_dsa": {"": ROUTING | {"index_topk_pattern": "FSSF"}},
    "glm5_next": {"text_config": ROUTING | {"mhc": True, "mla_use_nope": True, "indexer_rope_interleave": True}},
    "qwen4_exp": {"text_config": {"output_gate_type": "sigmoid"}, "vision_config": {"deepstack_visual_indexes": []}},
}
SHAPES = {
    **{name: {"mlp_layer_types": ["dense", *["sparse"] * 3]} for name in ("deepseek_v32", "glm_moe_dsa")},
    # vLLM gives each of its sparse layers an indexer.
    "glm5_next": {"text_config": {"indexer_types": ["full"] * 4}},
    # Blocks of 128 fit, and one layer has no experts.
    "qwen3_moe": {"head_dim": 64, "moe_intermediate_size": 128, "intermediate_size": 256, "mlp_only_layers": [1]},
}


def save_type(folder, model_type):
    if model_type in VARIANTS:
        shape = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "head_dim": 64}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
        # vLLM would give every layer of the Qwen 2 its window.
        save_model(folder, model_type, torch.bfloat16, **shape, **heads, use_sliding_window=False)
    elif model_type in CONFIGS.keys() - SHAPES.keys():
        save_family(folder, model_type, torch.bfloat16)
    else:
        save_current(folder, model_type, torch.bfloat16, **SHAPES.get(model_type, {}))
    # A tied head would otherwise be sure of each token's own id, whatever the layers do.
    edit_tensors(folder, lambda tensors: [w.mul_(0.1) for name, w in tensors.items() if "embed_tokens." in name])
    config = json.loads((folder / "config.json").read_text())
    for section, keys in RELEASED_KEYS.get(model_type, {}).items():
        config.get(section, config).update(keys)
    edit_config(folder, **config)
    return folder


def distances(source, checkpoint, found):
    """How far vLLM's log-probabilities are from those of quantrun's decoding, and how far the source's are."""
    expected = log_probabilities(load_decoded(checkpoint, "float32", "cpu", False), PROMPTS)
    original = log_probabilities(load_current(source, attn_implementation="eager"), PROMPTS)
    return [float((each - expected).abs().median()) for each in (torch.tensor(found["logprobs"]), original)]


def with_experts_swapped(checkpoint, folder):
    def swap(tensors):
        for name in [name for name in tensors if ".experts.0." in name]:
            other = name.replace(".experts.0.", ".experts.1.")
            tensors[name], tensors[other] = tensors[other], tensors[name]

    edit_tensors(shutil.copytree(checkpoint, folder), swap)
    return folder


@pytest.fixture(scope="module")
def served(tmp_path_factory, request):
    """For each case: its source, its checkpoint, and what vLLM has made of that."""
    scratch, folders, tasks = tmp_path_factory.mktemp("vllm"), {}, {}
    source = cache(lambda model_type: save_type(scratch / model_type, model_type))
    for number, case in enumerate(dict.fromkeys([*selected(request, "case"), *selected(request, "swapped")])):
        settings = f"output.formats={case.format}", "output.engine=vllm", "data.samples=2", *case.settings
        report = run_here(make_job(source(case.model_type), scratch / str(number), *settings, algorithm=case.algorithm))
        assert (VLLM in report["checkpoints"][0]["engines"]) == (case not in (*REFUSED, DROPPED))
        folders[case] = scratch / str(number) / case.format
        generates = KNOWN.types.get(case.model_type) != "loaded"
        asked = (
            {"dtype": "float32", "prompts": PROMPTS.tolist(), "new_tokens": 2} if generates else {"dtype": "bfloat16"}
        )
        tasks[case] = {"checkpoint": folders[case], **asked}
        if case in selected(request, "swapped"):
            swapped = with_experts_swapped(folders[case], scratch / f"swapped-{number}")
            tasks[case, "swapped"] = tasks[case] | {"checkpoint": swapped}
    found = ask_vllm(tasks, scratch)
    return lambda case, *kind: (source(case.model_type), folders[case], found[(case, *kind) if kind else case])


@pytest.mark.parametrize("case", for_release(CASES, OF_RELEASE), ids=str)
def test_vllm_fills_every_parameter_and_computes_what_quantrun_does(case, served):
    source, checkpoint, found = served(case)
    assert "error" not in found, found["error"]
    # vLLM makes room for these in any quantized model, and leaves them at their defaults.
    optional = r"q_scale|prob_scale|[qkv]_zero_point"
    optional += "" if KV in case.settings or case.algorithm == "kv_fp8" else r"|attn\.[kv]_scale"
    optional += r"|input_(global_)?scale" * (case.algorithm == "nvfp4_weight")
    assert [name for name in found["unfilled"] if not re.search(f"({optional})$", name)] == []
    if KNOWN.types.get(case.model_type) == "loaded":
        assert "torch.float8_e4m3fn" in found["dtypes"].values()
        return

    # The control is the source, which must fail this check.
    of_vllm, of_source = distances(source, checkpoint, found)
    assert of_vllm < (1e-5 if case.algorithm == "no_quant" else MARGIN * of_source)
    assert max(map(len, found["generated"])) == 2


@pytest.mark.parametrize("swapped", [of_scheme("hf", "block_fp8"), of_scheme("modelopt", "nvfp4")], ids=str)
def test_two_swapped_experts_would_show(swapped, served):
    of_vllm, of_source = distances(*served(swapped, "swapped"))
    assert of_vllm > MARGIN * of_source


@pytest.mark.parametrize("case", REFUSED, ids=str)
def test_what_vllm_is_said_to_refuse_it_does(case, served):
    assert ("lm_head" if HEAD in case.settings else "moe") in served(case)[2]["error"].lower()


@pytest.mark.parametrize("case", [DROPPED], ids=str)
def test_it_does_drop_the_kv_scales_of_latent_attention(case, served):
    assert "model.layers.0.self_attn.mla_attn.mla_attn.k_scale" in served(case)[2]["unfilled"]


@pytest.mark.parametrize("case", STACKED, ids=str)
def test_the_experts_that_it_takes_for_tensorrt_llm_are_stacked(case, served):
    assert b"experts.gate_up_proj_weight_scale" in (served(case)[1] / "model.safetensors").read_bytes()


@pytest.mark.release
@pytest.mark.parametrize(
    ("model", "algorithm"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", "int4_gptq"), ("ibm-granite/granite-3.1-1b-a400m-instruct", "int4")],
)
def test_a_trained_model_answers_and_vllm_is_as_near_as_transformers_is_to_itself(model, algorithm, tmp_path):
    run_here(make_job(model, tmp_path, "data.samples=4", "data.seq_len=256", "output.engine=vllm", algorithm=algorithm))
    tokenizer = AutoTokenizer.from_pretrained(folder := tmp_path / "hf")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = torch.tensor([tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]])
    task = {"checkpoint": folder, "dtype": "bfloat16", "prompts": prompt.tolist(), "new_tokens": 10}
    (found,) = ask_vllm({"": task}, tmp_path).values()
    assert "Paris" in tokenizer.decode(found["generated"][0]), found

    loaded, by_attention = quantrun.load(folder), {}
    for attention in ("sdpa", "eager"):
        loaded.set_attn_implementation(attention)
        by_attention[attention] = log_probabilities(loaded, prompt)
    others = torch.tensor(found["logprobs"]), by_attention["eager"]
    of_vllm, of_eager = (float((each - by_attention["sdpa"]).abs().mean()) for each in others)
    print(f"vLLM {of_vllm:.3f}, eager {of_eager:.3f}: {tokenizer.decode(found['generated'][0])!r}")
    assert of_vllm < 1.5 * of_eager
