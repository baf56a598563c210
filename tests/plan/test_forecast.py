"""`quantrun plan` and the planner behind it. `scripts/benchmark plan` holds its memory against real runs."""

import os
import subprocess
from dataclasses import replace

import pytest
import torch

from quantrun.calibrate.collect import pooled_layouts
from quantrun.config.file import build_job, parse_assignments
from quantrun.distributed.layout import Layout
from quantrun.errors import Refusal
from quantrun.forward.statistics import StatisticsLayout
from quantrun.plan.cost import memory_need
from quantrun.plan.forecast import forecast
from quantrun.plan.plan import make_plan
from quantrun.quant.algorithms import GroupId
from quantrun.slurm.allocation import Size, machine_for
from quantrun.units import describe_bytes, describe_seconds
from tests.support.jobs import child_environment, make_job, quantrun, quantrun_command, run_here
from tests.support.models import ROOT, save_model

PAGE = (ROOT / "docs" / "planning.md").read_text()


def planned(shape, gpus, *settings, memory="80G", nodes=None, algorithm="int4_gptq"):
    keys = {"model": str(ROOT / "plans" / shape), "quantization": algorithm, "output": "unused"}
    job = build_job(keys, parse_assignments(settings))
    return forecast(make_plan(job, "estimate"), machine_for(job, Size(gpus, nodes, memory), None))


EXAMPLES = [
    (folder.name, gpus)
    for folder in sorted((ROOT / "plans").iterdir())
    for gpus in {"llama-3-8b": [1], "deepseek-v3": [1, 8, 64]}.get(folder.name, [8, 64])
]


@pytest.mark.parametrize(("shape", "gpus"), EXAMPLES)
def test_the_documented_examples_are_fresh_and_fit(shape, gpus):
    expected = planned(shape, gpus)
    sizes = map(describe_bytes, (expected.gpu_bytes, expected.node_bytes, expected.disk_bytes["hf"]))
    times = map(describe_seconds, (expected.proposal.total_seconds, expected.export_seconds))
    cells = f"`{shape}`", gpus, expected.proposal.layout, expected.proposal.window, *sizes, *times
    assert f"| {' | '.join(map(str, cells))} |" in PAGE
    ranks = expected.as_json()["ranks"]
    assert len(ranks) == gpus and expected.gpu_bytes < 80 * 2**30
    assert {layer for rank in ranks for layer in rank["layers"]} == set(range(expected.workload.architecture.layers))


@pytest.mark.parametrize(
    ("on_gpu", "stored", "computed", "bytes_per_weight"),
    [(True, "bfloat16", "bfloat16", 2), (False, "float32", "float32", 4), (False, "bfloat16", "float32", 2 + 4)],
)
def test_evaluating_counts_the_float32_copy_that_a_cpu_makes_of_the_head(on_gpu, stored, computed, bytes_per_weight):
    workload = planned("llama-3-8b", 1, "data.batch_size=1").workload
    workload = replace(workload, on_gpu=on_gpu, stored_dtype=stored, compute_dtype=computed)
    head, logits = 128256 * 4096, 128256 * 128
    assert memory_need(workload, Layout(1, 1, 1)).evaluating == head * bytes_per_weight + 4 * 4 * logits


def test_a_plans_sizes_are_those_that_the_published_shape_gives():
    """Of Llama 3 70B's parameters, two tables of 128,256 x 8192 and 161 norms stay in 16 bits."""
    plain = 2 * 128_256 * 8192 + 161 * 8192
    quantized = 70_553_706_496 - plain
    sizes = {"int4_gptq": quantized * (4 + 16 / 128) / 8, "fp8": quantized, "no_quant": 2 * quantized}
    for algorithm, size in sizes.items():
        written = planned("llama-3-70b", 8, algorithm=algorithm).disk_bytes["hf"]
        assert written == pytest.approx(size + 2 * plain, rel=1e-4)


def test_the_command_prints_the_documented_plan():
    command = "plan --model plans/llama-3-405b --algorithm int4_gptq --gpus 8 --gpu-memory 80G"
    result = quantrun(*command.split())
    assert f"$ quantrun {command}\n{result.stdout.replace(f'{ROOT}/', '/src/quantrun/')}" in PAGE
    assert result.returncode == 0


def test_the_window_follows_from_the_memory():
    plans = [planned("llama-3-70b", 1, memory=f"{size}G") for size in (24, 32, 80)]
    assert plans[0].proposal.window < plans[1].proposal.window < plans[2].proposal.window
    assert all(each.gpu_bytes < each.machine.gpu_bytes for each in plans)


@pytest.mark.parametrize("tp", [1, 2, 8])
@pytest.mark.parametrize("shape", ["llama-3-70b", "llama-4-scout"])
def test_the_planned_statistics_are_those_that_a_gpus_shards_hold(shape, tp):
    expected = planned(shape, 8, f"parallel.tp={tp}", "parallel.ep=1")
    architecture, held = expected.workload.architecture, 0
    for group in architecture.by_layer[0].groups:
        layout = StatisticsLayout(group.inputs, tp if group.expert is None else 1, True, "cuda")
        held += sum(4 * layout.parts(tp_rank)[2].shape[1] for tp_rank in range(layout.tp_size))
    needs = {GroupId(0, group.name): {"hessian"} for group in architecture.by_layer[0].groups}
    pooled = sum(4 * each.parts(0)[2].shape[1] for each in pooled_layouts(needs, architecture, "cuda").values())
    assert expected.proposal.need.hessians == held // tp + pooled


