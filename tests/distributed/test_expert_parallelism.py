"""Any layout, one answer, also with the experts divided over DP ranks or taken in ranges."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from benchmarks.gpu_check.agreement import disagreements
from quantrun.errors import Refusal, Stopped
from quantrun.plan.plan import make_plan
from quantrun.process.activity import Activity
from tests.support.families import save_family
from tests.support.jobs import ANY_ENGINE, fail, make_job, read_report, run_here, run_on_ranks, weights
from tests.support.marks import quick_only

ALGORITHMS = "int4_gptq,w4a8_awq,nvfp4,int8_sq"
EVALUATED = "evaluation.enabled=yes", "evaluation.samples=3", "evaluation.accept=yes"


class Case(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1
    ep: int = 1
    settings: tuple = ()
    # Settings that change the result, and so belong to the one-rank run too.
    recipe: tuple = ()
    # It has 5 experts, and a dense layer between two mixtures.
    family: str = "qwen3_moe"

    @property
    def alone(self):
        return Case(recipe=self.recipe, family=self.family)


CASES = {
    "ep2": Case(dp=2, ep=2),
    "tp2-ep2": Case(tp=2, dp=2, ep=2),
    "pp2-ep2": Case(pp=2, dp=2, ep=2, settings=("engine.window=2",)),
    "tp2-pp2-ep2": Case(tp=2, pp=2, dp=2, ep=2),
    "dp4-ep2": Case(dp=4, ep=2, settings=("engine.window=1",)),
    "ep3-in-ranges": Case(dp=3, ep=3, settings=("engine.expert_ranges=2",)),
    "in-ranges": Case(settings=("engine.expert_ranges=3",)),
    "tp2-pp2-in-ranges": Case(tp=2, pp=2, settings=("engine.expert_ranges=2",)),
    "a-replica-without-samples": Case(pp=2, dp=2, ep=2, recipe=("data.samples=1", "data.seq_len=400")),
    "llama4": Case(dp=3, ep=3, family="llama4_text"),
}
each_case = pytest.mark.parametrize("name", quick_only(CASES, ["ep2", "in-ranges"]))


@pytest.fixture(scope="module")
def job_of(tmp_path_factory, ragged_data):
    """Runs a case once, and returns its job. The batches are of many lengths, and the replicas' counts differ."""
    scratch = tmp_path_factory.mktemp("ep")
    model_of = cache(lambda family: save_family(scratch / family, family))

    @cache
    def run(case, algorithm=ALGORITHMS):
        layout = [f"parallel.{name}={getattr(case, name)}" for name in ("tp", "pp", "dp", "ep")]
        settings = "data.samples=9", "quantization.kv_cache=fp8", ANY_ENGINE, *layout, *case.settings, *case.recipe
        output = tmp_path_factory.mktemp("job") / "out"
        job = make_job(model_of(case.family), output, *settings, algorithm=algorithm, data=ragged_data)
        run_on_ranks(case.tp * case.pp * case.dp, [job], scratch)
        return job

    return run


def probed(job, key):
    probes = [torch.load(file) for file in sorted(Path(job.output.dir, "probes").iterdir())]
    return [probe[key] for probe in probes]


def distance(got, expected):
    return float((got - expected).norm() / expected.norm().clamp(min=1e-30))


@each_case
def test_each_groups_statistics_are_those_of_one_rank_and_lie_on_one_rank(name, job_of):
    (expected,), by_rank = (probed(job_of(case), "statistics") for case in (CASES[name].alone, CASES[name]))
    assert sorted(group for of_rank in by_rank for group in of_rank) == sorted(expected)
    for group, got in (item for of_rank in by_rank for item in of_rank.items()):
        assert got["tokens"] == expected[group]["tokens"], group
        assert max(distance(got[part], expected[group][part]) for part in ("channel_max", "hessian")) < 1e-4, group


@each_case
def test_the_result_is_that_of_one_rank(name, job_of):
    job, alone = job_of(CASES[name]), job_of(CASES[name].alone)
    assert not list(disagreements(job, alone))
    report = read_report(job.output.dir)
    assert report["layout"]["ep"] == CASES[name].ep and all(entry["verification"] for entry in report["checkpoints"])


def test_a_rank_holds_and_solves_only_its_own_experts(job_of):
    job, expert = job_of(CASES["ep2"]), 3 * 128 * 128
    (whole,), halves = (probed(each, "loaded_elements") for each in (job_of(Case()), job))
    assert [(whole[0] - half[0]) / expert for half in halves] == [2, 3]
    for rank, of_rank in enumerate(probed(job, "statistics")):
        solved = {int(group[6]) for _, group in of_rank if group.startswith("expert")}
        assert solved == set(range(rank, 5, 2))


@pytest.mark.parametrize(
    "recipe",
    [EVALUATED, (*EVALUATED, "quantization.propagate=yes"), (*EVALUATED, "tune.target_bits=6", "tune.trials=2")],
    ids=["evaluated", "propagated", "tuned"],
)
@pytest.mark.slow_after_first
def test_the_measured_kl_is_that_of_one_rank(recipe, job_of):
    case = Case(dp=2, ep=2, recipe=("data.samples=7", *recipe))
    got, expected = (read_report(job_of(each, "int4_gptq").output.dir) for each in (case, case.alone))
    (result,), (wanted,) = (report["evaluation"]["results"].values() for report in (got, expected))
    assert result["kl"] == pytest.approx(wanted["kl"], rel=0.05) and wanted["kl"] > 0


def test_a_job_that_is_stopped_between_two_ranges_gives_the_same_bytes(tmp_path):
    model, passes = save_family(tmp_path / "model", "mixtral"), []
    whole, stopped = (make_job(model, tmp_path / name, "engine.expert_ranges=2") for name in "ab")
    activity = Activity()

    def stop_in_the_second_pass():
        passes.extend([1] * (activity.current == "running layer 1"))
        if len(passes) == 2:
            activity.stop.set()

    activity.on_begin = stop_in_the_second_pass
    fail(stopped, Stopped, "1 of 3 layers saved", activity)
    assert [len(run_here(job)["layers"]) for job in (whole, stopped)] == [3 * 16] * 2
    assert weights(tmp_path / "a") == weights(tmp_path / "b")
    # Four dense groups would be as many files. The experts of each range share one.
    assert len(list((tmp_path / "b").glob("work/journal/int4_gptq/0001.*"))) == 2 + 2


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("phi3", ["parallel.ep=2"], "--ep 2 divides a mixture's experts, and this model has none"),
        ("phi3", ["engine.expert_ranges=2"], "this model has none"),
        ("mixtral", ["parallel.ep=2", "parallel.dp=3"], "--ep 2 must divide --dp 3"),
        ("mixtral", ["parallel.ep=4", "parallel.tp=2"], "without any of the 4 experts. Use --ep 2 or less"),
    ],
)
def test_an_ep_that_cannot_work_is_refused(family, settings, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        make_plan(make_job(save_family(tmp_path / "model", family), tmp_path / "out", *settings))
