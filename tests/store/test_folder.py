"""Only what quantrun wrote, and nobody has changed, is ever removed."""

import json
import os
import random
import re
import shutil
from contextlib import suppress
from unittest import mock

import pytest

import quantrun
from quantrun.errors import AccuracyMissed, QuantrunError, Refusal, RunFailure
from quantrun.export.command import export_later
from quantrun.process.activity import Activity
from quantrun.store import inventory
from quantrun.store.folder import OutputFolder
from tests.export.test_export import contents
from tests.support.jobs import fail, make_job, run_here, weights
from tests.support.models import build_model, tokenizer


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def job(saved_model, out):
    def job(*settings, algorithm="int4", model=None):
        return make_job(model or saved_model(), out, "output.overwrite=yes", *settings, algorithm=algorithm)

    return job


def append(file, text="A note of mine.\n"):
    with file.open("a") as opened:
        opened.write(text)


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


def replace_by_a_link(path):
    path.symlink_to(path.rename(path.with_name("moved")))


CHANGES = {
    "card, at its end": (lambda out: append(out / "hf/README.md"), "would remove README.md"),
    "card, within": (lambda out: flip_a_byte(out / "hf/README.md"), "README.md|did not write"),
    "config": (lambda out: append(out / "hf/generation_config.json", " "), "would remove generation_config.json"),
    "weights": (lambda out: flip_a_byte(out / "hf/model.safetensors"), "would remove model.safetensors"),
    "hidden file": (lambda out: append(out / "hf/.notes"), r"would remove \.notes"),
    "linked checkpoint": (lambda out: replace_by_a_link(out / "hf"), "hf is in the way"),
    "page": (lambda out: append(out / "report.html"), "report.html, which has been edited"),
    "report": (lambda out: (out / "report.json").write_text("{}"), "report.json, which quantrun did not write"),
}


@pytest.mark.parametrize(("change", "message"), CHANGES.values(), ids=CHANGES)
def test_what_has_changed_is_named_and_nothing_is_touched(change, message, job, out):
    run_here(job())
    change(out)
    found = contents(out)
    fail(job(), Refusal, message)
    assert contents(out) == found


@pytest.mark.parametrize("name", ["gptq/runs/best.pt", "gptq", "report.html"])
def test_a_users_file_with_a_results_name_is_refused(name, job, out):
    (out / name).parent.mkdir(parents=True)
    append(out / name)
    fail(job("output.formats=gptq"), Refusal, f"{name.partition('/')[0]}.* quantrun did not write")
    assert list(contents(out)) == [name]


def test_a_large_file_is_held_to_samples_of_it_and_to_its_time(job, out, monkeypatch):
    monkeypatch.setattr(inventory, "_HASHED_BYTES", 2**16)
    monkeypatch.setattr(inventory, "_SAMPLE_BYTES", 16)
    run_here(job())
    file = out / "hf/model.safetensors"
    assert inventory.foreign_files(out / "hf") == []
    flip_a_byte(file)
    os.utime(out / "hf/README.md", ns=(0, file.stat().st_mtime_ns - 1))
    assert inventory.foreign_files(out / "hf") == [file.name]
    file.write_bytes(file.read_bytes()[::-1])
    os.utime(file, ns=(0, 0))
    assert inventory.foreign_files(out / "hf") == [file.name]


@pytest.mark.parametrize("edited", [None, "README.md", "tokenizer.json"])
def test_a_folder_of_the_first_release_is_known(edited, job, out):
    """Its card listed names alone, and no digests were kept."""
    run_here(job())
    card, names = out / "hf/README.md", sorted(file.name for file in (out / "hf").iterdir())
    card.write_text(re.sub("wrote {.*}", f"wrote {json.dumps(names)}", card.read_text()))
    (out / "work/written.json").unlink()
    os.utime(out / "report.json")
    if edited:
        os.utime(out / "hf" / edited, ns=(0, (out / "report.json").stat().st_mtime_ns + 1))
        # It writes the report anew, which must not make the edit look old.
        export_later(out, {"output.formats": "gptq"})
        fail(job(), Refusal, f"would remove {edited}")
    else:
        run_here(job("output.formats=gptq"))
        assert sorted(path.name for path in out.iterdir() if path.is_dir()) == ["gptq", "logs", "work"]


def test_an_export_that_the_first_release_began_is_not_continued_with_its_private_files(job, out):
    with mock.patch("quantrun.export.publish.model_card", side_effect=RunFailure("stopped")):
        fail(job(), RunFailure, "stopped")
    record = out / "work/exports/hf.json"
    record.write_text(json.dumps({"stamp": json.loads(record.read_text())["stamp"]}))
    append(out / "work/exports/hf.partial/train.sh")
    export_later(out, {})
    assert (out / "hf/config.json").exists() and not (out / "hf/train.sh").exists()


def test_leave_to_replace_one_checkpoint_is_none_for_another_of_its_name(job, out, saved_model, tmp_path):
    run_here(make_job(saved_model(), tmp_path / "other", algorithm="fp8"))
    run_here(job())
    run_here(job("output.export=no"))
    with pytest.raises(Refusal, match="Pass --overwrite"):
        export_later(out, {"output.checkpoint_dir": str(tmp_path / "other/hf")})


