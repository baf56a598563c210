"""Refusals as a user meets them: exit 2, one line, nothing written and nothing slow imported."""

import pytest
import torch
from typer.testing import CliRunner

from quantrun import cli
from tests.support.jobs import imported, quantrun
from tests.support.models import CORPUS, convert_to_pickle, edit_config, edit_tensors, mark_as_quantized


def truncate(path):
    path.write_bytes(path.read_bytes()[:-100])


def written(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    return path


REFUSALS = {
    "missing model": (lambda model: ["--model", model / "absent"], "absent does not exist"),
    "missing data": (lambda model: ["--data", model / "absent.txt"], "absent.txt does not exist"),
    "empty data": (lambda model: ["--data", written(model / "empty.txt", " \n\n")], "empty.txt is empty"),
    "tp and heads": (lambda model: ["--tp", 3], "4 attention heads. This model takes --tp 1, 2, 4"),
    "pp and layers": (lambda model: ["--pp", 6], "Use --pp 5 or less"),
    "too many ranks": (lambda model: ["--dp", 50_000], "needs 50000 ranks"),
    "group size": (lambda model: ["--group-size", 128], "Use --group-size 64 or 32"),
    "unused option": (lambda model: ["--algorithm", "fp8", "--group-size", 64], "no effect on fp8"),
    "format": (lambda model: ["--algorithm", "fp8", "--format", "hf,gptq"], "Formats that work: hf, modelopt, trtllm"),
    "serving tp": (lambda model: ["--inference-tp", 2, "--group-size", 64], "on each of 2 serving ranks"),
    "unused decoder": (lambda model: ["--set", "output.decoder_type=llama"], "no effect without --format trtllm"),
    "long samples": (lambda model: ["--seq-len", 257], "Use 256 or less"),
    "unknown key": (lambda model: ["--set", "data.sample=3"], "Did you mean 'samples'"),
    "file as model": (lambda model: ["--model", written(model / "m.gguf", "GGUF")], "not a supported source"),
    "folder revision": (lambda model: ["--set", "model.revision=v2"], "applies to hub models"),
    "spill folder": (lambda model: ["--set", f"engine.spill_dir={model}/absent"], "not a folder"),
    "output is a file": (lambda model: ["--output", model / "config.json" / "out"], "is not a folder"),
    "own job file": (lambda model: ["--output", written(model / "d" / "job.yaml", "").parent, "--overwrite"], "rename"),
    "unusable path": (lambda model: ["--data", model / ("x" * 300)], "File name too long"),
    "unknown home": (lambda model: ["--output", "~no-such-user/out"], "no known user"),
    "output is the model": (lambda model: ["--output", model, "--overwrite"], "own input"),
    "other work": (lambda model: ["--output", written(model / "mine" / "notes.txt", "").parent], "other work"),
}
DAMAGE = {
    "truncated weights": (lambda model: truncate(model / "model.safetensors"), "model.safetensors is truncated"),
    "truncated pickle": (lambda model: truncate(convert_to_pickle(model) / "pytorch_model.bin"), "is truncated"),
    "lfs pointer": (lambda model: written(model / "model.safetensors", "version https:" + "x" * 99), "git lfs pull"),
    "no weights": (lambda model: (model / "model.safetensors").unlink(), "holds no weights"),
    "no config": (lambda model: (model / "config.json").unlink(), "has no config.json"),
    "broken config": (lambda model: written(model / "config.json", "{"), "not valid JSON"),
    "quantized": (mark_as_quantized, "already quantized"),
    "missing layer": (lambda model: edit_config(model, num_hidden_layers=6), "the layer model.layers.5"),
    "surplus layer": (lambda model: edit_config(model, num_hidden_layers=4), "hold model.layers.4"),
    "integer weights": (
        lambda model: edit_tensors(model, lambda t: t.update({name: t[name].to(torch.int8) for name in t})),
        "is int8",
    ),
}


def refused(model, flags, message, needs_torch=False):
    before = sorted(model.parent.rglob("*"))
    job = ["--model", model, "--algorithm", "int4_gptq", "--data", CORPUS, "--output", model.parent / "out"]
    result = quantrun("run", *job, *flags, PYTHONPROFILEIMPORTTIME="1")
    said = [line for line in result.stderr.splitlines() if not line.startswith("import time:")]
    assert result.returncode == 2
    assert len(said) == 1 and said[0].startswith("error: ") and message in said[0], said
    assert "quantrun.cli" in imported(result) and ("torch" in imported(result)) == needs_torch
    assert sorted(model.parent.rglob("*")) == before


@pytest.mark.parametrize(("flags", "message"), REFUSALS.values(), ids=REFUSALS)
def test_a_bad_job_is_refused(model, flags, message):
    refused(model, flags(model), message)


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_bad_model_is_refused(model, damage, message):
    damage(model)
    refused(model, [], message)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"intermediate_size": 256}, "config calls for [256, 64]"),
        ({"model_type": "electra", "architectures": ["ElectraModel"]}, "no layer for the tensors of model.layers.0"),
    ],
)
@pytest.mark.slow
def test_a_config_that_transformers_builds_another_model_from_is_refused(model, config, message):
    edit_config(model, **config)
    refused(model, [], message, needs_torch=True)


def test_help_imports_no_torch():
    result = quantrun("run", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 0 and "--group-size" in result.stdout
    assert "quantrun.cli" in imported(result) and "torch" not in imported(result)


def test_every_flag_reaches_its_key_and_overrides_the_file(tmp_path, monkeypatch):
    started = []
    monkeypatch.setattr("quantrun.cli.starting.start", lambda job, command: started.append(job))
    job_file = written(
        tmp_path / "job.yaml", "model: other\nquantization: {scheme: int4}\ndata: {seed: 9, column: body}\n"
    )
    flags = (
        "--model m --dtype float16 --trust-remote-code --algorithm int4_gptq,fp8 --group-size 32 --data d --samples 3 "
        "--seq-len 4 --batch-size 5 --seed 0 --tp 6 --pp 7 --dp 8 --format hf --output o --overwrite "
        "--kv-cache int8 --ignore a --ignore b --set engine.window=9 --inference-tp 2 --inference-pp 3"
    )
    assert CliRunner().invoke(cli.app, ["run", str(job_file), *flags.split()]).exit_code == 0
    assert started[0].model_dump(exclude_defaults=True) == {
        "model": {"source": "m", "dtype": "float16", "trust_remote_code": True},
        "quantization": {"algorithm": ("int4_gptq", "fp8"), "group_size": 32, "kv_cache": "int8", "ignore": ("a", "b")},
        "data": {"source": "d", "column": "body", "samples": 3, "seq_len": 4, "batch_size": 5},
        "parallel": {"tp": 6, "pp": 7, "dp": 8},
        "engine": {"window": 9},
        "output": {"dir": "o", "overwrite": True, "inference_tp": 2, "inference_pp": 3},
    }
