"""Recipes of llmcompressor and ModelOpt, held against what those libraries do with them."""

import json
import re
from collections import Counter
from pathlib import Path

import datasets
import modelopt.torch.quantization as mtq
import modelopt_recipes
import pytest
import yaml
from compressed_tensors.quantization.quant_scheme import PRESET_SCHEMES
from modelopt.recipe import load_recipe
from modelopt.torch.quantization.utils import update_quant_cfg_with_kv_cache_quant

import quantrun
from quantrun.errors import Refusal
from quantrun.formats.verify.checkpoint import verify_checkpoint
from tests.support.current_types import save_current
from tests.support.exports import source_of
from tests.support.families import CONFIGS, save_family
from tests.support.jobs import errors, job_file, make_job, read_report, run_here, weights
from tests.support.jobs import quantrun as command
from tests.support.models import read_tensors, save_model, save_qwen3_moe
from tests.support.recipes import (
    LLMCOMPRESSOR_FILE,
    formats_in_modelopt,
    formats_in_our_plan,
    planned,
    recipe_job,
    run_recipe,
    schemes_in_llmcompressor,
    schemes_in_our_checkpoint,
)

# The libraries take many seconds to import.
pytestmark = pytest.mark.slow

FP8 = {"num_bits": 8, "type": "float", "strategy": "tensor"}
FP8_IN_MODELOPT = {"num_bits": (4, 3), "axis": None}
INT8_ASYMMETRIC = {**FP8, "type": "int", "symmetric": False}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}


def staged(**modifiers):
    return yaml.safe_dump({"a_stage": {"some_modifiers": modifiers}}, sort_keys=False)


def of_linears(scheme, **options):
    return {"targets": ["Linear"], "ignore": ["lm_head"], "scheme": scheme, **options}


def of_groups(*groups, **options):
    return {"ignore": ["lm_head"], "config_groups": {f"g{n}": group for n, group in enumerate(groups)}, **options}


def modelopt_config(quantizer, algorithm="max", **of_inputs):
    entries = [{"quantizer_name": "*", "enable": False}]
    entries += [{"quantizer_name": "*_proj.weight_quantizer", "cfg": quantizer}]
    entries += [{"quantizer_name": "*_proj.input_quantizer", "cfg": quantizer | of_inputs}]
    return {"quant_cfg": entries, "algorithm": algorithm}


