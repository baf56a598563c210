"""A stray file does not take over a folder, and a stray quotation mark does not swallow rows."""

import pytest

from quantrun.config.job import DataSource
from quantrun.data.locations import locate
from quantrun.errors import Refusal
from tests.data.test_files import as_table
from tests.support.data import LINES, TEXT, as_lines, decoded

DOCUMENTS = {f"docs/{n}.md": TEXT for n in range(2)}
PHOTOS = {f"{n}.jpg": "" for n in range(5)}


@pytest.fixture
def read(tmp_path):
    def read(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        return [str(file.relative_to(tmp_path)) for file in locate(DataSource(source=str(tmp_path))).files]

    return read


@pytest.mark.parametrize(
    ("data", "strays"),
    [
        (DOCUMENTS, {"package.json": '{"private": "yes"}'}),
        (DOCUMENTS, {"banner.webp": "", "index.json": '["docs/0.md"]'}),
        ({"a.jsonl": LINES, "b.txt": TEXT}, {"chart.png": "", "about.md": "Tickets."}),
        ({"book.txt": TEXT}, {"book.jpg": "", "manifest.csv": "path\nbook.txt"}),
        ({"train.jsonl": LINES * 3}, {"manifest.json": '{"files": ["train.jsonl"]}'}),
        (PHOTOS, {"info.json": '{"camera": "old"}', "notes.txt": "Taken in May.", "0.txt": "A gate."}),
        ({"metadata.jsonl": as_lines({"file_name": name} for name in PHOTOS)}, PHOTOS),
    ],
)
def test_the_folders_data_is_read(data, strays, read):
    assert read(data | strays) == sorted(data)


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (DOCUMENTS | {"pages.csv": "page\n0.md\n"}, "'0.md' and 1 file such as 'pages.csv'"),
        (DOCUMENTS | PHOTOS, "'0.md' and 5 files such as '0.jpg'"),
        (DOCUMENTS | {"icon.png": "", "site.json": '{"icon": "icon.png"}'}, "'site.json'"),
    ],
)
def test_what_could_be_either_is_refused(files, named, read):
    with pytest.raises(Refusal, match=f"{named}, and either could be the data. Name it with a glob"):
        read(files)


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [("a.csv", "text,label", "{},spam"), ("a.tsv", "n\ttext", "7\t{}"), ("a.csv", "text", "{}")],
)
def test_rows_between_two_stray_quotation_marks_are_not_one_cell(name, header, row, choose):
    texts = [f"Row {number}" for number in range(90)]
    texts[10], texts[50] = '"Never closed', 'A 9"'
    with pytest.raises(Refusal, match="line 12: a quotation mark opens a cell that ends in line 52"):
        choose("\n".join([header, *map(row.format, texts)]), name)


@pytest.mark.parametrize("row", ["{},spam", "doc-{1}.txt,{0}", "{},0.{}"])
def test_two_joined_rows_are_known_by_their_other_cells(row, choose):
    texts = [f"Row {number}" for number in range(20)]
    texts[0], texts[1] = '"Never closed', 'A 9"'
    header = "file,text" if row.startswith("doc") else "text,label"
    with pytest.raises(Refusal, match="line 2: a quotation mark opens a cell that ends in line 3"):
        choose("\n".join([header, *(row.format(text, n) for n, text in enumerate(texts))]), "a.csv")


def test_a_cell_of_two_lines_with_a_comma_is_a_cell(choose):
    texts = ["Dear all, hello\nand goodbye", "Dear all,\ngoodbye", *(f"Row {number}" for number in range(6))]
    rows = ([text, "ham" * (text != "Row 0")] for text in texts)
    assert decoded(choose(as_table([["text", "label"], *rows]), "a.csv")) == texts


@pytest.mark.parametrize("header", [["text"], ["id", "text"]])
def test_cells_of_many_lines_are_still_cells(header, choose):
    texts = ["\n".join(f"Line {line} of {number}" + ", yes" * (line % 2) for line in range(25)) for number in range(25)]
    table = as_table([header, *([number, text][-len(header) :] for number, text in enumerate(texts))])
    assert decoded(choose(table, "a.csv", samples=25, seq_len=900)) == texts


def test_far_fewer_tokens_than_were_asked_for_are_named(choose):
    samples = choose(as_lines({"text": f"{number}"} for number in range(20)), "a.jsonl", seq_len=200)
    assert len(samples.sequences) == 8 and "where --samples and --seq-len ask for up to 1600" in samples.warnings[0]
