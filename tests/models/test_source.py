import json
import os
import shutil
from unittest import mock

import pytest
import torch

from quantrun.config.job import ModelSection
from quantrun.errors import Refusal, RunFailure
from quantrun.formats.sources import find_model, open_source
from quantrun.models import weights
from quantrun.models.weights import WeightReader
from tests.support.exports import source_of
from tests.support.families import save_family
from tests.support.jobs import make_job, run_here
from tests.support.models import (
    VARIANTS,
    build_model,
    convert_to_pickle,
    edit_config,
    edit_tensors,
    read_tensors,
    save_model,
)

DOWN = "model.layers.1.mlp.down_proj.weight"


def opened(source, **settings):
    section = ModelSection(source=str(source), **settings)
    return open_source(section, find_model(section))


@pytest.mark.parametrize(
    "save",
    [
        save_model,
        lambda folder: save_model(folder, shard_size="200KB"),
        lambda folder: convert_to_pickle(save_model(folder)),
        lambda folder: convert_to_pickle(save_model(folder), shards=3),
    ],
    ids=["safetensors", "sharded", "pickle", "sharded-pickle"],
)
def test_every_storage_gives_the_same_slices(save, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_CHUNK_ELEMENTS", 1000)
    reader = WeightReader(opened(save(tmp_path)))
    for name, expected in build_model().named_parameters():
        assert torch.equal(torch.cat(list(reader.row_chunks(name))), expected)
        if expected.dim() == 2:
            part = (slice(8, 24), slice(32, 64))
            assert torch.equal(reader.read(name, part), expected[part])


@pytest.mark.parametrize("variant", VARIANTS)
def test_shapes_from_the_headers_are_those_that_transformers_builds(variant, saved_model):
    layer = build_model(variant).model.layers[0]
    linears = {name: m.weight.shape for name, m in layer.named_modules() if isinstance(m, torch.nn.Linear)}
    assert opened(saved_model(variant)).architecture.by_layer[0].linear_shapes() == linears


def test_a_pickle_cannot_run_code(model, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    torch.save({"weight": Trap()}, convert_to_pickle(model) / "pytorch_model.bin")
    with pytest.raises(Refusal, match="not a plain dictionary of tensors"):
        opened(model)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.parametrize(
    ("shard", "message"), [("../other.safetensors", "not a file in"), ("b.safetensors", "missing")]
)
def test_an_index_must_name_files_of_the_model(model, shard, message):
    (model / "model.safetensors").rename(model / "a.safetensors")
    index = {"weight_map": {DOWN: "a.safetensors", "other": shard}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(Refusal, match=message):
        opened(model)


def test_a_value_that_overflows_the_dtype_is_named(model):
    edit_tensors(model, lambda tensors: tensors[DOWN][0].fill_(1e6))
    with pytest.raises(RunFailure, match=f"{DOWN} holds values too large for float16"):
        WeightReader(opened(model, dtype="float16")).read(DOWN)


def test_an_offline_job_finds_a_revision_and_subfolder_in_its_cache(model, tmp_path):
    repository, commit = tmp_path / "cache" / "models--org--name", "a" * 40
    shutil.copytree(model, repository / "snapshots" / commit / "final")
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    settings = {"cache_dir": str(tmp_path / "cache"), "offline": True, "subfolder": "final"}
    source = opened("org/name", revision="v2", **settings)
    assert source.commit == commit and source.tensors.keys() == read_tensors(model).keys()
    shutil.copytree(model, repository / "snapshots" / commit / "earlier")
    assert (
        opened("org/name", revision="v2", **settings | {"subfolder": "earlier"}).fingerprint() != source.fingerprint()
    )
    with pytest.raises(Refusal, match=r"not in the hub cache, and model\.offline is set"):
        opened("org/name", revision="v3", **settings)


def test_a_release_in_block_fp8_gives_what_its_expansion_does(model, tmp_path):
    """In blocks that leave a short one at each edge, and as transformers names the scales."""
    plain, scales = shutil.copytree(model, tmp_path / "plain"), torch.Generator().manual_seed(0)
    stored = {}
    for name, weight in read_tensors(model).items():
        if "_proj" in name:
            scale = torch.rand([-(-length // 24) for length in weight.shape], generator=scales) / 500 + 1e-3
            spread = scale.repeat_interleave(24, 0).repeat_interleave(24, 1)[: len(weight), : weight.shape[1]]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn), scale, spread
    edit_tensors(
        plain, lambda tensors: tensors.update({name: q.float() * spread for name, (q, _, spread) in stored.items()})
    )
    edit_tensors(model, lambda tensors: tensors.update({name: codes for name, (codes, _, _) in stored.items()}))
    edit_config(model, quantization_config={"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [24, 24]})
    with pytest.raises(Refusal, match=r"lacks a .*weight_scale_inv"):
        source_of(model)
    edit_tensors(
        model, lambda tensors: tensors.update({f"{name}_scale_inv": scale for name, (_, scale, _) in stored.items()})
    )
    name, part = "model.layers.0.mlp.down_proj.weight", (slice(20, 50), slice(70, 191))
    assert WeightReader(source_of(model)).read(name, part).equal(read_tensors(plain)[name][part])
    for source in (model, plain):
        run_here(make_job(source, tmp_path / f"from-{source.name}", "quantization.ignore=*.0.mlp"))
    for file in ("model.safetensors", "config.json"):
        assert (tmp_path / "from-model/hf" / file).read_bytes() == (tmp_path / "from-plain/hf" / file).read_bytes()


def test_a_separate_tokenizer_brings_no_other_files(model, tmp_path):
    other = shutil.copytree(model, tmp_path / "other")
    for name in ("LICENSE", "README.md", "train.jsonl"):
        (other / name).write_text("not this model's")
    files = find_model(ModelSection(source=str(model), tokenizer=str(other))).side_files()
    assert {name.name for name, file in files.items() if file.parent == other} == {
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    }


def test_expert_layers_beyond_a_shortened_model_are_left_out(tmp_path):
    edit_config(model := save_family(tmp_path, "llama4_text"), num_hidden_layers=2, moe_layers=[1, 3])
    edit_tensors(model, lambda tensors: [tensors.pop(name) for name in list(tensors) if ".layers.2." in name])
    assert find_model(ModelSection(source=str(model))).architecture.expert_layers == {1}


def test_a_hub_that_fails_to_list_a_tokenizer_is_named_as_the_cause(model, tmp_path, monkeypatch):
    monkeypatch.setattr("quantrun.models.hub._download", lambda *arguments, quiet: tmp_path)
    monkeypatch.setattr("huggingface_hub.list_repo_files", mock.Mock(side_effect=OSError("503")))
    monkeypatch.setattr("huggingface_hub.is_offline_mode", lambda: False)
    with pytest.raises(Refusal, match=r"did not list its files \(503\)"):
        find_model(ModelSection(source=str(model), tokenizer="org/tokenizer"))
