"""What CUDA and NCCL demand and a CPU forgives, on a simulated GPU. And one answer on any layout in bfloat16."""

import io
import json
import pickle
import random
from collections import Counter, deque
from contextlib import redirect_stdout
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import torch

from benchmarks.gpu_check.agreement import disagreements, fallbacks, report_of
from quantrun.errors import Stopped
from quantrun.evaluate import generate
from quantrun.forward import transfers
from quantrun.forward.expert_kernels import RoutedOnDevice
from quantrun.forward.experts import expert_kernels_failure, routed_rows_on
from quantrun.launch.rank import MeasureCommand
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity
from tests.support.encoders import save_encoder
from tests.support.families import CONFIGS, SEEING, save_data, save_family
from tests.support.jobs import ANY_ENGINE, CORPUS, fail, make_job, read_report, run_here, torchrun
from tests.support.long_job import layers_run
from tests.support.marks import for_release, quick_only
from tests.support.models import save_model
from tests.support.nccl_rules import Call, noted_calls, replay
from tests.support.other_decoders import save_decoder
from tests.support.simulated_gpu import GPU, simulated_gpu

EVALUATED = "evaluation.enabled=yes", "evaluation.samples=4"
LONG = "mixtral", "llama4"
# With classes and without.
ENCODERS = "BertForSequenceClassification", "BertModel"


class Case(NamedTuple):
    family: str
    tp: int
    pp: int
    is_resumed: bool = False
    recipe: tuple = ()
    ep: int = 1

    @property
    def algorithms(self):
        return ["int4_gptq"] if self.recipe else ["int4_gptq", "int4_awq", "int8_sq"]


CASES = {
    "tp2-pp2": Case("llama", 2, 2),
    "tp2-dp2": Case("llama", 2, 1),
    "pp2-dp2-resumed": Case("llama", 1, 2, is_resumed=True),
    "pp4": Case("llama", 1, 4),
    "propagated": Case("llama", 2, 1, recipe=("quantization.propagate=yes", "engine.window=1")),
    "experts-propagated": Case("mixtral", 2, 1, recipe=("quantization.propagate=yes", "engine.window=1"), ep=2),
    "experts-tp2-dp2": Case("mixtral", 2, 1),
    "experts-tp2-pp2-resumed": Case("mixtral", 2, 2, is_resumed=True),
    "experts-dp4-ep2": Case("mixtral", 1, 1, ep=2),
    "experts-tp2-ep2": Case("mixtral", 2, 1, ep=2),
    "experts-pp2-ep2-resumed": Case("mixtral", 1, 2, is_resumed=True, ep=2),
}
each_case = pytest.mark.parametrize("name", quick_only(CASES, []))


def quantrun_waits(waits):
    return {place for place in waits if place.startswith("quantrun.")}


def stop_before_layer_2(job):
    activity = Activity()
    activity.on_begin = lambda: activity.current == "loading layer 2" and activity.stop.set()
    fail(job, Stopped, "2 of . layers saved", activity)


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """Each case on four ranks, and on one rank in the folder NAME-alone."""
    scratch, jobs = tmp_path_factory.mktemp("rules"), []
    models = {
        "llama": save_model(scratch / "llama", "llama-biased", torch.bfloat16, num_hidden_layers=4),
        "mixtral": save_family(scratch / "mixtral", "mixtral", torch.bfloat16),
    }
    shared = "engine.compute_dtype=bfloat16", "quantization.kv_cache=fp8", "data.samples=24", "data.batch_size=3"
    shared += *EVALUATED, "output.verify=no", ANY_ENGINE
    alone = {}
    for name, case in CASES.items():

        def job(output, *settings, case=case):
            settings = *shared, f"engine.window={max(2, case.pp)}", *case.recipe, *settings
            return make_job(models[case.family], scratch / output, *settings, algorithm=",".join(case.algorithms))

        if (reference := (case.family, case.recipe)) not in alone:
            run_here(job(alone.setdefault(reference, f"{name}-first")))
        (scratch / f"{name}-alone").symlink_to(alone[reference])
        if case.is_resumed:
            stop_before_layer_2(job(name))
        layout = f"parallel.tp={case.tp}", f"parallel.pp={case.pp}", f"parallel.ep={case.ep}"
        jobs.append(job(name, *layout, "engine.device=cpu"))
    (listing := scratch / "jobs.json").write_text(json.dumps([job.model_dump(mode="json") for job in jobs]))
    result = torchrun(4, "-m", "tests.support.guarded_rank", listing)
    assert result.returncode == 0, result.stderr[-6000:]
    return scratch


def guards(folder):
    return zip(*(pickle.loads((folder / f"guards-{rank}.pickle").read_bytes()) for rank in range(4)), strict=True)


@each_case
def test_all_ranks_make_calls_that_nccl_takes_in_one_order(name, ran):
    calls, _ = guards(ran / name)
    assert replay(calls) > 100
    case = CASES[name]
    expected = {"allreduce", *["transfer"] * (case.tp * case.pp > 1), *["reduce_scatter"] * (case.ep > 1)}
    assert expected <= {call.method for call in calls[0] if call.is_nccl}


