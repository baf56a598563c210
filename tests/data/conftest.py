import pytest

from quantrun.config.job import DataSection
from quantrun.data.select import choose_samples
from tests.support.models import tokenizer


@pytest.fixture
def choose(tmp_path):
    """Writes a file, unless the content is None, and chooses samples from it."""

    def choose(content, name="data.txt", adds_bos=True, preprocessor=None, seq_len=48, **settings):
        path = tmp_path / name
        if content is not None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        data = DataSection(source=str(path), **{"samples": 8, "image_cache": str(tmp_path / ".cache"), **settings})
        return choose_samples(data, seq_len, preprocessor or tokenizer(adds_bos))

    return choose
