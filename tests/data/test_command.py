"""`quantrun data`, and the data's way into a job."""

import json

import pytest
import torch

from quantrun.config.file import build_job, read_settings
from quantrun.errors import Refusal
from quantrun.plan.plan import make_plan
from tests.support.data import as_lines
from tests.support.exports import journalled
from tests.support.jobs import imported, make_job, quantrun, run_here, samples_of
from tests.support.models import CORPUS


@pytest.mark.slow
def test_it_shows_the_jobs_samples_without_any_weights(model, tmp_path):
    (tmp_path / "a.jsonl").write_text(as_lines([{"text": "An \x1b[2J é"}]))
    mix = f"data.mix={tmp_path / 'a.jsonl'},{CORPUS}"
    report = run_here(make_job(model, tmp_path / "out", "data.source=null", mix, algorithm="fp8"))
    (model / "model.safetensors").unlink()
    flags = "data", "--model", model, "--data", tmp_path / "a.jsonl", "--data", CORPUS, "--samples", 10, "--seq-len", 64
    shown = json.loads(quantrun(*flags, "--json").stdout)
    assert {key: shown[key] for key in report["data"]} == report["data"] and shown["samples"] == 6
    assert [bucket["samples"] for bucket in shown["lengths"]] == [0, 1, 0, 0, 0, 0, 0, 5]
    assert [warning for warning in report["warnings"] if "only 1 of the 5" in warning]
    result = quantrun(*flags, PYTHONIOENCODING="ascii")
    assert "  | <s>An \\x1b[2J \\xe9" in result.stdout and "\x1b" not in result.stdout
    assert "running text, packed" in result.stdout and "57 to 64" in result.stdout and "only 1 of" in result.stderr


def test_a_plan_checks_local_data_without_heavy_imports(model, tmp_path):
    (tmp_path / "a.csv").write_text("question,answer\n1,2\n")
    result = quantrun("plan", "--model", model, "--data", tmp_path / "a.csv", PYTHONPROFILEIMPORTTIME="1")
    assert result.returncode == 2 and "data.column='answer'" in result.stderr
    assert not {"torch", "datasets", "pyarrow", "PIL", "requests"} & imported(result)


@pytest.mark.parametrize("name", ["data/absent.jsonl", "absent", "./absent/corpus"])
def test_a_missing_file_is_not_looked_for_on_the_hub(name, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refusal, match="does not exist"):
        make_plan(make_job(model, "out", data=name))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("{source: a, mix: [b]}", "both a source and a mix"),
        ("{mix: [{weight: 2}]}", "each entry needs a 'source' key"),
        ("{mix: [{source: a, wieght: 2}]}", "Did you mean 'weight'"),
        ("{mix: [{source: a, weight: 0}]}", "greater than 0"),
        ("{shape: alpacca}", "Did you mean 'alpaca'"),
    ],
)
def test_a_bad_data_section_is_refused(data, message, tmp_path):
    (tmp_path / "job.yaml").write_text(f"model: m\noutput: o\ndata: {data}")
    with pytest.raises(Refusal, match=message):
        build_job(read_settings(tmp_path / "job.yaml"), {})


def test_yaml_leaves_the_names_of_a_dataset_as_they_are_written(tmp_path):
    (tmp_path / "job.yaml").write_text("model: m\noutput: o\ndata:\n  config: 1.10\n  split: no\n  column: 1:30:00")
    data = build_job(read_settings(tmp_path / "job.yaml"), {}).data
    assert (data.config, data.split, data.column) == ("1.10", "no", "1:30:00")


@pytest.mark.slow
def test_batch_size_and_the_side_of_padding_leave_the_statistics_alone(model, ragged_data, tmp_path):
    def solved(name, data, *settings):
        report = run_here(make_job(model, tmp_path / name, *settings, algorithm="fp8,int4_gptq", data=data))
        scales = torch.cat([linear.input_scale for linear in journalled(tmp_path / name, "fp8")[0].values()])
        errors = torch.tensor(
            [layer["relative_error"] for layer in report["layers"] if layer["algorithm"] == "int4_gptq"]
        )
        return report["data"]["digest"], {layer["tokens"] for layer in report["layers"]}, scales, errors

    samples, results = samples_of(make_job(model, "unused", data=ragged_data)), []
    for side, size in [("right", 1), ("right", 8), ("left", 1), ("left", 8)]:
        order = -1 if side == "left" else 1
        parts = [
            ([ids, [1] * (64 - len(ids))][::order], [[1] * len(ids), [0] * (64 - len(ids))][::order]) for ids in samples
        ]
        padded = [{"input_ids": a + b, "attention_mask": c + d} for (a, b), (c, d) in parts]
        (tmp_path / "padded.jsonl").write_text(as_lines(padded))
        results.append(solved(f"{side}{size}", tmp_path / "padded.jsonl", f"data.batch_size={size}"))
    config = model / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"padding_side": "left", "pad_token": "</s>"}))
    results.append(solved("text", ragged_data, "data.batch_size=8"))
    for digest, tokens, scales, errors in results[1:]:
        assert (digest, tokens) == (results[0][0], {sum(map(len, samples))})
        torch.testing.assert_close(scales, results[0][2], rtol=1e-4, atol=0)
        torch.testing.assert_close(errors, results[0][3], rtol=0.01, atol=0)
