import gc
import json
import shutil
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from tests.support.jobs import DEVICE, make_job, run_here
from tests.support.judges import SHAPE
from tests.support.long_job import LAYERS, SETTINGS, LongJob
from tests.support.models import CORPUS, save_model
from tests.support.preloaded import Forked

# The models are tiny. More threads gain nothing, and spin for each other when any core is busy.
torch.set_num_threads(1)
LONGEST = tuple(f"tests/{name}" for name in ("slurm", "launch", "nemo", "distributed", "formats", "test_installing"))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Applies `slow_after_first`, and starts with the files that take longest, so that no worker is left alone."""
    seen = set()
    for item in items:
        if item.get_closest_marker("slow_after_first") and item.function in seen:
            item.add_marker(pytest.mark.slow)
        seen.add(item.function)
    items.sort(key=lambda item: not item.nodeid.startswith(LONGEST))


def pytest_collection_finish():
    """Keeps the garbage collector from walking all that the tests have imported, over and over."""
    gc.freeze()


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """A variant's folder. It is shared between tests, so they must not change it."""
    return cache(lambda variant="llama": save_model(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture
def model(saved_model, tmp_path):
    """A Llama that the test may change."""
    return shutil.copytree(saved_model(), tmp_path / "model")


@pytest.fixture(scope="session")
def reference(saved_model, tmp_path_factory):
    """The output folder of `make_job` on the shared Llama, with these settings. Tests must not change it."""

    @cache
    def run(*settings, algorithm="int4_gptq"):
        output = tmp_path_factory.mktemp("reference")
        run_here(make_job(saved_model(), output, *settings, algorithm=algorithm))
        return output

    return run


@pytest.fixture(scope="session")
def long_job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    model = save_model(folder / "model", num_hidden_layers=LAYERS)
    run_here(make_job(model, folder / "reference", *SETTINGS))
    return LongJob(model, folder / "reference")


@pytest.fixture(scope="session")
def ragged_data(tmp_path_factory):
    """Records of very different lengths, so that batches differ in length and hold padding."""
    paragraphs = CORPUS.read_text(encoding="utf-8").split("\n\n")
    lengths = [6, 400, 20, 90, 400, 55, 400, 12, 400, 130, 400]
    path = tmp_path_factory.mktemp("data") / "ragged.jsonl"
    records = [{"text": text[:length]} for text, length in zip(paragraphs, lengths, strict=False)]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """A Hugging Face model and its NeMo checkpoint. They are shared between tests, so those must not change them."""

    @cache
    def convert(variant="llama"):
        scratch = tmp_path_factory.mktemp("converted")
        plain = {"use_sliding_window": False} if variant == "qwen2" else {}
        model = save_model(scratch / "model", variant, **SHAPE | plain | {"num_hidden_layers": 4})
        run_here(make_job(model, scratch / "out", "output.formats=nemo", algorithm="no_quant"))
        return model, scratch / "out" / "nemo"

    return convert


@pytest.fixture
def checkpoint(converted, tmp_path):
    """A NeMo Llama that the test may change."""
    return shutil.copytree(converted()[1], tmp_path / "checkpoint")


@pytest.fixture(autouse=True)
def forked_children(request, monkeypatch):
    """Has `quantize` and `ptq` fork their launcher from the preloaded server, unless the test is marked `cold`."""
    if DEVICE == "cpu" and not request.node.get_closest_marker("cold"):
        forking = SimpleNamespace(Popen=lambda command, env: Forked(command, Path.cwd(), env))
        monkeypatch.setattr("quantrun.launch.in_process.subprocess", forking)