@pytest.mark.parametrize("name", ["work/report.json", "logs/rank0.log", "int4"])
def test_a_users_file_where_quantrun_would_work_is_refused(name, job, out):
    (out / name).parent.mkdir(parents=True)
    append(out / name)
    fail(job(algorithm="int4,fp8"), Refusal, name)
    assert list(contents(out)) == [name]


def test_an_edited_job_file_is_kept(job, out):
    run_here(job())
    append(out / "job.yaml", "# Why these settings.\n")
    run_here(job())
    (kept,) = out.glob("job.edited-*.yaml")
    assert kept.read_text().endswith("# Why these settings.\n") and "Why" not in (out / "job.yaml").read_text()


def test_a_source_that_links_to_the_results_is_refused(job, out, tmp_path):
    run_here(job(algorithm="no_quant"))
    (linked := tmp_path / "linked").mkdir()
    for file in (out / "hf").iterdir():
        (linked / file.name).symlink_to(file)
    fail(job(model=linked), Refusal, "the job's own input")


def test_a_rerun_that_misses_its_limit_or_fails_leaves_every_earlier_checkpoint(job, out):
    run_here(job("output.formats=hf,gptq"))
    earlier = [contents(out / name) for name in ("hf", "gptq")]
    strict = job("output.formats=hf,modelopt", "evaluation.enabled=yes", "evaluation.max_kl=1e-9", algorithm="fp8")
    fail(strict, AccuracyMissed, "hf, gptq of an earlier run is still there")
    with mock.patch("quantrun.formats.modelopt.write.Modelopt.contents", side_effect=RunFailure("broken")):
        fail(job("output.formats=hf,modelopt", algorithm="fp8"), RunFailure, "broken")
        with pytest.raises(RunFailure, match="broken"):
            export_later(out, {})
    assert [contents(out / name) for name in ("hf", "gptq")] == earlier
    export_later(out, {})
    assert weights(out) != earlier[0]["model.safetensors"] and not (out / "gptq").exists()
    assert (out / "report.json").exists() and not (out / "work/replaced").exists()


def test_what_is_added_while_the_job_runs_stays(job, out):
    run_here(job("output.formats=hf,gptq"))
    activity = Activity()
    activity.on_begin = lambda: (
        activity.current == "exporting hf" and [append(out / name / "mine") for name in ("hf", "gptq")]
    )
    fail(job(), RunFailure, "would remove mine.*'quantrun export' finishes the job", activity)
    (out / "hf/mine").unlink()
    export_later(out, {})
    assert (out / "gptq/mine").exists() and (out / "report.json").exists()


def test_files_that_a_callers_code_writes_outlast_its_failure(out):
    def calibrate(model):
        append(out / "my.log")
        raise ValueError

    with pytest.raises(RunFailure, match="ValueError"):
        quantrun.quantize(build_model(), calibration_fn=calibrate, tokenizer=tokenizer(), output=out, algorithm="fp8")
    assert list(contents(out)) == ["my.log"]


@pytest.mark.parametrize("is_edited", [False, True])
def test_an_earlier_copy_of_a_model_in_memory_goes_unless_it_was_changed(is_edited, model, out):
    copy = shutil.copytree(model, out / f"source-{inventory.content_digest(model)}")
    append(copy / "config.json", " " * is_edited)
    OutputFolder(out).remove_other_copies(model)
    assert copy.exists() == is_edited


_NAMES = "notes.txt", "model.safetensors.bak", ".hidden", "manifest.yaml", "mine/0001.safetensors", "README.txt"
_PLACES = "", "logs", "work", "work/journal", "work/journal/int4", "work/journal/activations/0002", "work/exports"
_PLACES += "work/replaced", "work/replaced/hf", "int4", "int4/hf", "hf", "gptq"


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.slow_after_first
def test_no_command_loses_or_changes_a_foreign_file_or_link(seed, job, out, tmp_path):
    generator, planted = random.Random(seed), {}
    (outside := tmp_path / "outside").mkdir()
    append(outside / "0001.qkv.safetensors")
    run_here(job(algorithm=generator.choice(["int4", "int4,fp8_dynamic"])))
    commands = [
        lambda: run_here(job("output.formats=gptq")),
        lambda: run_here(job("engine.window=1", "engine.save_every=0.001s", "data.samples=2", algorithm="fp8")),
        lambda: export_later(out, {"output.overwrite": True}),
        OutputFolder(out).clean,
    ]
    # In half of the cases nothing lies in a checkpoint, so that the commands are not refused.
    places, done = _PLACES[: None if seed % 2 else -3], 0
    for command in generator.sample(commands, 4):
        for _ in range(4):
            path = out / generator.choice(places) / generator.choice(_NAMES)
            if path not in planted:
                path.parent.mkdir(parents=True, exist_ok=True)
                target = generator.choice([None, None, outside, tmp_path / "nowhere"])
                path.symlink_to(target) if target else path.write_text(str(path))
                planted[path] = target
        with suppress(QuantrunError):
            command()
            done += 1
        for path, target in planted.items():
            assert path.readlink() == target if target else path.read_text() == str(path)
    assert list(contents(outside)) == ["0001.qkv.safetensors"] and (seed % 2 or done >= 3)