LLMCOMPRESSOR = {
    **{name: staged(QuantizationModifier=of_linears(name)) for name, preset in PRESET_SCHEMES.items() if preset},
    "FP8 weights alone": staged(QuantizationModifier=of_groups({"targets": ["Linear"], "weights": FP8})),
    "GPTQ with an ignored block": LLMCOMPRESSOR_FILE,
    "SmoothQuant and GPTQ": staged(SmoothQuantModifier={"smoothing_strength": 0.8}, GPTQModifier=of_linears("W8A8")),
    "AWQ": staged(AWQModifier={}, QuantizationModifier=of_linears("W4A16")),
    "a KV cache": staged(QuantizationModifier=of_linears("FP8", kv_cache_scheme=FP8)),
    "the head": staged(QuantizationModifier=of_linears("W8A16", ignore=[])),
    "the head with options of its own": staged(
        QuantizationModifier=of_groups(
            {"targets": ["Linear"], "weights": INT4},
            {"targets": ["lm_head"], "weights": {**INT4, "num_bits": 6, "group_size": 32}},
            ignore=[],
        )
    ),
    "a name before a pattern before a class": staged(
        QuantizationModifier=of_groups(
            {"targets": ["Linear"], "weights": INT4},
            {"targets": ["re:.*down_proj$"], "weights": {**INT4, "num_bits": 8}},
            {"targets": ["model.layers.1.mlp.down_proj"], "weights": {**INT4, "group_size": 32}},
        )
    ),
    "GPTQ with an earlier modifier's scheme": staged(
        QuantizationModifier=of_linears("W4A16"), GPTQModifier={"dampening_frac": 0.05}
    ),
    "two modifiers": staged(
        GPTQModifier={"targets": ["re:.*mlp.*proj$"], "scheme": "W4A16"},
        QuantizationModifier={"targets": ["re:.*attn.*proj$"], "scheme": "FP8_DYNAMIC"},
    ),
}
# All of its presets, and all of its PTQ recipes that are not for one model.
OF_MODELOPT = sorted(mtq.config.choices)
OF_MODELOPT += sorted(f"general/ptq/{f.stem}" for f in Path(*modelopt_recipes.__path__).glob("general/ptq/*.yaml"))
# With the setting that the refusal names.
REFUSED_OF_MODELOPT = {
    **dict.fromkeys(("FP8_AFFINE_KV_CFG", "NVFP4_AFFINE_KV_CFG"), "bias of the quantizer"),
    "NVFP4_KV_ROTATE_CFG": "rotate of the quantizer",
    "NVFP4_FP8_MHA_CONFIG": "model.embed_tokens",
    "NVFP4_SVDQUANT_DEFAULT_CFG": "algorithm to svdquant",
    **{
        f"general/ptq/iq{kind}{part}": "algorithm to .*imatrix|backend of the quantizer"
        for kind in ("1_m", "1_s", "2_s", "2_xs", "2_xxs")
        for part in ("", "_experts_only")
    },
}
ONLY_IN_BRIDGE = "MXFP6_DEFAULT_CFG", "MXINT8_DEFAULT_CFG", "NVFP4_KV_CFG", "general/ptq/nvfp4_default-kv_nvfp4_cast"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model"), hidden_size=256, intermediate_size=256, num_hidden_layers=2)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return save_qwen3_moe(tmp_path_factory.mktemp("mixture"), moe_intermediate_size=128)


def section_of(source, recipe):
    return yaml.safe_load(planned(source, recipe).job_notes[0].partition("job: ")[2])["quantization"]


@pytest.mark.parametrize("name", LLMCOMPRESSOR)
def test_each_module_gets_llmcompressors_scheme(name, source, tmp_path):
    expected = schemes_in_llmcompressor(source, LLMCOMPRESSOR[name])
    assert expected and schemes_in_our_checkpoint(source, LLMCOMPRESSOR[name], tmp_path) == expected


def test_four_fifths_of_what_modelopt_ships_are_taken():
    assert {*OF_MODELOPT} > REFUSED_OF_MODELOPT.keys() and len(REFUSED_OF_MODELOPT) <= len(OF_MODELOPT) / 5


@pytest.mark.parametrize("name", OF_MODELOPT)
def test_each_module_gets_modelopts_formats_or_the_refusal_names_the_setting(name, source, mixture, tmp_path):
    def by_block(formats):
        """ModelOpt has a list of quantizers for each stack of experts."""
        return {(re.sub(r"(?<=experts).*", "", name), "input" in name, value) for name, value in formats.items()}

    folder = mixture if "experts" in name.lower() else source
    if name in REFUSED_OF_MODELOPT:
        with pytest.raises(Refusal, match=REFUSED_OF_MODELOPT[name]):
            planned(folder, name)
        return
    recipe = load_recipe(name) if "/" in name else getattr(mtq, name)
    config = recipe.quantize.model_dump() if "/" in name else recipe
    if name.endswith("_KV_CFG"):
        config = update_quant_cfg_with_kv_cache_quant({}, config["quant_cfg"])
    settings = ["output.formats=bridge", "output.engine=bridge"] * (name in ONLY_IN_BRIDGE)
    expected, found = formats_in_modelopt(folder, config), formats_in_our_plan(folder, recipe, *settings)
    assert expected and by_block(found) == by_block(expected)
    (checkpoint,) = run_recipe(folder, name, tmp_path, *settings)["checkpoints"]
    assert not verify_checkpoint(tmp_path / checkpoint["format"], source_of(folder)).faults


