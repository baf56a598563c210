"""A checkpoint holds what the model needs of the source's folder, and nothing else."""

import json

import pytest

from quantrun.formats.verify.checkpoint import verify_checkpoint
from quantrun.models.side_files import side_files_in
from tests.support.exports import INT4_FORMATS, source_of
from tests.support.jobs import make_job, run_here

PRIVATE = [
    *(
        "hf_token.json",
        "tokens.txt",
        "id_rsa",
        "credentials.json",
        "trainer_state.json",
        "finetune.py",
        "eval.csv",
        "license_server.txt",
    ),
    *("license_key.json", "churn.model", "vocab.private", "wandb_config.json", "chat_template.bak", ".env", "runs/log"),
]
NEEDED = ["LICENSE-2.0.txt", "NOTICE", "USE_POLICY.md", "special_tokens_map.json", "tokenizer.model", "merges.txt"]
NEEDED += ["LICENSE.DeepSeek", "THIRD_PARTY_NOTICES.md", "Tongyi Qianwen LICENSE AGREEMENT", "rwkv_vocab_v20230424.txt"]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))


def kept(folder):
    return set(map(str, side_files_in(folder)))


def test_no_format_gets_a_private_file_and_the_report_lists_them(model, tmp_path):
    write(model, dict.fromkeys(PRIVATE, "a secret of ours") | {"LICENSE": "Apache"})
    report = run_here(
        make_job(model, out := tmp_path / "out", f"output.formats={','.join(INT4_FORMATS)}", "output.nemo_tp=1")
    )
    assert not [file for file in out.rglob("*") if file.is_file() and b"a secret of ours" in file.read_bytes()]
    for entry in report["checkpoints"]:
        assert entry["left_behind"] == sorted(name.replace("/log", "/") for name in PRIVATE)
        assert any((out / entry["format"]).rglob("LICENSE"))
    assert "finetune.py" in (out / "report.html").read_text()


def test_the_allow_list(tmp_path):
    write(tmp_path, dict.fromkeys([*PRIVATE, *NEEDED], "{}"))
    assert kept(tmp_path) == set(NEEDED)


def test_a_vocabulary_of_any_name_is_kept_if_there_is_no_other(tmp_path):
    write(tmp_path, {"ice_text.model": "", "notes.txt": ""})
    assert kept(tmp_path) == {"ice_text.model"}


def test_code_is_kept_if_a_config_names_it_or_such_code_imports_it(tmp_path):
    needed = {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["tokenization_x.X", None]}},
        "modeling_x.py": "import train\nfrom .layers.attention import A\nif A:\n    from . import (\n a,\n b as c)\n",
        "layers/attention.py": "from .rotary import R\n",
        **dict.fromkeys(("layers/rotary.py", "a.py", "b.py", "tokenization_x.py"), ""),
    }
    classes = {"AutoModel": "modeling_x.X", "AutoConfig": "org/repo--train.X", "Other": "../outside.X"}
    write(tmp_path / "model", needed | {"config.json": {"auto_map": classes}, "train.py": "", "../outside.py": ""})
    assert kept(tmp_path / "model") == set(needed)


@pytest.mark.parametrize("outside", ["../elsewhere", "/etc"])
def test_the_steps_of_a_sentence_transformers_model_arrive_and_are_verified(outside, model, saved_model, tmp_path):
    steps = {"pool/config.json": {"pooling_mode_lasttoken": True}, "heads/dense/pytorch_model.bin": "weights"}
    modules = [{"path": path, "type": "sentence_transformers.X"} for path in ("", "pool", "heads/dense", outside)]
    write(model, steps | {"modules.json": modules, "pool/train.log": "", "../elsewhere/config.json": ""})
    run_here(make_job(model, tmp_path / "out", f"model.tokenizer={saved_model()}", algorithm="int8_weight"))
    folder = tmp_path / "out/hf"
    assert {str(file.relative_to(folder)) for file in folder.glob("*/**/*") if file.is_file()} == set(steps)
    assert (folder / "modules.json").exists() and not (tmp_path / "out/elsewhere").exists()
    (folder / "pool/config.json").unlink()
    assert [fault.subject for fault in verify_checkpoint(folder, source_of(model)).faults] == ["pool/config.json"]
