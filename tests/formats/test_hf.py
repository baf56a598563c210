"""The hf checkpoint, read by transformers and safetensors."""

import json
from functools import cache

import pytest
import torch
from compressed_tensors.quantization import disable_quantization
from transformers import AutoModelForCausalLM

from quantrun.export.command import export_later
from quantrun.quant.algorithms import ALGORITHMS
from tests.support.jobs import make_job, run_here
from tests.support.models import (
    VARIANTS,
    convert_to_pickle,
    edit_config,
    edit_tensors,
    load_model,
    read_tensors,
    save_model,
)
from tests.support.served import logit_distance, model_from_journal

FEW = ("fp8", "int4_gptq", "int4_awq")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.fixture(scope="module")
def exported(saved_model, tmp_path_factory):
    """Every algorithm, from one pass for each variant."""

    @cache
    def export(variant):
        output = tmp_path_factory.mktemp("exported")
        run_here(make_job(saved_model(variant), output, algorithm=",".join(ALGORITHMS)))
        return output

    return export


@pytest.mark.parametrize(
    ("variant", "algorithm"),
    [(variant, name) for variant in VARIANTS for name in ALGORITHMS if variant == "llama-biased" or name in FEW],
)
@pytest.mark.slow_after_first
def test_transformers_computes_with_the_journals_values(variant, algorithm, saved_model, exported):
    source, output = saved_model(variant), exported(variant)
    # transformers expands NVFP4 and the MX formats to bfloat16, whatever it is asked for.
    dtype, tolerance = (torch.bfloat16, 0.02) if algorithm.startswith(("nvfp4", "mx")) else (torch.float32, 1e-5)
    loaded, information = AutoModelForCausalLM.from_pretrained(
        output / algorithm / "hf", dtype=dtype, output_loading_info=True
    )
    assert not any(information.values())
    as_served = logit_distance(loaded, load_model(source))
    assert as_served < 0.3 and (as_served > 0 or algorithm == "no_quant")
    loaded.apply(disable_quantization)
    assert logit_distance(loaded, model_from_journal(source, output, algorithm)) < tolerance


@pytest.mark.parametrize("kv_cache", ["fp8", "int8"])
@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow_after_first
def test_transformers_rounds_the_kv_cache_with_two_scales_a_layer(variant, kv_cache, saved_model, tmp_path):
    source = saved_model(variant)
    run_here(make_job(source, tmp_path, f"quantization.kv_cache={kv_cache}", algorithm="no_quant"))
    added = read_tensors(tmp_path / "hf").keys() - read_tensors(source).keys()
    assert added == {f"model.layers.{layer}.self_attn.{kind}_scale" for layer in range(5) for kind in "kv"}
    assert 1e-4 < logit_distance(load_model(tmp_path / "hf"), load_model(source)) < 0.05


@pytest.mark.parametrize(
    ("stored", "asked", "written"),
    [(torch.bfloat16, "auto", torch.bfloat16), (torch.float32, "float16", torch.float16)],
)
def test_scales_and_unquantized_tensors_take_the_models_dtype(stored, asked, written, tmp_path):
    source, output = save_model(tmp_path / "model", dtype=stored), tmp_path / "out"
    run_here(make_job(source, output, f"model.dtype={asked}"))
    tensors = read_tensors(output / "hf")
    assert {tensor.dtype for tensor in tensors.values() if tensor.is_floating_point()} == {written}
    assert torch.equal(tensors[EMBEDDING], read_tensors(source)[EMBEDDING].to(written))
    assert json.loads((output / "hf" / "config.json").read_text())["dtype"] == str(written).removeprefix("torch.")


def test_every_source_tensor_is_accounted_for(tmp_path):
    source = save_model(tmp_path / "model", "llama-biased")
    extras = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.rand(8), "steps": torch.tensor(7)}
    edit_tensors(source, lambda tensors: tensors.update(extras))
    report = run_here(make_job(source, tmp_path / "out"))
    original, written = read_tensors(source), read_tensors(tmp_path / "out" / "hf")
    quantized = {f"{layer['name']}.weight" for layer in report["layers"]}
    copied = original.keys() - quantized - extras.keys()
    assert written.keys() == copied | {name + part for name in quantized for part in ("_packed", "_scale", "_shape")}
    assert all(torch.equal(written[name], original[name]) for name in copied)
    assert report["checkpoints"][0]["source_tensors"] == {
        "quantized": 35,
        "smoothed": 0,
        "copied": len(copied),
        "tied": [],
        "dropped": sorted(extras),
    }
    (later,) = export_later(tmp_path / "out", {"output.formats": "gptq"})
    assert later.source_tensors.dropped == sorted(extras) and not later.verification.warnings