@each_case
def test_no_batch_waits_for_the_gpu(name, ran):
    _, waits = guards(ran / name)
    assert not set().union(*map(quantrun_waits, waits))


@pytest.fixture(scope="module")
def long_text(tmp_path_factory):
    """Rare changes of routing make most of a mixture's KL, whose standard error is 10% on 2048 tokens and 2% here."""
    generator, words, path = random.Random(0), CORPUS.read_text().split(), tmp_path_factory.mktemp("long") / "words.txt"
    path.write_text("\n".join(" ".join(generator.choices(words, k=64)) for _ in range(512)))
    return path


@cache
def divergences(output, text):
    """Evaluates each checkpoint's KL on one rank. A job's own figure would add the rounding of its layout."""
    report, found = read_report(output), {}
    job = make_job(report["job"]["model"]["source"], output, "data.samples=512", "data.batch_size=32", data=text)
    job = job.changed(engine={"compute_dtype": "float32"})
    for entry in report["checkpoints"]:
        with redirect_stdout(printed := io.StringIO()):
            MeasureCommand("eval", (Path(entry["path"]),), as_json=True).run(job, torch.device("cpu"), Activity())
        found[entry["algorithm"]] = json.loads(printed.getvalue())["kl"]
    return found


@pytest.mark.parametrize(
    ("name", "algorithm"),
    [(name, algorithm) for name, case in CASES.items() for algorithm in case.algorithms],
)
@pytest.mark.slow
def test_kl_in_bfloat16_agrees_with_one_rank(name, algorithm, ran, long_text):
    got, expected = (divergences((ran / folder).resolve(), long_text)[algorithm] for folder in (name, f"{name}-alone"))
    assert got == pytest.approx(expected, rel=0.05) and expected > 0
    assert layers_run(ran / name)[0] == (2 if CASES[name].is_resumed else 0)


# Triton's interpreter takes a minute or two for some mixtures.
@pytest.mark.parametrize(
    "family",
    [
        *quick_only([family for family in (*CONFIGS, "granite", *ENCODERS) if family not in LONG], ["phi3", "granite"]),
        *for_release(LONG, LONG),
    ],
)
@pytest.mark.slow_after_first
def test_a_family_waits_for_the_gpu_no_more_often_with_more_batches(family, tmp_path, monkeypatch):
    """In the whole job, from the embedding to the evaluation's scores."""
    if family in CONFIGS:
        model = save_family(tmp_path / "model", family)
    else:
        model = (save_encoder if family in ENCODERS else save_decoder)(tmp_path / "model", family)
    settings = "evaluation.enabled=yes", "data.batch_size=2", "engine.window=2", "output.verify=no", ANY_ENGINE
    settings += ("output.generate_sample=yes",) * (family not in ENCODERS) + ("data.seq_len=200",) * (family in SEEING)
    monkeypatch.setattr(generate, "_NEW_TOKENS", 2)
    data = save_data(tmp_path / "data", with_images=family in SEEING)

    def all_waits(samples):
        counts = f"data.samples={samples}", f"evaluation.samples={samples}"
        job = make_job(model, tmp_path / str(samples), *settings, *counts, algorithm="int8", data=data)
        with simulated_gpu() as gpu:
            run_rank(job, GPU, Activity())
        assert not (read_report(tmp_path / str(samples))["sample"] or {}).get("error")
        assert not quantrun_waits(gpu.waits)
        return Counter({place: gpu.all_waits[place] for place in quantrun_waits(gpu.all_waits)})

    fewer, more = all_waits(2), all_waits(5)
    assert fewer and not more - fewer


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("w4a8_awq,nvfp4_gptq,mxfp4,block_fp8,int8_gptq", ("engine.boundary_memory=0", "engine.window=1")),
        ("int4_gptq", ("quantization.symmetric=no", "tune.target_bits=6", "tune.trials=2")),
        ("int4_gptq,fp8", ("quantization.head=same",)),
        ("nvfp4,mxfp8", ("quantization.head=same", "quantization.input_headroom=16384")),
    ],
)
@pytest.mark.slow_after_first
def test_solving_tuning_and_judging_give_the_hosts_result(algorithm, settings, ragged_data, tmp_path, capsys):
    model = save_model(tmp_path / "model", "llama-biased", num_hidden_layers=2)
    settings = *EVALUATED, "data.samples=7", "data.batch_size=1", *settings
    host, remote = (make_job(model, tmp_path / name, *settings, algorithm=algorithm, data=ragged_data) for name in "ab")
    run_rank(host, torch.device("cpu"), Activity())
    with simulated_gpu() as gpu:
        run_rank(remote, GPU, Activity())
        checkpoint = min((tmp_path / "b").glob("**/hf/config.json")).parent
        MeasureCommand("eval", (checkpoint,), as_json=True).run(remote, GPU, Activity())
    assert json.loads(capsys.readouterr().out)["kl"] > 0
    assert not quantrun_waits(gpu.waits)
    expected, got = (read_report(tmp_path / name) for name in "ab")
    assert (got["layers"], got["evaluation"]) == (expected["layers"], expected["evaluation"])


