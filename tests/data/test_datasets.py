"""The real `datasets`, on folders that are laid out like hub datasets, and on those that it saved."""

import datasets
import pyarrow
import pytest

from quantrun.config.job import DataSection
from quantrun.data import locations
from quantrun.data.select import POOL_PER_SAMPLE, choose_samples
from quantrun.errors import Refusal
from tests.data.test_images import picture
from tests.support.data import LINES, RECORDS, TEXTS, as_lines, decoded
from tests.support.jobs import errors, quantrun
from tests.support.models import tokenizer
from tests.support.processors import processor

CARD = """---
configs:
- config_name: 3.0.0
  data_files: [{split: train, path: news/train-*}, {split: test, path: news/test-*}]
- config_name: other
  data_files: [{split: validation, path: other.jsonl}]
---
"""


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets-cache")


@pytest.fixture
def repository(tmp_path):
    (folder := tmp_path / "repository" / "news").mkdir(parents=True)
    articles = [{"article": text, "highlights": "Short"} for text in TEXTS]
    (folder / "train-0.jsonl").write_text(as_lines(articles))
    (folder / "train-1.jsonl").write_text("This shard is broken, which shows if it is read.")
    (folder / "test-0.jsonl").write_text(as_lines(articles[30:]))
    (folder.parent / "other.jsonl").write_text(LINES)
    (folder.parent / "README.md").write_text(CARD)
    return folder.parent


def test_config_split_slice_and_column(repository, choose):
    assert decoded(choose(None, "repository", config="3.0.0", split="test[2:5]", column="article")) == TEXTS[32:35]
    assert choose(None, "repository", config="other") == choose(LINES, "data.jsonl")


def test_a_dataset_in_zstd(choose, tmp_path):
    (tmp_path / "pile").mkdir()
    with pyarrow.output_stream(tmp_path / "pile" / "val.jsonl.zst") as file:
        file.write(LINES.encode())
    assert choose(None, "pile", split="validation") == choose(LINES, "data.jsonl")


def test_a_stream_is_read_only_as_far_as_the_samples_need(repository, choose):
    samples = choose(None, "repository", config="3.0.0", column="article", samples=1)
    assert samples.sources[0]["records"] == POOL_PER_SAMPLE
    with pytest.raises(Refusal, match="cannot read the dataset"):
        choose(None, "repository", config="3.0.0", column="article", samples=3)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, r"needs another data.config: .*3\.0\.0.*other"),
        ({"config": "third"}, r"needs another data.config: .*other"),
        ({"config": "3.0.0", "split": "tset"}, "no split 'tset'. Did you mean 'test'"),
        ({"config": "3.0.0", "split": "test"}, "Choose from article, highlights, as in --set data.column=article"),
        ({"config": "other", "split": "validation[90:]"}, "is empty"),
        ({"config": "other", "split": "validation[:x]"}, "bad value"),
    ],
)
def test_what_cannot_be_found_is_refused_with_what_can(settings, message, repository, choose):
    with pytest.raises(Refusal, match=message):
        choose(None, "repository", **settings)


def test_without_data_a_text_model_takes_cnn_dailymail(repository, monkeypatch):
    monkeypatch.setitem(locations.NAMED_DATASETS["cnn_dailymail"], "source", str(repository))
    assert decoded(choose_samples(DataSection(split="[:3]"), 48, tokenizer())) == TEXTS[:3]


@pytest.mark.parametrize("split", ["train[:25%]", "train[-7:]", "train[10%:-50%]+test[1:3]", "test"])
def test_a_saved_folder_is_sliced_as_datasets_does_it(split, tmp_path, choose):
    (tmp_path / "train.jsonl").write_text(LINES)
    (tmp_path / "test.jsonl").write_text(as_lines(RECORDS[::-1]))
    files = {name: str(tmp_path / f"{name}.jsonl") for name in ("train", "test")}
    datasets.load_dataset("json", data_files=files).save_to_disk(tmp_path / "saved")
    expected = datasets.load_dataset("json", data_files=files, split=split)["text"]
    assert decoded(choose(None, "saved", split=split, samples=99)) == list(expected)
    assert choose(None, "saved/train") == choose(None, "train.jsonl")


def test_a_column_of_images_gives_what_their_folder_does(tmp_path, choose):
    files = [picture(colour=(40 * number, 0, 0)) for number in range(3)]
    for number, content in enumerate(files):
        (tmp_path / "folder").mkdir(exist_ok=True)
        (tmp_path / "folder" / f"{number}.png").write_bytes(content)
    rows = {"image": [{"bytes": content, "path": None} for content in files], "caption": [["A", "B"]] * 3}
    dataset = datasets.Dataset.from_dict(rows).cast_column("image", datasets.Image())
    dataset.save_to_disk(tmp_path / "saved")
    dataset.to_parquet(tmp_path / "repository" / "data" / "test-00000-of-00001.parquet")
    seeing = {"preprocessor": processor(), "seq_len": 99}
    expected = choose(None, "folder", **seeing)
    assert choose(None, "saved", **seeing) == choose(None, "repository", split="test", **seeing) == expected


@pytest.mark.parametrize("source", [[], ["--data", "ultrachat"], ["--data", "someone/something"]])
@pytest.mark.slow_after_first
def test_a_hub_that_cannot_be_reached_is_an_error_that_names_local_data(source, saved_model, tmp_path):
    result = quantrun("run", "--model", saved_model(), "--output", tmp_path / "out", *source, HF_HUB_OFFLINE="1")
    (error,) = errors(result.stderr)
    assert result.returncode == 2 and "cannot read the hub dataset" in error and "pass --data with a text" in error
    assert not (tmp_path / "out").exists()
