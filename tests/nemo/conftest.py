import shutil
from functools import cache

import pytest

from tests.support.jobs import make_job, run_here
from tests.support.judges import SHAPE
from tests.support.models import save_model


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