def test_biases_that_the_config_switches_off_are_left_out(tmp_path):
    edit_config(source := save_model(tmp_path / "model", "llama-biased"), mlp_bias=False)
    run_here(make_job(source, tmp_path / "out", "output.formats=hf,trtllm", algorithm="fp8"))
    for folder in (tmp_path / "out/hf", tmp_path / "out/trtllm"):
        biases = [name for name in read_tensors(folder) if name.endswith(".bias")]
        assert biases and not any("mlp" in name for name in biases)
    assert not json.loads((tmp_path / "out/trtllm/config.json").read_text())["mlp_bias"]


def test_fused_linears_share_their_per_tensor_scales(model, tmp_path):
    edit_tensors(model, lambda tensors: tensors["model.layers.0.mlp.up_proj.weight"].mul_(10))
    run_here(make_job(model, tmp_path / "out", algorithm="fp8"))
    tensors = read_tensors(tmp_path / "out" / "hf")
    for fused in (["self_attn.q", "self_attn.k", "self_attn.v"], ["mlp.gate", "mlp.up"]):
        for scale in ("weight_scale", "input_scale"):
            assert len({float(tensors[f"model.layers.0.{name}_proj.{scale}"]) for name in fused}) == 1


@pytest.mark.parametrize(
    "store",
    [convert_to_pickle, lambda model: edit_tensors(model, lambda t: t.update({HEAD: t.pop(EMBEDDING)}))],
    ids=["under-both-names", "as-the-head"],
)
def test_a_tied_matrix_is_written_once_and_stays_tied(model, store, tmp_path):
    run_here(make_job(model, tmp_path / "plain"))
    store(model)
    run_here(make_job(model, tmp_path / "out"))
    plain, written = read_tensors(tmp_path / "plain" / "hf"), read_tensors(tmp_path / "out" / "hf")
    assert HEAD not in written and written.keys() == plain.keys()
    assert all(torch.equal(written[name], plain[name]) for name in plain)
    loaded = load_model(tmp_path / "out" / "hf")
    assert loaded.lm_head.weight is loaded.model.embed_tokens.weight


def test_a_head_that_differs_from_its_embedding_is_kept(model, tmp_path):
    edit_tensors(model, lambda tensors: tensors.update({HEAD: tensors[EMBEDDING] * 2}))
    run_here(make_job(model, tmp_path / "out"))
    assert torch.equal(load_model(tmp_path / "out" / "hf").lm_head.weight, load_model(model).lm_head.weight)


def test_side_files_arrive_unchanged_and_old_weights_do_not(tmp_path):
    source = save_model(tmp_path / "model", shard_size="200KB")
    (source / "additional_chat_templates").mkdir()
    for name in (
        "LICENSE",
        "additional_chat_templates/tools.jinja",
        "consolidated.safetensors",
        "optimizer.pt",
        "hf_quant_config.json",
    ):
        (source / name).write_bytes(b"text\r\n")
    run_here(make_job(source, tmp_path / "out"))
    folder = tmp_path / "out" / "hf"
    side = {"LICENSE", "additional_chat_templates/tools.jinja", "chat_template.jinja", "generation_config.json"}
    side |= {"tokenizer.json", "tokenizer_config.json"}
    found = {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}
    assert found == {*side, "config.json", "model.safetensors", "README.md"}
    assert all((folder / name).read_bytes() == (source / name).read_bytes() for name in side)


def test_shards_hold_the_same_model(model, tmp_path):
    run_here(make_job(model, tmp_path / "whole"))
    run_here(make_job(model, tmp_path / "sharded", "output.shard_size=100kB"))
    folder = tmp_path / "sharded" / "hf"
    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert set(index["weight_map"].values()) == {file.name for file in folder.glob("*.safetensors")}
    assert len(set(index["weight_map"].values())) == 3
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in read_tensors(folder).values())
    assert logit_distance(load_model(folder), load_model(tmp_path / "whole" / "hf")) == 0
