import shutil

import pytest

from quantrun.data.samples import Samples
from quantrun.data.stored import store_samples, stored_samples
from tests.support.jobs import make_job
from tests.support.models import CORPUS


@pytest.mark.parametrize("changed", ["data.txt", "tokenizer.json", "tokenizer_config.json", "added_tokens.json"])
def test_stored_samples_end_with_what_they_were_made_from(changed, model, tmp_path):
    job, file = make_job(model, tmp_path / "out", data=shutil.copy(CORPUS, model / "data.txt")), tmp_path / "stored"
    store_samples(file, job, Samples([[1, 2, 3]]))
    (model / "notes.txt").write_text("unrelated")
    assert stored_samples(file, job).sequences == [[1, 2, 3]]
    with (model / changed).open("a") as opened:
        opened.write("\n")
    assert stored_samples(file, job) is None


def test_stored_samples_end_with_any_file_of_their_folder(model, tmp_path):
    (data := tmp_path / "data").mkdir()
    for name in ("a.txt", "b.txt"):
        shutil.copy(CORPUS, data / name)
    job, file = make_job(model, tmp_path / "out", data=data), tmp_path / "stored"
    store_samples(file, job, Samples([[1, 2, 3]]))
    (data / "b.txt").unlink()
    assert stored_samples(file, job) is None
    # A node that cannot see the data at all is what they were stored for.
    shutil.rmtree(data)
    assert stored_samples(file, job).sequences == [[1, 2, 3]]
