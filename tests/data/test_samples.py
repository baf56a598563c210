import json

import pytest

from quantrun.data import records
from quantrun.data.samples import Samples, choose_samples, replica_batches
from quantrun.errors import Refusal
from quantrun.job import DataSection
from tests.support.models import CORPUS, tokenizer

TEXT = CORPUS.read_text(encoding="utf-8")
TEXTS = [f"Record {number} is about café number {number * 7}." for number in range(40)]
LINES = "".join(
    json.dumps({"id": str(index), "text": text}, ensure_ascii=False) + "\n" for index, text in enumerate(TEXTS)
)


@pytest.fixture
def choose(tmp_path):
    def choose(content, name="data.txt", adds_bos=True, **settings):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return choose_samples(DataSection(source=str(path), **{"samples": 8, **settings}), 48, tokenizer(adds_bos))

    return choose


def decoded(samples):
    return [tokenizer().decode(ids, skip_special_tokens=True) for ids in samples.sequences]


def test_running_text_gives_full_samples_with_one_bos(choose):
    samples = choose(TEXT)
    assert [len(ids) for ids in samples.sequences] == [48] * 8
    assert all(ids[0] == 0 and ids.count(0) == 1 for ids in samples.sequences)
    assert not any(0 in ids for ids in choose(TEXT, adds_bos=False).sequences)


def test_a_short_file_is_used_whole_and_once(choose):
    assert "".join(decoded(choose(TEXT[:900], samples=100))) == TEXT[:900].rstrip() + "\n"
    assert decoded(choose(LINES, "data.jsonl", samples=100)) == TEXTS


def test_sparse_text_is_read_until_there_are_enough_tokens(tmp_path):
    def few_tokens(text, **options):
        return {"input_ids": [5] * text.count("x")}

    few_tokens.bos_token_id = None
    path = tmp_path / "sparse.txt"
    path.write_text(("x" + "." * 99) * 1000)
    assert choose_samples(DataSection(source=str(path), samples=4), 48, few_tokens).tokens == 4 * 48


@pytest.mark.parametrize(("content", "name"), [(TEXT, "data.txt"), (LINES, "data.jsonl")], ids=["text", "jsonl"])
def test_the_seed_decides_and_the_batch_size_does_not(choose, content, name):
    digest = choose(content, name).digest
    assert choose(content, name, batch_size=7).digest == digest
    assert choose(content, name, seed=1).digest != digest


@pytest.mark.parametrize(("content", "name"), [(TEXT, "data.txt"), (LINES, "data.jsonl")], ids=["text", "jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_encoding_and_line_ends_do_not_matter(choose, content, name, encoding):
    assert choose(content.replace("\n", "\r\n").encode(encoding), name) == choose(content, name)


@pytest.mark.parametrize(
    ("content", "settings"),
    [
        (LINES.replace("\n", "\n\n") + '{"text": null}\n{"text": " "}', {}),
        (json.dumps([{"text": text} for text in TEXTS], indent=2), {}),
        (json.dumps(TEXTS), {}),
        (LINES.replace('"text"', '" Text"'), {}),
        (LINES.replace('"text"', '"body"'), {"column": "body"}),
        (LINES.replace('"Record', '"<s>Record'), {}),
        (LINES.encode("cp1252"), {"encoding": "cp1252"}),
    ],
    ids=["blanks", "array", "strings", "letter-case", "column", "own-bos", "cp1252"],
)
def test_records_in_other_forms_give_the_same_samples(choose, content, settings):
    assert choose(content, "data.jsonl", **settings) == choose(LINES, "data.jsonl")


@pytest.mark.parametrize("ending", ["", "\n\n\n", "\n  \n"])
def test_how_a_text_file_ends_does_not_matter(choose, ending):
    assert choose(TEXT.rstrip() + ending, samples=1000) == choose(TEXT, samples=1000)


def test_half_a_surrogate_pair_is_replaced(choose):
    assert decoded(choose('{"text": "cut \\ud83d"}', "data.jsonl")) == ["cut \ufffd"]


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (LINES + '{"text": \n', "a.jsonl", "a.jsonl, line 41: not valid JSON"),
        (LINES + '{"body": "x"}\n', "a.jsonl", "line 41: no field 'text'"),
        (LINES + '{"text": 5}\n', "a.jsonl", "line 41: expected text"),
        (LINES.replace('"text"', '"body"'), "a.jsonl", "Choose from id, body"),
        ('{"messages": []}', "a.jsonl", "no text field"),
        ('{"text": ' + "[" * 100_000, "a.jsonl", "line 1: cannot read the record"),
        ('{"text": ""}', "a.jsonl", "is empty"),
        (LINES.encode("cp1252"), "a.jsonl", "data.encoding=cp1252"),
        (b"PAR1 \0\0 binary", "a.txt", "binary data"),
        ("a,b\n1,2\n", "a.csv", "not a supported data source"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_data_is_refused_with_its_place(choose, content, name, message):
    with pytest.raises(Refusal, match=message):
        choose(content, name)


def test_a_record_past_the_limit_is_refused(choose, monkeypatch):
    monkeypatch.setattr(records, "MAX_RECORD_CHARACTERS", 20)
    with pytest.raises(Refusal, match="line 1: a record may have 20 characters"):
        choose(LINES, "data.jsonl")


@pytest.mark.parametrize("replicas", [1, 2, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 2, 9])
def test_batches_hold_every_sample_once(replicas, batch_size):
    samples = Samples([[index] * (1 + index % 3) for index in range(5)])
    batches = [
        batch for replica in range(replicas) for batch in replica_batches(samples, batch_size, replica, replicas)
    ]
    assert sorted(item for batch in batches for item in batch.items()) == list(enumerate(samples.sequences))
    assert all(0 < len(batch) <= batch_size for batch in batches)
