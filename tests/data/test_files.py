"""Files as people save them give the clean file's samples, or a message that names the cause and the line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random

import pyarrow
import pyarrow.parquet
import pytest

from quantrun.data import json_files, text_files
from quantrun.data.tables import table_rows
from quantrun.errors import Refusal
from tests.support.data import LINES, RECORDS, TEXT, TEXTS, as_lines, decoded


def as_table(rows, **dialect):
    csv.writer(buffer := io.StringIO(), **{"lineterminator": "\n", **dialect}).writerows(rows)
    return buffer.getvalue()


def as_parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), buffer := io.BytesIO(), row_group_size=7)
    return buffer.getvalue()


ROWS = [["id", "text"], *enumerate(TEXTS)]
CSV = as_table(ROWS)
FORMS = {"data.txt": TEXT, "data.jsonl": LINES, "data.json": json.dumps(RECORDS, indent=2), "data.csv": CSV}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".zst": lambda content: pyarrow.compress(content, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
}


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_encoding_and_line_ends_do_not_matter(choose, name, encoding):
    assert choose(FORMS[name].replace("\n", "\r\n").encode(encoding), name) == choose(FORMS[name], name)


@pytest.mark.parametrize("name", FORMS)
def test_a_byte_order_mark_does_not_matter_under_a_named_encoding(choose, name):
    assert choose(FORMS[name].encode("utf-8-sig"), name, encoding="utf-8") == choose(FORMS[name], name)


@pytest.mark.parametrize("name", [*FORMS, "data.parquet"])
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compression_does_not_matter(choose, name, suffix):
    content = FORMS[name].encode() if name in FORMS else as_parquet(RECORDS)
    packed, plain = COMPRESSORS[suffix](content), choose(content, name)
    assert choose(packed, name + suffix) == choose(packed, name) == plain == choose(content, f"{name}.gz")


SAME_RECORDS = {
    "blanks.jsonl": "\n" + LINES.replace("\n", "\n \n") + '{"text": null}\n{"text": " "}\n{}\nnull',
    "array.jsonl": json.dumps(RECORDS, indent=2),
    "one-line.jsonl": json.dumps(RECORDS),
    "lines.json": LINES,
    "lines.txt": LINES,
    "upper.JSONL": LINES,
    "spread.json": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}, indent=2),
    "trailing-comma.json": json.dumps(RECORDS)[:-1] + ",]",
    "strings.json": json.dumps(TEXTS),
    "joined.jsonl": LINES.replace('{"id": "9"', '\ufeff{"id": "9"'),
    "letter-case.jsonl": LINES.replace('"text"', '" Text"'),
    "own-bos.jsonl": LINES.replace('"Record', '"<s><s>Record'),
    "plain.csv": CSV,
    "semicolons.csv": as_table(ROWS, delimiter=";"),
    "tabs.csv": as_table(ROWS, delimiter="\t"),
    "commas.tsv": CSV,
    "quoted.csv": as_table(ROWS, quoting=csv.QUOTE_ALL),
    "title.csv": "sep=;\nCalibration text, autumn;\n;\n" + as_table(ROWS, delimiter=";"),
    "blank-rows.csv": CSV.replace("\n", "\n,\n\n") + "99,\n",
    "spaces.csv": CSV.replace("id,text", " ID , Text ").replace(",Record", ", Record").replace(".\n", ". \n"),
    "spare-columns.csv": CSV.replace("\n", ",,\n"),
    "index.csv": CSV.replace("id,", ",", 1),
    "joined.csv": CSV.replace("\n9,", "\nid,text\n9,"),
    "one-column.csv": "\n".join(["text", *TEXTS]),
    "data.parquet": as_parquet(RECORDS),
    "parquet.bin": as_parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_records_in_other_forms_give_the_same_samples(choose, name):
    assert choose(SAME_RECORDS[name], name).digest == choose(LINES, "data.jsonl").digest


def test_a_column_and_an_encoding_can_be_named(choose):
    clean = choose(LINES, "data.jsonl")
    assert choose(LINES.replace('"text"', '"body"'), "a.jsonl", column="Body") == clean
    assert choose(CSV.replace("text", "Full Text", 1), "a.csv", column="full_text") == clean
    assert choose(CSV.encode("cp1252"), "a.csv", encoding="cp1252") == clean


@pytest.mark.parametrize(("start", "ending"), [("", ""), ("\n\n", "\n\n\n"), ("", "\n  \n")])
def test_how_a_text_file_begins_and_ends_does_not_matter(choose, start, ending):
    assert choose(start + TEXT.rstrip() + ending, samples=1000) == choose(TEXT, samples=1000)


def test_awkward_text_stays_text(choose):
    assert decoded(choose('{"text": "cut \\ud83d"}', "data.jsonl")) == ["cut \ufffd"]
    assert decoded(choose('text\tid\n"Yes," he said\t1\n5" disk\t2', "a.tsv")) == ['"Yes," he said', '5" disk']
    assert decoded(choose('text\nYes, and no\n"a;b"', "a.csv")) == ["Yes, and no", "a;b"]
    assert decoded(choose('id,text\n1,"two\r\nlines"\n2,1984', "a.csv")) == ["two\nlines", "1984"]


def test_folders_globs_and_slices(choose, tmp_path):
    parts = {"a.jsonl": as_lines(RECORDS[:9]), "b/c.csv": as_table([ROWS[0], *ROWS[10:]]), "README.md": "About"}
    for name, content in (parts | {".git/x.txt": "x", "notes.docx": "x"}).items():
        (tmp_path / "set [1]" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "set [1]" / name).write_text(content)
    whole = choose(None, "set [1]")
    assert whole == choose(LINES, "data.jsonl") and "notes.docx" in whole.warnings[0]
    assert decoded(choose(None, "set*/**/*.csv", samples=99)) == TEXTS[9:]
    assert decoded(choose(None, "data.jsonl", split="train[2:5]+[38:]")) == TEXTS[2:5] + TEXTS[38:]
    for settings, message in [({"split": "test"}, "neither configs nor splits"), ({"split": "[:5%]"}, "not known")]:
        with pytest.raises(Refusal, match=message):
            choose(None, "data.jsonl", **settings)
    with pytest.raises(Refusal, match="no file matches"):
        choose(None, "*.parquet")


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (LINES + '{"text": \n' + LINES, "a.jsonl", "a.jsonl, line 41: not valid JSON"),
        ('{"text": "a",\n' + LINES, "a.jsonl", "line 1: not valid JSON"),
        (json.dumps(RECORDS, indent=1).replace('"3",', '"3"'), "a.json", "line 16: not valid JSON"),
        (json.dumps(RECORDS, indent=1)[:-2], "a.json", "line 161: .* ends in the middle"),
        (LINES + '{"body": "x"}\n', "a.jsonl", "line 41: no field 'text'"),
        (LINES + '{"text": ["x"]}\n', "a.jsonl", "line 41: expected text"),
        (LINES.replace('"text"', '"body"'), "a.jsonl", "Choose from id, body, as in --set data.column=body"),
        ('{"score": 1}', "a.jsonl", "no text field"),
        ('{"text": ' + "[" * 100_000, "a.jsonl", "line 1: a record may be nested 64 levels"),
        ('[{"text": "a"},\n{"text": "a", "b":' + "[" * 64 + "]" * 64 + "}]", "a.json", "line 2: .* nested 64 levels"),
        ('{"text": ""}', "a.jsonl", "is empty"),
        ("\n", "a.csv", "is empty"),
        (("plain\n" * 5000 + "café").encode("cp1252"), "a.txt", "not utf-8 .* byte 0xe9 .*encoding=cp1252"),
        (b"binary \0\0 data", "a.txt", "binary data"),
        (b"PK\x03\x04", "a.xlsx", "a spreadsheet"),
        ("version https://git-lfs.github.com/spec/v1", "a.jsonl", "git lfs pull"),
        ("Title\nquestion;answer\n1;2\n", "a.csv", "Choose from 'question, answer'"),
        (CSV + "40,a, b\n", "a.csv", "line 42: 3 cells under a header of 2"),
        (CSV + '40,"open\n41,x\n', "a.csv", "line 42: its quotation marks do not pair up"),
        ("text,text\na,b\n", "a.csv", "two columns are called 'text'"),
        (gzip.compress(LINES.encode())[:-30], "a.jsonl.gz", "truncated or damaged"),
        (as_parquet(RECORDS)[:-30], "a.parquet", "not a whole Parquet file"),
    ],
    ids=lambda value: ascii(value)[-24:],
)
def test_bad_data_is_refused_with_its_place(choose, content, name, message):
    with pytest.raises(Refusal, match=message):
        choose(content, name)


@pytest.mark.parametrize(
    ("content", "name", "line"),
    [
        (as_lines([{"text": "a"}, {"text": "b" * 500}]), "a.jsonl", 2),
        (json.dumps([{"text": "a"}, {"text": "b" * 500}], indent=1), "a.json", 5),
        ('id,text\n1,a\n2,"' + "b\n" * 250 + '"', "a.csv", 3),
    ],
    ids=["lines", "array", "table"],
)
def test_a_record_past_the_limit_is_refused(content, name, line, choose, monkeypatch):
    monkeypatch.setattr(text_files, "MAX_RECORD_CHARACTERS", 100)
    monkeypatch.setattr(json_files, "_READ_CHARACTERS", 40)
    with pytest.raises(Refusal, match=f"line {line}: a record may have 100 characters"):
        choose(content, name)


def random_text(generator):
    return "".join(generator.choices(['"', "\\", ",", ";", "\t", "\n", " ", "[", "]", "{", "}", "é", "😀", "a"], k=12))


def random_value(generator, depth=0):
    kinds = [lambda: random_text(generator), lambda: generator.uniform(-1e9, 1e9), lambda: None, lambda: True]
    kinds += [lambda: [random_value(generator, depth + 1) for _ in range(generator.randrange(4))]] * (depth < 3)
    return generator.choice(kinds)()


@pytest.mark.parametrize("seed", range(30))
def test_the_json_reader_agrees_with_json_wherever_a_read_ends(seed, tmp_path, monkeypatch):
    generator, path = random.Random(seed), tmp_path / "a.json"
    records = [{random_text(generator): random_value(generator) for _ in range(3)} for _ in range(12)]
    style = {"indent": generator.choice([None, 0, 2]), "ensure_ascii": generator.random() < 0.5}
    monkeypatch.setattr(json_files, "_READ_CHARACTERS", generator.randint(1, 90))
    path.write_text(json.dumps(records, **style))
    assert [record for _, record in json_files.json_records(path, None)] == records
    monkeypatch.undo()
    path.write_text("\n".join(json.dumps(record, **style) for record in records))
    assert [record for _, record in json_files.json_records(path, None)] == records


@pytest.mark.parametrize("seed", range(30))
def test_the_table_reader_gives_back_what_csv_wrote(seed, tmp_path):
    generator, path = random.Random(seed), tmp_path / "a.csv"
    rows = [[f"a{random_text(generator)}z" for _ in range(3)] for _ in range(40)]
    dialect = {"delimiter": generator.choice(",;\t|"), "quoting": generator.choice([csv.QUOTE_ALL, csv.QUOTE_MINIMAL])}
    path.write_text("A title\n" * generator.randrange(3) + as_table([["id", "text", "more"], *rows], **dialect))
    assert [list(row.values()) for _, row in table_rows(path, None, lambda name: name == "text")] == rows


@pytest.mark.parametrize("seed", range(10))
def test_passages_make_up_the_text(seed, tmp_path):
    generator = random.Random(seed)
    text = "".join(generator.choices(["word ", "line\n", "x\n\n"], weights=[20, 2, 1], k=400))
    found = "".join(text_files.passages(io.StringIO(text), tmp_path, generator.randint(8, 200)))
    assert found == text.rstrip() + "\n"