@pytest.mark.parametrize(
    "model_type", ["mixtral", "llama4_text", "granitemoe", "minimax_m2", "deepseek_v4", "qwen3_5_moe", "nemotron_h"]
)
def test_patterns_go_by_the_names_that_the_library_sees_and_not_by_the_files(model_type, tmp_path):
    save = save_family if model_type in CONFIGS else save_current
    folder, narrow = save(tmp_path, model_type), {**INT4, "group_size": 16}
    in_blocks = r"(mlp|feed_forward|mixer|moe)\..*(gate|up|down)_proj$"
    groups = [{"targets": [rf"re:.*layers\.[02-9]\..*{in_blocks}"], "weights": narrow}]
    groups += [{"targets": [rf"re:.*layers\.1\..*{in_blocks}"], "weights": {**narrow, "num_bits": 8}}]
    recipe = staged(QuantizationModifier=of_groups(*groups, ignore=["re:.*visual"]))
    expected = Counter(weights["num_bits"] for weights, _ in schemes_in_llmcompressor(folder, recipe).values())
    found = Counter(bits for bits, _, _ in formats_in_our_plan(folder, recipe).values())
    assert len(expected) == 2 and found == expected


def test_a_preset_takes_in_linears_that_quantrun_leaves_alone_but_no_other_matrix(tmp_path):
    folder = save_current(tmp_path, "deepseek_v4")
    with pytest.raises(Refusal, match=r"Pass --ignore 'layers\.\*\.attn\.wo_a'") as refusal:
        planned(folder, "FP8_DEFAULT_CFG")
    advised = ",".join(re.findall("--ignore '(.*?)'", str(refusal.value)))
    assert "hc_" not in advised and not planned(folder, "FP8_DEFAULT_CFG", f"quantization.ignore={advised}").warnings


@pytest.mark.parametrize(
    ("recipe", "section"),
    [
        (staged(GPTQModifier=of_linears("W4A16")), {"algorithm": "int4_gptq", "group_size": 128}),
        (
            staged(GPTQModifier=of_linears("W4A16", actorder=None, dampening_frac=0.05)),
            {"algorithm": "int4_gptq", "group_size": 128, "activation_order": False, "damping": 0.05},
        ),
        (
            staged(GPTQModifier=of_groups({"targets": ["Linear"], "weights": {**INT4, "actorder": "weight"}})),
            {"algorithm": "int4_gptq", "group_size": 64},
        ),
        (
            staged(QuantizationModifier=of_groups({"targets": ["Linear"], "weights": {**INT4, "observer": "mse"}})),
            {"algorithm": "int4", "group_size": 64, "scale_search": True},
        ),
        (LLMCOMPRESSOR["SmoothQuant and GPTQ"], {"algorithm": "int8_gptq", "alpha": 0.8}),
        (
            LLMCOMPRESSOR["GPTQ with an earlier modifier's scheme"],
            {"algorithm": "int4_gptq", "group_size": 128, "activation_order": False, "damping": 0.05},
        ),
        (LLMCOMPRESSOR["AWQ"], {"algorithm": "int4_awq", "group_size": 128}),
        (
            staged(AWQModifier={"duo_scaling": False}, QuantizationModifier=of_linears("W4A16")),
            {"algorithm": "int4_awq", "group_size": 128, "duo_scaling": False},
        ),
        ("FP8_KV_CFG", {"algorithm": "no_quant", "kv_cache": "fp8"}),
        ("NVFP4_FOUR_OVER_SIX_CFG", {"algorithm": "nvfp4", "scale_search": True}),
        (
            "general/ptq/nvfp4_act_headroom-kv_fp8_cast",
            {"algorithm": "nvfp4", "input_headroom": 16384, "kv_cache": "fp8_cast"},
        ),
        (modelopt_config(FP8_IN_MODELOPT, constant_amax=20.0), {"algorithm": "fp8", "input_range": 20}),
        # ModelOpt smooths only int8, and its sweep is only for NVFP4.
        (modelopt_config(FP8_IN_MODELOPT, "smoothquant"), {"algorithm": "fp8"}),
        (modelopt_config(FP8_IN_MODELOPT, {"method": "mse", "fp8_scale_sweep": True}), {"algorithm": "fp8"}),
        ("INT8_SMOOTHQUANT_CFG", {"algorithm": "int8_sq", "alpha": 1.0}),
        ("NVFP4_AWQ_FULL_CFG", {"scheme": "nvfp4", "method": "awq", "scale_search": True}),
        ("general/ptq/fp8_default-kv_fp8_cast", {"algorithm": "fp8", "kv_cache": "fp8_cast"}),
    ],
)
def test_methods_and_their_options_carry_over(recipe, section, source):
    assert section_of(source, recipe) == section