def test_sends_between_shards_and_stages_take_memory_and_replicas_take_none():
    needs = [planned("llama-3-70b", 8, f"parallel.{size}").proposal.need for size in ("dp=8", "pp=2", "tp=8")]
    assert [round(need.connections / 1e9, 1) for need in needs] == [0, 0.5, 3.3]
    assert needs[2].peak(1) - replace(needs[2], connections=0).peak(1) == needs[2].connections


def test_the_window_is_no_longer_than_may_be_lost():
    assert planned("llama-3-405b", 8, "engine.save_every=5s").proposal.depth == 1


def test_a_large_mixtures_experts_are_divided_among_ranks_or_else_taken_in_ranges():
    assert planned("deepseek-v3", 8).proposal.layout.ep > 1
    small = planned("deepseek-v3", 1, memory="48G")
    assert small.proposal.need.expert_ranges > 1 and small.gpu_bytes < 48 * 2**30


def test_layers_are_split_only_if_they_do_not_fit():
    settings = "data.seq_len=8192", "data.batch_size=16"
    assert planned("llama-3-70b", 8, *settings).proposal.layout.tp == 1
    assert planned("llama-3-70b", 8, *settings, memory="39G").proposal.layout.tp > 1


@pytest.mark.parametrize(
    ("settings", "memory", "helps"),
    [
        (
            ["parallel.dp=8", "data.seq_len=8192", "data.batch_size=16"],
            "39G",
            {"--tp 8": ["parallel.dp=1", "parallel.tp=8"], "--batch-size 8": ["data.batch_size=8"]},
        ),
        ([], "12G", {"such as fp8": ["quantization.algorithm=fp8"]}),
    ],
)
def test_what_is_said_to_help_does(settings, memory, helps):
    with pytest.raises(Refusal, match="one layer needs about") as refusal:
        planned("llama-3-70b", 8, *settings, memory=memory)
    for remedy, changes in helps.items():
        assert remedy in str(refusal.value)
        assert planned("llama-3-70b", 8, *settings, *changes, memory=memory).proposal.layout.ranks == 8


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"gpus": 8, "memory": None}, "Pass --gpu-memory"),
        ({"gpus": 8, "memory": "80"}, "needs its unit, as in 80G"),
        ({"gpus": 8, "memory": "lots"}, "bad value 'lots'"),
        ({"gpus": 0}, "--gpus should be from 1"),
        ({"gpus": 8, "nodes": 3}, "cannot be spread evenly"),
    ],
)
def test_a_machine_that_makes_no_sense_is_refused(flags, message):
    with pytest.raises(Refusal, match=message):
        planned("llama-3-70b", **flags)


@pytest.mark.parametrize(
    ("variant", "algorithm", "settings"),
    [
        ("llama", "int4", ["output.formats=hf,modelopt,gptq,trtllm", "output.inference_tp=4"]),
        ("qwen2", "nvfp4", ["output.formats=hf,modelopt,trtllm"]),
        ("qwen3", "fp8_dynamic,mxfp4,int8_weight", ["quantization.ignore=*down_proj"]),
    ],
)
def test_the_sizes_are_within_two_percent(variant, algorithm, settings, tmp_path):
    shape = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128, "num_hidden_layers": 2}
    model = save_model(tmp_path / "model", variant, torch.bfloat16, **shape)
    job = make_job(model, tmp_path / "out", "data.samples=2", *settings, algorithm=algorithm)
    expected = forecast(make_plan(job, "estimate"), machine_for(job, Size(), None))
    sizes = dict(expected.disk_bytes)
    sizes.pop("saved activations", None)
    report = run_here(job)
    folders = {name: tmp_path / "out" / ("work/journal" if name == "journal" else name) for name in sizes}
    written = {name: sum(f.stat().st_size for f in path.rglob("*") if f.is_file()) for name, path in folders.items()}
    assert sizes == pytest.approx(written, rel=0.02) and len(sizes) == 1 + len(report["checkpoints"])
    assert report["layout"] == expected.as_json()["layout"]


def test_a_reader_that_leaves_early_gets_no_error(model):
    reader, writer = os.pipe()
    os.close(reader)
    command = quantrun_command("plan", "--model", model, "--algorithm", "int4")
    result = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, env=child_environment())
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, b"")


def test_a_job_for_cuda_is_not_planned_for_the_cpu(monkeypatch):
    monkeypatch.setattr("quantrun.plan.forecast.visible_gpu_memory", list)
    with pytest.raises(Refusal, match="nvidia-smi shows no GPU"):
        machine_for(make_job("/m", "/out", "engine.device=cuda"), Size(), None)


def test_smoothing_before_gptq_is_given_room_for_a_second_h():
    plain, smoothed = (
        planned("llama-3-70b", 8, algorithm=algorithm).proposal.need for algorithm in ("int4_gptq", "int8_gptq")
    )
    assert smoothed.solving - plain.solving == 4 * 28672**2
