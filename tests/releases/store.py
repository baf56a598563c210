"""Adds this release's stored forms, which every later one must open: python -m tests.releases.store"""

import hashlib
import os
import shutil
import socket
import tempfile
from pathlib import Path

from quantrun import __version__
from quantrun.config.file import build_job, read_settings
from quantrun.errors import Stopped
from quantrun.process.activity import Activity
from tests.support.data import as_lines
from tests.support.jobs import fail, run_here
from tests.support.models import ROOT, read_tensors, save_model

# It stands for the folder in which the files lie.
PLACE = "/release"
_JOB = f"""version: 1
model: {PLACE}/model
quantization: {{algorithm: [int4_awq, fp8], kv_cache: fp8}}
data: {{source: {PLACE}/data.jsonl, samples: 4, seq_len: 24}}
evaluation: {{samples: 2}}
engine: {{device: cpu, window: 1}}
output: {PLACE}/stopped
"""


def settle(folder):
    """git keeps no times, and a journal knows its model by them."""
    os.utime(folder / "model" / "model.safetensors", ns=(0, 0))


def replace_text(folder, old, new):
    for file in folder.rglob("*"):
        if file.suffix in (".yaml", ".json"):
            file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")


def digest(checkpoint):
    tensors = sorted(read_tensors(checkpoint).items())
    return hashlib.sha256(repr([(name, tensor.float().tolist()) for name, tensor in tensors]).encode()).hexdigest()


def store(folder):
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    save_model(folder / "model", "llama-biased", **shape, head_dim=16, tie_word_embeddings=False)
    settle(folder)
    (folder / "data.jsonl").write_text(as_lines({"input_ids": list(range(n, n + 24))} for n in range(2, 200, 24)))
    (folder / "job.yaml").write_text(_JOB.replace(PLACE, str(folder)))
    shutil.copy(ROOT / "slurm" / "pyxis.yaml", folder / "cluster.yaml")
    job, activity = build_job(read_settings(folder / "job.yaml"), {}), Activity()
    activity.on_begin = lambda: activity.current == "loading layer 1" and activity.stop.set()
    fail(job, Stopped, "1 of 2 layers saved", activity)
    run_here(job.changed(output={"dir": str(finished := folder / "finished")}))
    (folder / "digests.txt").write_text(
        "\n".join(digest(finished / algorithm / "hf") for algorithm in ("int4_awq", "fp8")) + "\n"
    )
    for pattern in ("*/logs", "*/work/runs", "*/work/exports", "finished/int4_awq", "finished/fp8"):
        for part in folder.glob(pattern):
            shutil.rmtree(part)
    (finished / "report.html").unlink()
    replace_text(folder, str(folder), PLACE)
    replace_text(finished, f'"{socket.gethostname()}"', '"node"')


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        store(Path(scratch))
        shutil.copytree(scratch, Path(__file__).with_name(__version__))
