"""Drawing, packing, mixing and batching."""

import random
import re

import pytest

from quantrun.config.job import DataSection
from quantrun.data.examples import Example
from quantrun.data.samples import Samples, dp_batches
from quantrun.data.select import choose_samples, draw
from quantrun.errors import Refusal
from tests.support.data import LINES, TEXT, TEXTS, decoded
from tests.support.models import tokenizer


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


def test_records_can_be_packed_and_lines_can_be_samples(choose):
    packed = choose(LINES, "data.jsonl", packing=True)
    assert [len(ids) for ids in packed.sequences] == [48] * 8
    assert all(ids[0] == 0 and ids.count(0) == 1 for ids in packed.sequences)
    *whole, _ = tokenizer().decode([token for ids in packed.sequences for token in ids[1:]]).split("</s>")
    assert len(whole) > 5 and whole == [text for text in TEXTS if text in whole]
    assert choose("\n\n".join(TEXTS), packing=False) == choose(LINES, "data.jsonl")


def test_a_draw_is_the_start_of_one_random_order():
    examples = [Example("", "x" * size) for size in random.Random(0).choices(range(1, 50), k=300)]
    everything = draw(examples, 7, 10**6, lambda example: len(example.content))
    for amount in (1, 49, 50, 700):
        drawn = draw(examples, 7, amount, lambda example: len(example.content))
        sizes = [len(example.content) for _, example in drawn]
        assert drawn == everything[: len(drawn)] and sum(sizes[:-1]) < amount <= sum(sizes)


def test_a_mix_takes_each_sources_share(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    (tmp_path / "b.jsonl").write_text(LINES.replace('"text"', '"body"'))
    parts = [str(tmp_path / "a.txt"), {"source": str(tmp_path / "b.jsonl"), "weight": 3, "column": "body"}]
    samples = choose_samples(DataSection(mix=parts, samples=12), 48, tokenizer())
    assert [text in TEXTS for text in decoded(samples)] == [False] * 3 + [True] * 9
    with pytest.raises(Refusal, match="gives it none of the 1 sample\\."):
        choose_samples(DataSection(mix=parts, samples=1), 48, tokenizer())


def test_too_few_samples_and_repetition_are_warned_of_with_numbers(choose):
    assert choose(TEXT).warnings == choose(LINES, "a.jsonl").warnings == []
    (few,) = choose(LINES, "a.jsonl", samples=50).warnings
    assert "only 40 of the 50 samples" in few
    (repeated,) = choose("".join(LINES.splitlines(True)[:2]) * 5, "a.jsonl", samples=10).warnings
    assert re.search(r"repetitive: 8\d% .* 2 of 10 are distinct", repeated)


@pytest.mark.parametrize("replicas", [1, 2, 3, 8])
@pytest.mark.parametrize("batch_size", [1, 2, 9])
def test_batches_hold_every_sample_once(replicas, batch_size):
    samples = Samples([[index] * (1 + index % 3) for index in range(5)])
    batches = [batch for dp_rank in range(replicas) for batch in dp_batches(samples, batch_size, dp_rank, replicas)]
    assert sorted(item for batch in batches for item in batch.items()) == list(enumerate(samples.sequences))
    assert all(0 < len(batch) <= batch_size for batch in batches)
