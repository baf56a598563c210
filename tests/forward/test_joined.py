"""Phi-3, which stores q, k and v as one linear, and gate and up as another."""

import pytest
import torch

from quantrun.calibrate.prepare import try_model_and_choose_samples
from quantrun.errors import Refusal
from quantrun.formats.verify.checkpoint import verify_checkpoint
from quantrun.plan.plan import make_plan
from tests.support.decoding import DECODERS
from tests.support.exports import journalled, source_of
from tests.support.families import load_family, save_family
from tests.support.jobs import make_job, run_here
from tests.support.models import edit_config, edit_tensors, read_tensors

QKV = "model.layers.1.self_attn.qkv_proj"


@pytest.fixture
def phi(tmp_path):
    return save_family(tmp_path / "phi", "phi3")


@pytest.mark.parametrize(
    ("algorithm", "setting"),
    [("int4", "symmetric=false"), ("block_fp8", "group_size=32"), ("mxfp4", "kv_cache=none"), ("fp8", "kv_cache=fp8")],
)
def test_each_part_keeps_its_rows_scales_and_zero_points(phi, tmp_path, algorithm, setting):
    run_here(make_job(phi, output := tmp_path / "out", f"quantization.{setting}", algorithm=algorithm))
    linears = journalled(output, algorithm)[0]
    expected = torch.cat([linears[QKV.replace("qkv", part)].decode() for part in "qkv"])
    torch.testing.assert_close(DECODERS["hf"](output / "hf")[f"{QKV}.weight"].float(), expected, rtol=3e-7, atol=0)


def test_a_joined_linear_is_ignored_by_its_own_name(phi, tmp_path):
    report = run_here(make_job(phi, tmp_path / "out", f"quantization.ignore={QKV}", algorithm="int4"))
    assert not report["warnings"]
    assert load_family(tmp_path / "out/hf").get_submodule(QKV).weight.equal(read_tensors(phi)[f"{QKV}.weight"])


def test_parts_in_the_wrong_order_are_found(phi, tmp_path):
    run_here(make_job(phi, tmp_path / "out", algorithm="fp8"))
    name = f"{QKV}.weight"
    edit_tensors(
        tmp_path / "out/hf",
        lambda tensors: tensors.update({name: torch.cat([tensors[name][:128], *tensors[name][128:].chunk(2)[::-1]])}),
    )
    assert QKV in str(verify_checkpoint(tmp_path / "out/hf", source_of(phi)).faults)


def test_a_missing_or_misshapen_one_is_named_as_it_is_stored(phi, tmp_path):
    edit_tensors(phi, lambda tensors: tensors.update({f"{QKV}.weight": tensors[f"{QKV}.weight"][:200]}))
    with pytest.raises(Refusal, match=r"in model\.layers\.1, self_attn\.qkv_proj has 200 outputs, .* calls for 256"):
        source_of(phi)
    edit_tensors(phi, lambda tensors: tensors.pop(f"{QKV}.weight"))
    with pytest.raises(Refusal, match=rf"{QKV}\.weight, which its weight files lack"):
        try_model_and_choose_samples(make_plan(make_job(phi, tmp_path / "out")))


def test_long_samples_do_not_change_the_rope_of_short_ones(phi, tmp_path):
    edit_config(phi, rope_scaling={"type": "longrope"}, original_max_position_embeddings=64)
    with pytest.raises(Refusal, match="--batch-size 1, or --seq-len 64"):
        make_plan(make_job(phi, tmp_path / "out", "data.seq_len=65", "data.batch_size=2"))
    assert make_plan(make_job(phi, tmp_path / "out", "data.seq_len=65", "data.batch_size=1")).seq_len == 65
