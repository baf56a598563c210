"""Every job in jobs/ runs, with a small model and local data in place of its own."""

from functools import partial

import pytest

from quantrun.config.file import build_job, read_settings
from tests.support.current_types import save_current
from tests.support.data import TEXTS, as_lines
from tests.support.families import save_data, save_family
from tests.support.jobs import DEVICE, make_job, read_report, run_here, run_on_ranks
from tests.support.models import CORPUS, ROOT, edit_config, edit_tensors, save_model
from tests.support.prequantized import FP8, in_block_fp8

JOBS = sorted((ROOT / "jobs").glob("*.yaml"))


def small_model_like(source, folder):
    for part, family in {"Scout": "llama4", "-VL": "qwen2_5_vl"}.items():
        if part in source:
            return save_family(folder, family)
    for part, model_type in {"Qwen3.5": "qwen3_5_moe", "GLM": "glm4_moe"}.items():
        if part in source:
            return save_current(folder, model_type)
    if "DeepSeek" not in source:
        return save_model(folder, hidden_size=128, intermediate_size=256, num_hidden_layers=3)
    edit_tensors(save_current(folder, "deepseek_v3"), partial(in_block_fp8, block=128))
    edit_config(folder, quantization_config=FP8 | {"weight_block_size": [128, 128]})
    return folder


@pytest.mark.parametrize("file", JOBS, ids=lambda file: file.stem)
@pytest.mark.slow
def test_a_shipped_job_runs(file, tmp_path):
    settings = read_settings(file)
    shipped = build_job(settings, {})
    model, data = small_model_like(shipped.model.source, tmp_path / "model"), CORPUS
    if "vision_config" in (model / "config.json").read_text():
        data = save_data(tmp_path / "data", with_images=True)
    if shipped.data.shape == "alpaca":
        (data := tmp_path / "alpaca.jsonl").write_text(
            as_lines({"instruction": text, "output": "Yes"} for text in TEXTS)
        )
    if shipped.data.source == "demo_corpus":
        data = shipped.data.source
    swapped = {"model.source": str(model), "output.dir": str(tmp_path / "out"), "engine.device": DEVICE}
    if shipped.model.source.startswith("checkpoints/"):
        run_here(make_job(model, tmp_path / "converted", "output.formats=nemo", algorithm="no_quant"))
        swapped |= {"model.source": str(tmp_path / "converted/nemo"), "model.tokenizer": str(model)}
    swapped |= {"data.mix": [str(data), str(CORPUS)]} if shipped.data.mix else {"data.source": str(data)}
    swapped |= {"data.samples": 6, "data.seq_len": 200} | ({"parallel.tp": 2} if shipped.parallel.tp else {})
    job = build_job(settings, swapped)
    ranks = (job.parallel.tp or 1) * (job.parallel.pp or 1)
    run_on_ranks(ranks, [job], tmp_path) if ranks > 1 else run_here(job)
    report = read_report(tmp_path / "out")
    assert len(report["checkpoints"]) == len(job.output.formats) * len(job.quantization.algorithm)
    assert all(entry["verification"] and entry["engines"] for entry in report["checkpoints"])
    assert not (report["sample"] or {}).get("error")