@pytest.mark.parametrize("family", ["qwen3_moe", "llama4_text"])
@pytest.mark.slow
def test_the_experts_kernels_give_the_hosts_result(family, ragged_data, tmp_path):
    model, settings = (
        save_family(tmp_path / "model", family),
        ("data.samples=6", "data.batch_size=6", "output.export=no"),
    )
    settings += ("quantization.input_headroom=16384", ANY_ENGINE)
    host, remote = (
        make_job(model, tmp_path / name, *settings, algorithm="fp8,int4_gptq,nvfp4", data=ragged_data) for name in "ab"
    )
    run_rank(host, torch.device("cpu"), Activity())
    with simulated_gpu():
        run_rank(remote, GPU, Activity())
        assert routed_rows_on(GPU, torch.float32) is RoutedOnDevice
    assert not list(disagreements(remote, host))
    used = [report_of(job)["ranks"][0]["kernels"]["experts"] for job in (remote, host)]
    assert used == [{"used": "triton", "failure": None}, {"used": "torch", "failure": None}]
    got, expected = ([layer["tokens"] for layer in report_of(job)["experts"]] for job in (remote, host))
    assert got == expected != []


def test_a_rank_whose_kernels_fail_goes_without_and_says_so(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(RoutedOnDevice, "measure", lambda *arguments: None)
    for module in ("forward.experts", "calibrate.preflight"):
        monkeypatch.setattr(f"quantrun.{module}.expert_kernels_failure", expert_kernels_failure.__wrapped__)
    job = make_job(save_family(tmp_path / "model", "mixtral"), tmp_path / "out", "data.samples=2", algorithm="fp8")
    with simulated_gpu():
        run_rank(job, GPU, Activity())
    report, failure = report_of(job), "they gave a wrong result in a trial"
    assert report["ranks"][0]["kernels"] == {"experts": {"used": "torch", "failure": failure}}
    assert sum(report["experts"][0]["tokens"]) == 2 * report["data"]["tokens"] and [*fallbacks(report)]
    assert "warning: experts run one by one on rank 0" in capsys.readouterr().err
    assert f"experts: torch ({failure})" in (tmp_path / "out/report.html").read_text()


def test_one_gpu_makes_no_call_to_nccl(saved_model, tmp_path):
    settings = "quantization.kv_cache=fp8", "quantization.propagate=yes", "data.samples=2", "output.export=no"
    with simulated_gpu(), noted_calls() as calls:
        run_rank(make_job(saved_model(), tmp_path, *settings), GPU, Activity())
    assert calls and not any(call.is_nccl for call in calls)


@each_case
def test_the_warm_up_makes_every_connection_that_the_job_uses(name, ran):
    for calls in next(guards(ran / name)):
        sends = [call for call in calls if call.is_nccl and call.method == "transfer"]
        greetings = takewhile(lambda call: call.tensors == (((1,), "int64"),), sends)
        assert {(call.group, call.ranks) for call in sends} == {(call.group, call.ranks) for call in greetings}


def test_the_host_stays_within_a_bound_of_the_copies_that_it_has_queued(monkeypatch):
    events = []
    monkeypatch.setattr(transfers, "_MOST_PINNED_BYTES", 4 * 2**20)
    monkeypatch.setattr(transfers, "_pending_copies", deque())
    with simulated_gpu(), mock.patch.object(torch.cuda, "Event", lambda: events.append(mock.Mock()) or events[-1]):
        for size in [2**20] * 10 + [8] * 100:
            transfers.to_device(torch.zeros(size, dtype=torch.uint8), GPU)
    assert [event.synchronize.called for event in events] == [True] * 6 + [False] * 4


@pytest.mark.parametrize(
    "mistake",
    [
        lambda remote: remote * torch.ones(2),
        lambda remote: torch.ones(2) / remote.max(),
        lambda remote: (remote[:1] + 1).numpy(),
        lambda remote: torch.ones(2)[remote.long()],
    ],
)
def test_the_simulated_gpu_refuses_what_cuda_does(mistake):
    with simulated_gpu(), pytest.raises((RuntimeError, TypeError), match="GPU"):
        mistake(torch.ones(2).to(GPU))


def test_the_replay_finds_what_would_hang():
    def call(method, *ranks, size=1, faults=()):
        return Call("0", (0, 1), True, method, ranks, ((size,), "float32"), faults)

    whole, there, back = call("allreduce", 0, 1), call("transfer", 0, 1), call("transfer", 1, 0)
    assert replay([[whole, there, back]] * 2) == 3
    for calls in (
        [[whole, there, back], [whole, back, there]],
        [[whole], [call("allreduce", 0, 1, size=2)]],
        [[whole, whole], [whole]],
        [[call("allreduce", 0, 1, faults=("is on the wrong device",))]] * 2,
    ):
        with pytest.raises(AssertionError):
            replay(calls)
