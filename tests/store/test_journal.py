import random

import pytest
import torch

from quantrun.errors import RunFailure
from quantrun.quant.algorithms import GroupId
from quantrun.quant.tensors import LinearRecord, QuantizedLinear, SolvedGroup
from quantrun.store.journal import Journal

GROUP = GroupId(3, "gate_up")
IDENTITY = {"model": "abc", "samples": "def"}


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "journal")
    journal.start(IDENTITY, "bfloat16", "a tokenizer", keep_entries=False)
    return journal


def group_of(codes):
    linear = QuantizedLinear(codes=codes, scale=torch.rand(len(codes), 1).bfloat16(), input_scale=torch.rand(1))
    record = LinearRecord(tokens=7, relative_error=0.25, fallbacks=("a reason",))
    return SolvedGroup(
        {"mlp.gate_proj": linear, "mlp.up_proj": linear}, {"mlp.gate_proj": record, "mlp.up_proj": record}
    )


@pytest.mark.parametrize(
    "codes",
    [
        torch.arange(-8, 8, dtype=torch.int8).repeat(4).view(2, 32),
        torch.arange(-8, 7, dtype=torch.int8).view(3, 5),
        torch.arange(-128, 128).to(torch.int8).view(4, 64),
        torch.linspace(-448, 448, 64).to(torch.float8_e4m3fn).view(4, 16),
    ],
    ids=["int4", "odd-width", "int8", "fp8"],
)
def test_an_entry_comes_back_as_written(journal, codes):
    solved = group_of(codes)
    journal.write("a", GROUP, solved)
    found = journal.read("a", GROUP)
    assert found.records == solved.records
    for name, linear in solved.linears.items():
        assert found.linears[name].codes.dtype == codes.dtype
        assert torch.equal(found.linears[name].decode(), linear.decode())
        assert torch.equal(found.linears[name].input_scale, linear.input_scale)
    assert journal.find("another candidate", GROUP) is None


def test_damage_never_changes_what_is_read(journal):
    solved = group_of(torch.randint(-8, 8, (8, 32), dtype=torch.int8))
    journal.write("a", GROUP, solved)
    path = journal.path("a", GROUP)
    intact = path.read_bytes()
    for position in random.Random(0).sample(range(len(intact)), 300):
        path.write_bytes(intact[:position] + bytes([intact[position] ^ 4]) + intact[position + 1 :])
        assert journal.find("a", GROUP) is None, position
    path.write_bytes(intact[:-1])
    with pytest.raises(RunFailure, match="damaged"):
        journal.read("a", GROUP)


def test_a_journal_tells_how_a_job_differs_from_the_one_that_filled_it(journal):
    other = {**IDENTITY, "samples": "xyz"}
    assert journal.differences(other) is None
    journal.write("a", GROUP, group_of(torch.zeros(2, 2, dtype=torch.int8)))
    assert journal.differences(IDENTITY) == [] and journal.differences(other) == ["samples"]
    assert journal.start(IDENTITY, "float32", "a tokenizer", keep_entries=True) == ["bfloat16", "float32"]
    assert journal.start(other, "float32", "a tokenizer", keep_entries=False) == ["float32"]
    assert journal.find("a", GROUP) is None
