"""Tuning finds the sensitive parts, keeps to its bounds, and leaves a job that gives the same checkpoint."""

import random

import pytest

from quantrun.config.file import build_job, read_settings
from quantrun.config.job import EvaluationSection
from quantrun.errors import AccuracyMissed, Refusal
from quantrun.evaluate.tune import search
from quantrun.export.command import export_later
from quantrun.report.accuracy import Accuracy
from tests.support.accuracy import assert_same_figures, held_out_tokens, independent_figures
from tests.support.exports import export
from tests.support.families import load_family, save_family
from tests.support.jobs import fail, make_job, read_report, run_here, run_on_ranks, weights
from tests.support.models import edit_tensors, load_model, read_tensors, save_model
from tests.support.other_decoders import save_decoder

ON = "evaluation.enabled=null", "evaluation.samples=4"


@pytest.fixture(scope="module")
def touchy(tmp_path_factory):
    """Layer 3's down_proj has outliers that spoil its groups' scales."""
    folder = save_model(tmp_path_factory.mktemp("touchy"), "llama-biased")
    edit_tensors(folder, lambda tensors: tensors["model.layers.3.mlp.down_proj.weight"][:, ::32].mul_(12))
    return folder


def result_of(report):
    (result,) = report["evaluation"]["results"].values()
    return result


def halving(model, folder, *settings, algorithm):
    plain = result_of(run_here(make_job(model, folder / "plain", *ON, *settings, algorithm=algorithm)))["kl"]
    limit = f"evaluation.max_kl={plain / 2}"
    return make_job(model, folder / "tuned", *ON, *settings, "tune.enabled=true", limit, algorithm=algorithm)


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("int4_gptq", ()),
        ("int4", ("quantization.bits=3",)),
        ("int4_awq", ("quantization.kv_cache=fp8",)),
        ("int8_sq", ()),
    ],
)
@pytest.mark.slow
def test_it_meets_the_target_and_its_job_file_gives_the_same_checkpoint(algorithm, settings, touchy, tmp_path):
    job, output = halving(touchy, tmp_path, *settings, algorithm=algorithm), tmp_path / "tuned"
    report = run_here(job)
    expected = independent_figures(load_model(touchy), load_model(output / "hf"), held_out_tokens(output))
    assert_same_figures(result_of(report), expected)
    trials = report["tuning"]["trials"]
    limit, chosen = job.evaluation.max_kl, trials[report["tuning"]["chosen"]]
    assert result_of(report)["kl"] == chosen["kl"] < limit and 2 <= len(trials) <= 8
    # The docs promise a margin of a sixth at most, so no smaller mix may have been within that.
    assert all(trial["kl"] > 5 / 6 * limit for trial in trials if trial["bits"] < chosen["bits"])
    again = run_here(build_job(read_settings(output / "tuned.yaml"), {}))
    assert again["tuning"] is None and weights(tmp_path / "tuned-tuned") == weights(output)
    assert [(layer["name"], layer["format"]) for layer in again["layers"]] == [
        (layer["name"], layer["format"]) for layer in report["layers"]
    ]


@pytest.mark.slow
def test_the_most_sensitive_part_goes_first_on_any_layout(touchy, tmp_path):
    settings = *ON, "tune.target_bits=5.2"
    alone = run_here(make_job(touchy, tmp_path / "alone", *settings))["tuning"]
    run_on_ranks(4, [make_job(touchy, tmp_path / "split", *settings, "parallel.tp=2", "parallel.pp=2")], tmp_path)
    split = read_report(tmp_path / "split")["tuning"]
    assert alone["widened"][0]["modules"] == ["model.layers.3.mlp.down_proj"]
    assert [part["modules"] for part in split["widened"]] == [part["modules"] for part in alone["widened"]]
    tensors = read_tensors(tmp_path / "alone" / "hf")
    stored = sum(tensor.nbytes for name, tensor in tensors.items() if "_proj.weight" in name and "shape" not in name)
    count = sum(tensor.numel() for name, tensor in read_tensors(touchy).items() if name.endswith("_proj.weight"))
    assert 5.1 < 8 * stored / count == pytest.approx(alone["trials"][1]["bits"]) and 8 * stored / count <= 5.2


def test_an_unreachable_target_ends_with_the_best_result(touchy, tmp_path):
    job = make_job(touchy, tmp_path, *ON, "tune.target_bits=6", "evaluation.max_kl=1e-9", "tune.trials=3")
    fail(job, AccuracyMissed, r"int4_gptq_tuned misses --max-kl 1e-09: KL .* best of 2 trials, at [56]\.\d+ bits")
    assert not (tmp_path / "hf").exists() and (tmp_path / "tuned.yaml").exists()
    export_later(tmp_path, {"evaluation.accept": True})
    assert result_of(read_report(tmp_path))["kl"] < read_report(tmp_path)["tuning"]["trials"][0]["kl"]


