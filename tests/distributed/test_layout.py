import random

import pytest

from quantrun.config.job import ParallelSection
from quantrun.distributed.layout import Layout, check_split, layout_for_gpus, layout_for_ranks, plan_windows
from quantrun.errors import Refusal
from quantrun.process.host import cgroup_headroom
from tests.support.models import llama_architecture

LLAMA = llama_architecture(80, 3072, 28672, 24, 8)


@pytest.mark.parametrize(
    ("settings", "gpus", "layout"),
    [({}, 8, (1, 1, 8)), ({"tp": 2, "pp": 2}, 8, (2, 2, 2)), ({"dp": 2}, 8, (1, 1, 2)), ({"pp": 3}, 0, (1, 3, 1))],
)
def test_spare_gpus_become_replicas(settings, gpus, layout):
    assert layout_for_gpus(ParallelSection(**settings), gpus) == Layout(*layout)


def test_a_layout_must_fit_its_ranks():
    assert layout_for_ranks(ParallelSection(tp=2), 6) == Layout(2, 1, 3)
    with pytest.raises(Refusal, match="a multiple of 4 ranks, but the job was started with 6"):
        layout_for_ranks(ParallelSection(tp=4), 6)
    with pytest.raises(Refusal, match="needs 4 ranks, but the job was started with 8"):
        layout_for_ranks(ParallelSection(tp=2, dp=2), 8)
    with pytest.raises(Refusal, match="needs 16 ranks with a GPU each, but 8 can be seen"):
        layout_for_gpus(ParallelSection(tp=8, pp=2), 8)


@pytest.mark.parametrize(
    ("settings", "window", "message"),
    [
        ({"tp": 6}, None, "KV heads. This model takes --tp 1, 2, 4, 8"),
        ({"tp": 24}, None, "MLP width"),
        ({"pp": 4}, 3, "Use 4 or more"),
        ({"first_stage_layers": 2}, None, "need --pp 2"),
        ({"pp": 2, "first_stage_layers": 2, "last_stage_layers": 3}, None, "add up to 80"),
        ({"pp": 3, "first_stage_layers": 7}, 8, "Give them 6 at most"),
    ],
)
def test_an_impossible_split_names_one_that_works(settings, window, message):
    with pytest.raises(Refusal, match=message):
        check_split(ParallelSection(**settings), window, LLAMA)


def test_windows_cover_every_layer_once_and_in_order():
    generator = random.Random(0)
    for _ in range(300):
        layers = generator.randint(1, 40)
        pp = generator.randint(1, min(layers, 6))
        size = generator.randint(pp, layers + 3)
        windows = plan_windows(layers, size, ParallelSection(pp=pp))
        assert [layer for window in windows for stage in window.stages for layer in stage] == list(range(layers))
        for window in windows:
            lengths = [len(stage) for stage in window.stages]
            assert len(lengths) == pp and sum(lengths) <= size and max(lengths) - min(lengths) <= 1


def test_a_memory_limit_on_a_parent_cgroup_counts(tmp_path):
    for group, limit in {"job": "1000", "job/task": "max"}.items():
        (tmp_path / group).mkdir()
        (tmp_path / group / "memory.max").write_text(limit + "\n")
        (tmp_path / group / "memory.stat").write_text("anon 300\nfile 600\n")
    assert cgroup_headroom("3:cpu:/other\n0::/job/task\n", tmp_path) == [700]
