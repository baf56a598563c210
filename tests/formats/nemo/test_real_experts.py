"""NeMo 2.7.3 as the judge of Mixtral and Llama 4: it writes them, and restores what is made of them."""

import json

import pytest
import torch

from quantrun.formats.nemo.context import _for_transformers_4
from tests.support import image_loop
from tests.support.exports import export, journalled
from tests.support.families import load_family
from tests.support.jobs import make_job, read_report, reader_python, run_here, torchrun
from tests.support.judges import ask
from tests.support.megatron_on_cpu import PIXELS, PROMPT, with_images
from tests.support.processors import processor
from tests.support.served import distance, typical_distance

pytestmark = pytest.mark.release

SMALL = {"num_layers": 2, "hidden_size": 64, "ffn_hidden_size": 128, "num_attention_heads": 4, "num_query_groups": 2}
SMALL |= {"num_moe_experts": 4, "vocab_size": 448}
# NeMo hands the RoPE scaling on to its converters, and does not apply it.
LLAMA4 = SMALL | {"moe_ffn_hidden_size": 64, "moe_shared_expert_intermediate_size": 64, "rope_scaling": False}
TOWER = {"num_layers": 2, "hidden_size": 32, "ffn_hidden_size": 128, "output_dim": 64, "img_h": 56, "img_w": 56}
TOWER |= {"num_attention_heads": 2, "num_query_groups": 2, "kv_channels": 16, "layernorm_epsilon": 1e-5}
WRITTEN = {
    "mixtral": {"config_class": "MixtralConfig8x7B", "settings": SMALL, "tp": 1, "ep": 2},
    "maverick": {
        "config_class": "Llama4Experts128Config",
        "settings": LLAMA4 | {"moe_layer_freq": [0, 1]},
        "tp": 2,
        "ep": 1,
        "apart": True,
    },
    "scout": {
        "config_class": "Llama4Experts16Config",
        "settings": LLAMA4 | {"nope_layer_interval": 2},
        "tp": 2,
        "ep": 1,
        "tower": TOWER,
    },
}
EXPORTED = [("mixtral", "int4_awq"), ("mixtral", "no_quant"), ("maverick", "int8_sq"), ("scout", "no_quant")]
EXPORTED += [("scout", "fp8")]
LAYOUTS = {"alone": {"tp": 1}, "tp2": {"tp": 2}, "ep2": {"tp": 1, "ep": 2}}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    scratch = tmp_path_factory.mktemp("written")
    processor("llama4").save_pretrained(scratch / "tokenizer")
    config = scratch / "tokenizer" / "tokenizer_config.json"
    config.write_text(json.dumps(_for_transformers_4(json.loads(config.read_text()))))
    tasks = {
        n: ("write", {"folder": scratch / n, "tokenizer": config.parent, **arguments})
        for n, arguments in WRITTEN.items()
    }
    return scratch, ask("nemo_experts_judge.py", tasks, scratch, python=reader_python("nemo"))


@pytest.fixture(scope="module")
def restored(written, tmp_path_factory):
    scratch, tasks = tmp_path_factory.mktemp("restored"), {}
    for name, algorithm in EXPORTED:
        output, groups = scratch / f"{name}-{algorithm}", ["quantization.group_size=32"] * ("int4" in algorithm)
        run_here(make_job(written[0] / name, output, "output.formats=nemo,hf", *groups, algorithm=algorithm))
        tasks |= {
            f"{output.name} {key}": ("restore", {"folder": output / "nemo", **layout})
            for key, layout in LAYOUTS.items()
        }
    result = torchrun(2, "-m", image_loop.__name__, written[0] / "scout", scratch / "looped")
    assert result.returncode == 0, result.stderr[-6000:]
    tasks["looped"] = "restore", {"folder": scratch / "looped", "tp": 1}
    return scratch, ask("nemo_experts_judge.py", tasks, scratch, python=reader_python("nemo"))


@torch.no_grad()
def logits_of(folder):
    model = load_family(folder)
    if model.config.model_type != "llama4":
        return model(PROMPT).logits
    return model(with_images(model.config.image_token_index), pixel_values=PIXELS).logits


@pytest.mark.parametrize("name", WRITTEN)
def test_a_checkpoint_that_nemo_wrote_gives_nemos_logits(name, written, tmp_path):
    assert not run_here(make_job(written[0] / name, tmp_path, algorithm="no_quant"))["warnings"]
    assert distance(logits_of(tmp_path / "hf"), written[1][name]) < 1e-5


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("case", EXPORTED, ids="-".join)
def test_nemo_restores_an_export_with_the_logits_of_its_hf_twin(case, layout, restored):
    found, expected = restored[1][f"{'-'.join(case)} {layout}"], logits_of(restored[0] / "-".join(case) / "hf")
    assert any("local_experts.1.linear_fc2" in name for name in found["quantizers"]) == (case[1] != "no_quant")
    assert not any("vision" in name or "router" in name for name in found["quantizers"])
    assert typical_distance(found["logits"], expected) < 1e-5


def test_nemo_restores_llama_4_from_an_image_loop_with_matching_weights(written, restored):
    output, weights = restored[0] / "looped.quantrun", restored[1]["looped"]["weights"]
    report, linears = read_report(output), journalled(output, "fp8")[0]
    tokens = sum(sample["input_ids"].numel() for sample in image_loop.inputs())
    assert report["layout"]["tp"] == 2 and report["data"]["images"] == 4
    assert [sum(layer["tokens"]) for layer in report["experts"]] == [tokens] * 2
    for layer in range(2):
        prefix, theirs = f"model.layers.{layer}.feed_forward", f"language_model.decoder.layers.{layer}.mlp"
        experts = {f"experts.{n}": f"experts.local_experts.{n}" for n in range(4)} | {"shared_expert": "shared_experts"}
        for ours, nemos in experts.items():
            gate, up, down = (linears[f"{prefix}.{ours}.{kind}_proj"].decode() for kind in ("gate", "up", "down"))
            assert weights[f"{theirs}.{nemos}.linear_fc1.weight"].equal(torch.cat([gate, up]).bfloat16().float())
            assert weights[f"{theirs}.{nemos}.linear_fc2.weight"].equal(down.bfloat16().float())
    tower = {name: weight for name, weight in weights.items() if name.startswith("vision")}
    original = restored[1]["scout-no_quant alone"]["weights"]
    assert len(tower) == 34 and all(weight.equal(original[name].bfloat16().float()) for name, weight in tower.items())
    assert typical_distance(restored[1]["looped"]["logits"], logits_of(export(output, "hf"))) < 0.1