def test_a_target_that_is_met_at_once_takes_one_trial(touchy, tmp_path):
    tuning = run_here(make_job(touchy, tmp_path, *ON, "tune.enabled=true", "evaluation.max_kl=10"))["tuning"]
    assert len(tuning["trials"]) == 1 and not tuning["widened"]


@pytest.mark.parametrize(("format_name", "wider"), [("gptq", "no_quant"), ("modelopt", "fp8"), ("trtllm", "no_quant")])
@pytest.mark.slow
def test_the_mix_is_one_that_the_format_holds(format_name, wider, touchy, tmp_path):
    report = run_here(make_job(touchy, tmp_path, *ON, "tune.target_bits=7", f"output.formats={format_name}"))
    (checkpoint,) = report["checkpoints"]
    assert report["tuning"]["widened"][0]["to"] == wider and checkpoint["engines"] and checkpoint["verification"]
    assert (export(tmp_path, "hf") / "config.json").exists()


@pytest.mark.parametrize("family", ["llama4", "phi3", "bloom"])
@pytest.mark.slow
def test_experts_joined_linears_and_the_generic_path(family, tmp_path):
    model = (save_decoder if family == "bloom" else save_family)(tmp_path / "model", family)
    report = run_here(halving(model, tmp_path, algorithm="int4_gptq"))
    load = load_model if family == "bloom" else load_family
    expected = independent_figures(load(model), load(tmp_path / "tuned" / "hf"), held_out_tokens(tmp_path / "tuned"))
    assert_same_figures(result_of(report), expected)
    assert report["tuning"]["widened"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["tune.enabled=true"], "--tune needs a target"),
        (["tune.trials=3"], "tune.trials has no effect without --tune"),
        (["tune.target_bits=4"], r"below the 4.500 that int4_gptq takes"),
        (["tune.target_bits=6", "quantization.algorithm=int4,fp8"], "a single algorithm"),
        (["tune.target_bits=6", "tune.wider=fp8", "output.formats=gptq"], "gptq cannot mix"),
        (["tune.tolerable_loss=0.01"], "eval_fn"),
    ],
)
def test_refusals(settings, message, touchy, tmp_path):
    fail(make_job(touchy, tmp_path / "out", *ON, *settings), Refusal, message)


@pytest.mark.parametrize("seed", range(40))
def test_the_search_keeps_to_its_trials_and_finds_a_place_if_there_is_one(seed):
    generator, tried = random.Random(seed), []
    expected = sorted((generator.random() ** 3 for _ in range(generator.randint(1, 200))), reverse=True)
    scale, power, trials = generator.uniform(0.5, 50), generator.uniform(0.5, 2), generator.randint(2, 10)
    fractions = [scale * error**power for error in expected]
    place = search(expected, trials, lambda n: tried.append(n) or fractions[n])
    assert len(tried) == len(set(tried)) <= trials
    assert place == min((n for n in tried if fractions[n] <= 1), default=len(fractions) - 1)


@pytest.mark.parametrize("seed", range(40))
def test_the_default_trials_come_near_the_first_place_that_meets_the_limit(seed):
    generator = random.Random(seed)
    expected = sorted((generator.random() ** 3 for _ in range(200)), reverse=True)
    power, best = generator.uniform(0.7, 1.5), generator.randint(10, 150)
    used = [(error / expected[best]) ** power for error in expected]
    assert best <= search(expected, 8, used.__getitem__) <= best + 5


@pytest.mark.parametrize(("kl_error", "used"), [(None, 0.5), (0.004, 0.54), (0.5, 0.6)])
def test_the_margin_is_two_standard_errors_and_at_most_a_fifth(kl_error, used):
    accuracy = Accuracy(0.1, kl_error, 0.9, None, None, positions=100)
    assert accuracy.fractions_of(EvaluationSection(max_kl=0.2), 2) == {"--max-kl 0.2": pytest.approx(used)}


def test_a_users_own_tuned_file_is_never_replaced(touchy, tmp_path):
    (tmp_path / "tuned.yaml").write_text("mine")
    fail(make_job(touchy, tmp_path, *ON, "tune.target_bits=6", "output.overwrite=true"), Refusal, "did not write")
    run_here(make_job(touchy, tmp_path, "output.overwrite=true", algorithm="int4"))
    assert (tmp_path / "tuned.yaml").read_text() == "mine"