@pytest.mark.parametrize(
    ("recipe", "named"),
    [
        (
            staged(
                GPTQModifier=of_groups({"targets": ["Linear"], "weights": FP8, "input_activations": INT8_ASYMMETRIC})
            ),
            "config_groups.g0 to .* int8 asymmetric",
        ),
        (staged(QuantizationModifier=of_linears("FP8", targets=["Linear", "Embedding"])), "model.embed_tokens"),
        (staged(QuantizationModifier=of_linears("FP8", targets=["LlamaAttention"])), "LlamaAttention"),
        (staged(QuantizationModifier=of_linears("FP8", targets=["re:nothing"])), "none of this model's linears"),
        (staged(QuantizationModifier=of_linears("FP8", ignore=["lm_head", "re:.*q_proj"])), "q_proj.*became"),
        (staged(QuantizationModifier=of_linears("FP8", colour="red")), "colour"),
        (staged(GPTQModifier=of_linears("W4A16", actorder="group")), "actorder"),
        (staged(GPTQModifier=of_linears("FP8", kv_cache_scheme={**FP8, "strategy": "attn_head"})), "kv_cache_scheme"),
        (
            staged(QuantizationModifier=of_groups({"targets": ["Linear"], "output_activations": FP8})),
            "output_activations",
        ),
        (staged(SmoothQuantModifier={"mappings": [[["a"], "b"]]}, GPTQModifier=of_linears("W8A8")), "mappings"),
        (staged(GPTQModifier={}, QuantizationModifier=of_linears("W4A16")), "GPTQModifier has no scheme"),
        (
            staged(QuantizationModifier=of_linears("W4A16"), GPTQModifier={"ignore": ["a"]}),
            "GPTQModifier has no scheme",
        ),
        (staged(SmoothQuantModifier={}), "quantizes nothing"),
        (staged(QuIPModifier={}, QuantizationModifier=of_linears("W4A16")), "QuIPModifier"),
        (LLMCOMPRESSOR_FILE + "notes: mine\n", "'notes'"),
        (LLMCOMPRESSOR_FILE + "    GPTQModifier: {scheme: W8A16}\n", "GPTQModifier is repeated"),
        ("a: [\nb", "line 2"),
        (
            modelopt_config({"num_bits": (5, 2), "block_sizes": {-1: 32, "type": "dynamic", "scale_bits": (8, 0)}}),
            r"num_bits of the quantizer \*_proj.weight_quantizer",
        ),
        (modelopt_config(FP8_IN_MODELOPT, "mse"), "mse for FP8 weights"),
        (modelopt_config(FP8_IN_MODELOPT, use_constant_amax=True), "use_constant_amax"),
        (
            modelopt_config(FP8_IN_MODELOPT, {"method": "nvfp4_act_headroom", "upper_percentile": 100}),
            "upper_percentile",
        ),
        ("MXFP6_DEFAULT_CFG", "Formats that work: bridge"),
        ("FP8_DEFALT_CFG", "Did you mean 'FP8_DEFAULT_CFG'"),
        ("absent.yaml", "there is no recipe absent.yaml"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(recipe, named, source):
    with pytest.raises(Refusal, match=named):
        planned(source, recipe)


def test_a_job_adds_to_a_recipe_and_does_not_contradict_it(source):
    plan = planned(source, "FP8_DEFAULT_CFG", "quantization.ignore=model.layers.0", "quantization.kv_cache=fp8")
    assert {group.layer for group in plan.candidates[0].recipes} == {1} and plan.candidates[0].kv_cache
    narrower = planned(source, LLMCOMPRESSOR["two modifiers"], "quantization.group_size=32").candidates[0]
    assert {recipe.scheme.weights.group_size for recipe in narrower.recipes.values()} == {32, None}
    with pytest.raises(Refusal, match=r"quantization\.bits is for the recipe to say"):
        planned(source, "INT4_AWQ_CFG", "quantization.bits=3")


@pytest.mark.parametrize("smoother", ["AWQModifier", "SmoothQuantModifier"])
def test_the_recipe_that_llmcompressor_saves_with_a_checkpoint_is_taken(smoother, source, tmp_path, monkeypatch):
    from llmcompressor import oneshot

    # Its AWQ pins memory, which needs a GPU driver.
    monkeypatch.setattr("torch.Tensor.pin_memory", lambda tensor: tensor)
    recipe = staged(**{smoother: {}}, GPTQModifier=of_linears("W4A16"))
    data = datasets.Dataset.from_dict({"input_ids": [list(range(2, 34))]})
    oneshot(str(source), dataset=data, recipe=recipe, num_calibration_samples=1, output_dir=str(tmp_path))
    assert "input_layernorm" in (tmp_path / "recipe.yaml").read_text()
    assert section_of(source, str(tmp_path / "recipe.yaml")) == section_of(source, recipe)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["recipe.yaml", "Recipe.JSON"])
def test_a_file_is_read_however_it_was_saved(name, encoding, source, tmp_path):
    text = LLMCOMPRESSOR_FILE if "yaml" in name else json.dumps(yaml.safe_load(LLMCOMPRESSOR_FILE), indent="\t")
    (tmp_path / name).write_text(text, encoding=encoding, newline="\r\n")
    assert section_of(source, str(tmp_path / name)) == section_of(source, LLMCOMPRESSOR_FILE)


def test_a_file_an_object_and_the_printed_section_give_one_checkpoint(source, tmp_path):
    from llmcompressor.modifiers.gptq import GPTQModifier

    (tmp_path / "recipe.yaml").write_text(LLMCOMPRESSOR_FILE)
    file = job_file(tmp_path, source)
    result = command("run", file, "--recipe", tmp_path / "recipe.yaml")
    assert result.returncode == 0, errors(result.stderr)
    # The saved job no longer needs the recipe.
    assert read_report(tmp_path / "out")["job"]["quantization"]["recipe"] is None
    modifier = GPTQModifier(targets="Linear", scheme="W4A16", ignore=["lm_head", r"re:.*layers\.0\.mlp"])
    quantrun.quantize(file, recipe=modifier, output=tmp_path / "object")
    section = section_of(source, LLMCOMPRESSOR_FILE)
    assert section["ignore"] and str(section["ignore"][0]) in result.stdout + result.stderr
    run_here(make_job(source, tmp_path / "section").changed(quantization=section | {"algorithm": ["int4_gptq"]}))
    assert weights(tmp_path / "out") == weights(tmp_path / "object") == weights(tmp_path / "section")


def test_a_cast_cache_has_scales_of_one(source, tmp_path):
    run_here(recipe_job(source, tmp_path, "quantization.recipe=general/ptq/fp8_default-kv_fp8_cast"))
    scales = [float(tensor) for name, tensor in read_tensors(tmp_path / "hf").items() if name.endswith("v_scale")]
    assert scales == [1, 1]
