import json

import pytest

from quantrun.config.file import MAX_JOB_FILE_BYTES, build_job, job_to_yaml, parse_assignments, read_settings
from quantrun.errors import Refusal

CLEAN = "model: org/modèle\nquantization:\n  algorithm: int4_gptq\ndata:\n  samples: 32\noutput: out\n"
MINIMAL = {"model": "org/name", "output": "out"}


def load(tmp_path, content, name="job.yaml"):
    path = tmp_path / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return build_job(read_settings(path), {})


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        "---\n# a comment\n" + CLEAN.replace("32", '"32"').replace("int4_gptq", "INT4_GPTQ"),
        CLEAN + "parallel:\nengine:\n  window:\n  spill_dir: null\n",
    ],
    ids=["bom", "utf-16", "crlf", "spelling", "empty-keys"],
)
def test_a_file_gives_the_same_job_however_it_was_saved(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


def test_json_and_the_saved_form_give_the_same_job(tmp_path):
    job = load(tmp_path, CLEAN)
    assert load(tmp_path, json.dumps(job.model_dump(mode="json"), indent="\t"), "job.json") == job
    assert load(tmp_path, job_to_yaml(job)) == job


@pytest.mark.parametrize("text", ["no", "1:30:00", "0123456", "1234e56", "2024-01-01", "1.10"])
def test_text_that_yaml_would_convert_stays_text(tmp_path, text):
    assert load(tmp_path, f"model:\n  source: m\n  revision: {text}\noutput: out\n").model.revision == text


@pytest.mark.parametrize("text", ["null", "~", "a b", "$(touch x)", "'q\"", "a,b=c%j", "[x]: #y"])
def test_any_text_survives_saving(tmp_path, text):
    job = build_job(MINIMAL, {"output.dir": text})
    assert load(tmp_path, job_to_yaml(job)).output.dir == text


def test_overrides_replace_single_keys():
    settings = {**MINIMAL, "data": {"samples": 8, "seed": 3, "seq_len": 64}}
    job = build_job(settings, parse_assignments(["data.samples=16", "data.seq_len=null", "model.revision=a=b"]))
    assert (job.data.samples, job.data.seed, job.data.seq_len) == (16, 3, None)
    assert (job.model.source, job.model.revision) == ("org/name", "a=b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "paralel:\n  tp: 2\n", "unknown job key 'paralel'. Did you mean 'parallel'"),
        (CLEAN.replace("samples", "sampels"), "Did you mean 'samples'"),
        (CLEAN + "tp: 2\n", "Did you mean 'parallel.tp'"),
        (CLEAN + "parallel:\n  tpp:\n", "Did you mean 'tp'"),
        (CLEAN.replace("model", "modle"), "Did you mean 'model'"),
        (CLEAN.replace("int4_gptq", "int4_gtpq"), "Did you mean 'int4_gptq'"),
        (CLEAN.replace("32", "0"), "data.samples: it should be greater than or equal to 1"),
        (CLEAN.replace("32", "many"), "bad value 'many' for data.samples"),
        (CLEAN + "output: other\n", "'output' is given twice"),
        (CLEAN + "parallel: 2\n", "'parallel' is a section"),
        (CLEAN.replace("output: out", 'output: "a\\nb"'), "control character"),
        (CLEAN.replace("  samples", "\tsamples"), "line 5"),
        (CLEAN.encode("cp1252"), "Save it as UTF-8"),
        ("output: out\n", "Pass --model"),
        ("- model\n", "must hold sections"),
        ("model: " + "[" * 5000, "nested too deeply"),
        ("#" * (MAX_JOB_FILE_BYTES + 1), "too large"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_file_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(Refusal, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("engine.windw=2", "Did you mean 'window'"),
        ("window=2", "Did you mean 'engine.window'"),
        ("engine.window", "takes section.key=value"),
        ("data.encoding=klingon", "no such text encoding"),
        ("output.formats=hf,gguf", "no such format"),
        ("quantization.damping=nan", "finite"),
    ],
)
def test_a_bad_assignment_is_refused(assignment, message):
    with pytest.raises(Refusal, match=message):
        build_job(MINIMAL, parse_assignments([assignment]))
