"""The JSON Schema of job files, checked by the jsonschema library."""

import json

import pytest
import yaml
from jsonschema import Draft202012Validator

from quantrun.config.file import build_job, job_to_yaml, read_settings
from quantrun.errors import Refusal
from tests.support.jobs import quantrun
from tests.support.models import ROOT

ACCEPTED = [
    "quantization: int4_gptq, fp8",
    "quantization: {algorithm: [fp8], group_size: channel, ignore: '*.q_proj', bits: 3, symmetric: no}",
    "model: {source: m, revision: 1234}\ndata:\nengine: {window: null, boundary_memory: 8GB, save_every: 90s}",
    "data: {mix: [a.txt, {source: b.txt, weight: 2}]}\ntune: true\nversion: 1\n$schema: job.schema.json",
    "evaluation: {max_perplexity_increase: 0.5}\noutput: {dir: o, formats: 'hf,modelopt', shard_size: 1000}",
]
REFUSED = [
    "quantisation: fp8",
    "quantization: fp7",
    "quantization: {algorithm: 'fp8,fp7'}",
    "quantization: {bits: 9}",
    "quantization: {group_size: 0}",
    "quantization: {overrides: [{bits: 8}]}",
    "data: {sample: 3}",
    "data: {samples: 0}",
    "data: {seq_len: 1}",
    "data: {mix: [{weight: 2}]}",
    "engine: {save_every: 10}",
    "engine: {device: tpu}",
    "output: {dir: o, formats: [gguf]}",
    "parallel: 2",
    "version: 2",
]


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(quantrun("schema").stdout)
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def job_of(text, tmp_path):
    (tmp_path / "job.yaml").write_text(text)
    return build_job({"model": "m", "output": "o", **read_settings(tmp_path / "job.yaml")}, {})


@pytest.mark.parametrize("text", [*ACCEPTED, *(file.read_text() for file in sorted(ROOT.glob("jobs/*.yaml")))])
def test_it_takes_a_job_as_written_and_as_saved(text, validator, tmp_path):
    validator.validate(yaml.safe_load(text))
    validator.validate(yaml.safe_load(job_to_yaml(job_of(text, tmp_path))))


@pytest.mark.parametrize("text", REFUSED)
def test_it_refuses_what_quantrun_does(text, validator, tmp_path):
    with pytest.raises(Refusal):
        job_of(text, tmp_path)
    assert not validator.is_valid(yaml.safe_load(text))
