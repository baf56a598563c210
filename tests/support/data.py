"""Small calibration data."""

import json

from tests.support.models import CORPUS, tokenizer

TEXT = CORPUS.read_text(encoding="utf-8")
TEXTS = [f"Record {number} is about café number {number * 7}." for number in range(40)]


def as_lines(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


RECORDS = [{"id": str(index), "text": text} for index, text in enumerate(TEXTS)]
LINES = as_lines(RECORDS)


def decoded(samples, special=False):
    return [tokenizer().decode(ids, skip_special_tokens=not special) for ids in samples.sequences]
