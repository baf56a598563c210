"""Plain reads of tensors, against what safetensors and torch load."""

import os
import random
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from quantrun.config.job import ModelSection
from quantrun.errors import RunFailure
from quantrun.formats.sources import find_model, open_source
from quantrun.models import on_disk
from quantrun.models.on_disk import RowReader, locate
from quantrun.models.weights import WeightReader
from quantrun.pipeline import run_rank
from quantrun.process.activity import Activity
from tests.support.families import save_family
from tests.support.jobs import make_job
from tests.support.models import read_tensors
from tests.support.simulated_gpu import GPU, is_on_gpu, simulated_gpu


def tensors_to_store():
    torch.manual_seed(0)
    shared = torch.randn(9, 14)
    return {
        "matrix": torch.randn(13, 7).bfloat16(),
        "stack": torch.randn(3, 6, 10).half(),
        "vector": torch.arange(11),
        "flags": torch.randn(5, 3) > 0,
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 4),
        # torch.save keeps these as views.
        "transposed": shared.T,
        "window": shared[2:8, 3:12:2],
        "permuted": torch.randn(4, 5, 6).permute(2, 0, 1),
        "expanded": torch.randn(1, 5).expand(4, 5),
    }


@pytest.mark.parametrize("band_bytes", [1, 100, 2**20])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_any_part_is_what_torch_gives_for_it(name, band_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(on_disk, "_BAND_BYTES", band_bytes)
    tensors, file, generator = tensors_to_store(), tmp_path / name, random.Random(0)
    if file.suffix == ".bin":
        torch.save(tensors, file)
    else:
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, file, {"format": "pt"})

    def index(length):
        start, stop = sorted(generator.randint(0, length + 1) for _ in range(2))
        return generator.choice([slice(None), slice(start, stop), *[generator.randrange(length or 1)] * bool(length)])

    for key, tensor in tensors.items():
        assert locate(file, key).read().equal(tensor)
        for _ in range(40):
            part = tuple(map(index, tensor.shape[: generator.randint(0, tensor.dim())]))
            stored, expected = locate(file, key)[part], tensor[part]
            if expected.dim() == 2 and generator.random() < 0.5:
                stored, expected = stored.transposed, expected.T
            assert stored.read().equal(expected) and stored.read().dtype == tensor.dtype, (key, part)
            if expected.dim() and len(expected):
                rows = torch.tensor(
                    generator.choices(range(len(expected)), k=generator.randint(0, 9)), dtype=torch.long
                )
                assert stored.read_rows(rows).equal(expected[rows]), (key, part, rows)
                assert RowReader().read(stored, rows).equal(expected[rows])


def test_a_transposed_matrix_is_read_once_for_all_its_runs_of_rows(tmp_path):
    save_file({"a": torch.arange(60.0).view(6, 10)}, file := tmp_path / "model.safetensors")
    reader, stored = RowReader(), locate(file, "a").transposed
    with mock.patch("os.preadv", wraps=os.preadv) as reads:
        runs = [reader.read(stored, rows) for rows in torch.arange(10).split(2)]
    assert reads.call_count == 1 and torch.cat(runs).T.flatten().equal(torch.arange(60.0))


def test_a_file_that_was_cut_or_replaced_is_named(tmp_path):
    save_file({"a": torch.ones(50)}, file := tmp_path / "model.safetensors")
    stored = locate(file, "a")
    with pytest.raises(IndexError):
        stored.read_rows(torch.tensor([50]))
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(RunFailure, match=r"model\.safetensors ends before"):
        stored.read()
    save_file({"b": torch.ones(5)}, file)
    with pytest.raises(RunFailure, match=r"cannot find a in .*model\.safetensors"):
        locate(file, "a")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_pickles_storage_that_is_short_or_compressed_is_not_read_as_values(compression, tmp_path):
    torch.save({"a": torch.ones(50)}, tmp_path / "whole.bin")
    with zipfile.ZipFile(tmp_path / "whole.bin") as whole, zipfile.ZipFile(tmp_path / "a.bin", "w", compression) as new:
        for name in whole.namelist():
            is_cut = "/data/" in name and compression == zipfile.ZIP_STORED
            new.writestr(name, whole.read(name)[: 100 if is_cut else None])
    with pytest.raises(RunFailure, match="compressed or cut short"):
        locate(tmp_path / "a.bin", "a")


@pytest.mark.slow
def test_a_job_maps_no_file_of_its_model_journal_or_checkpoint(model, tmp_path):
    mapped, check = set(), torch.Tensor.float

    def noting(tensor):
        """Every part of a job converts the tensors that it has read, while it holds them."""
        mapped.update(line for line in Path("/proc/self/maps").read_text().splitlines() if str(tmp_path) in line)
        return check(tensor)

    job = make_job(model, tmp_path / "out", "evaluation.enabled=yes", "data.samples=2", "engine.device=cpu")
    with mock.patch.object(torch.Tensor, "float", noting):
        run_rank(job, torch.device("cpu"), Activity())
    assert not mapped


def test_llama_4s_experts_travel_as_stored_and_are_transposed_on_the_gpu(tmp_path):
    section = ModelSection(source=str(folder := save_family(tmp_path, "llama4_text")))
    reader, experts = WeightReader(open_source(section, find_model(section))), "model.layers.1.feed_forward.experts"
    transposed_on, contiguous = [], torch.Tensor.contiguous

    def noting(tensor):
        if not tensor.is_contiguous():
            transposed_on.append(is_on_gpu(tensor))
        return contiguous(tensor)

    with simulated_gpu(), mock.patch.object(torch.Tensor, "contiguous", noting):
        weight = reader.read(f"{experts}.2.up_proj.weight", device=GPU).cpu()
    assert set(transposed_on) == {True} and weight.is_contiguous()
    assert weight.equal(read_tensors(folder)[f"{experts}.gate_up_proj"][2, :, 128:].T)
