import random
import threading
from contextlib import closing
from dataclasses import replace

import pytest
import torch

from quantrun.errors import RunFailure
from quantrun.quant.algorithms import GroupId
from quantrun.quant.schemes import NumberFormat
from quantrun.quant.tensors import LinearRecord, QuantizedLinear, SolvedGroup
from quantrun.store.journal import Journal, JournalWriter

GROUP = GroupId(3, "gate_up")
IDENTITY = {"model": "abc", "samples": "def"}


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.start(IDENTITY, "bfloat16", "a tokenizer", keep_entries=False)
    return journal


def group_of(codes, block="mlp"):
    linear = QuantizedLinear(codes=codes, scale=torch.rand(len(codes), 1).bfloat16(), input_scale=torch.rand(1))
    record, paths = LinearRecord(7, 0.25, ("a reason",)), (f"{block}.gate_proj", f"{block}.up_proj")
    return SolvedGroup(dict.fromkeys(paths, linear), dict.fromkeys(paths, record))


@pytest.mark.parametrize(
    ("codes", "kind", "bits"),
    [
        (torch.arange(-8, 8, dtype=torch.int8).repeat(4).view(2, 32), "int", 4),
        (torch.arange(-8, 7, dtype=torch.int8).view(3, 5), "int", 4),
        (torch.arange(-128, 128).to(torch.int8).view(4, 64), "int", 8),
        (torch.linspace(-448, 448, 64).to(torch.float8_e4m3fn).view(4, 16), "float", 8),
        (
            torch.tensor([[0, 0.5, 1, 1.5, 2, 3, 4, 6], [-6, -4, -3, -2, -1.5, -1, -0.5, 0]]).to(torch.float8_e4m3fn),
            "float",
            4,
        ),
    ],
    ids=["int4", "odd-width", "int8", "fp8", "fp4"],
)
def test_an_entry_comes_back_as_written(journal, codes, kind, bits):
    solved = group_of(codes)
    packed = {name: each.packed(NumberFormat(kind, bits, "channel")) for name, each in solved.linears.items()}
    journal.write("a", {GROUP: replace(solved, linears=packed)})
    found = journal.read("a", GROUP)
    assert found.records == solved.records
    for name, linear in solved.linears.items():
        assert found.linears[name].codes.dtype == codes.dtype
        assert torch.equal(found.linears[name].decode(), linear.decode())
        assert torch.equal(found.linears[name].input_scale, linear.input_scale)
        assert torch.equal(journal.small_tensors("a", GROUP)[f"{name}:input_scale"], linear.input_scale)
    assert journal.find("another candidate", GROUP) is None


def experts(layer, numbers):
    codes = {n: torch.full((8, 32), n, dtype=torch.int8) for n in numbers}
    return {GroupId(layer, f"expert{n}_down"): group_of(each, f"experts.{n}") for n, each in codes.items()}


def test_damage_never_changes_what_is_read(journal):
    journal.write("a", entries := experts(3, (1, 5)))
    (path,) = journal.folder.glob("a/*")
    intact = path.read_bytes()
    for position in random.Random(0).sample(range(len(intact)), 300):
        path.write_bytes(intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :])
        found = {entry: Journal(journal.folder).find("a", entry) for entry in entries}
        # Only the file's own label, which nothing reads, may change unseen.
        assert None in found.values() or position < intact.index(b"quantrun"), position
        for entry, solved in found.items():
            assert solved is None or same(solved, entries[entry]), position
    path.write_bytes(intact[:-1])
    with pytest.raises(RunFailure, match="damaged"):
        Journal(journal.folder).read("a", next(iter(entries)))


def same(got, expected):
    pairs = ((got.linears[name], linear) for name, linear in expected.linears.items())
    return got.records == expected.records and all(a.decode().equal(b.decode()) for a, b in pairs)


def test_an_entry_is_found_in_whichever_file_of_its_layer_holds_it(journal):
    files = [experts(3, (0, 2, 4)), experts(3, (1, 3)), experts(4, (4, 0))]
    for entries in files:
        journal.write("a", entries)
    assert len(list(journal.folder.glob("a/*"))) == 3
    assert all(same(journal.read("a", entry), solved) for entries in files for entry, solved in entries.items())
    with pytest.raises(RunFailure, match=r"expert5_down of layer 3 in .* is missing"):
        journal.read("a", GroupId(3, "expert5_down"))
    journal.remove_layer("a", 3)
    assert [file.name for file in journal.folder.glob("a/*")] == ["0004.expert4_down.safetensors"]


def test_the_writer_works_behind_its_caller_and_gathers_entries_into_one_file(journal, monkeypatch):
    may_write, write = threading.Event(), journal.write
    monkeypatch.setattr(journal, "write", lambda *arguments: may_write.wait(60) and write(*arguments))
    with closing(JournalWriter(journal)) as writer:
        writer.add("a", experts(0, (0, 1)))
        writer.add("a", experts(0, (2,)))
        writer.end_files()
        assert not list(journal.folder.glob("a/*"))
        may_write.set()
        writer.wait()
        assert len(list(journal.folder.glob("a/*"))) == 1 and journal.find("a", GroupId(0, "expert2_down"))


def test_a_write_that_fails_in_the_background_is_not_lost(journal):
    (journal.folder / "a").write_text("in the way")
    with closing(JournalWriter(journal)) as writer, pytest.raises(FileExistsError):
        writer.add("a", experts(0, (0,)))
        writer.wait()


def test_a_journal_tells_how_a_job_differs_from_the_one_that_filled_it(journal):
    other = {**IDENTITY, "samples": "xyz"}
    assert journal.differences(other) is None
    journal.write("a", {GROUP: group_of(torch.zeros(2, 2, dtype=torch.int8))})
    assert journal.differences(IDENTITY) == [] and journal.differences(other) == ["samples"]
    assert journal.start(IDENTITY, "float32", "a tokenizer", keep_entries=True) == ["bfloat16", "float32"]
    assert journal.start(other, "float32", "a tokenizer", keep_entries=False) == ["float32"]
    assert journal.find("a", GROUP) is None
