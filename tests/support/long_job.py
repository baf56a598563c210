"""A job of many small layers, which leaves time to stop it on the way."""

from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.support.jobs import job_file, read_report

LAYERS = 64
SETTINGS = ("engine.window=2", "data.samples=40")


@dataclass(frozen=True)
class LongJob:
    model: Path
    # Of one rank that nothing interrupted.
    reference: Path

    def file(self, folder, *settings):
        return job_file(folder, self.model, *SETTINGS, *settings)

    def assert_matches(self, output):
        assert_agrees(output, self.reference)


def journalled_layers(output):
    return len(list(output.glob("work/journal/*/*.down.safetensors")))


def assert_agrees(output, reference):
    """The agreement that docs/running.md promises for GPTQ, of a checkpoint that was verified."""
    report, expected = read_report(output), read_report(reference)
    errors = [{layer["name"]: layer["relative_error"] for layer in each["layers"]} for each in (report, expected)]
    assert report["data"] == expected["data"] and errors[0] == pytest.approx(errors[1], rel=0.01)
    (checkpoint,) = report["checkpoints"]
    assert checkpoint["verification"] and (output / "hf" / "config.json").exists()


def layers_run(output):
    return sorted({layer for rank in read_report(output)["ranks"] for layer in rank["layers"]})
