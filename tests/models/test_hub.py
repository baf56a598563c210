"""The real hub client, against a server on loopback that holds one repository."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.cluster import private_cluster, profile_file
from tests.support.families import save_data, save_family
from tests.support.jobs import quantrun, read_report
from tests.support.models import CORPUS, save_model
from tests.support.other_decoders import save_decoder

COMMIT = "c0ffee" + "0" * 34


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if self.server.refusals and "/org/name" in path:
            return self.answer(b"", *self.server.refusals.pop(0))
        if "/org/name" not in path:
            return self.answer(b"", 404, {"X-Error-Code": "RepoNotFound"})
        if "/v2" not in path and COMMIT not in path:
            return self.answer(b"", 404, {"X-Error-Code": "RevisionNotFound"})
        digests = {name: hashlib.sha1(content).hexdigest() for name, content in files.items()}
        if "/tree/" in path:
            tree = [{"type": "file", "path": name, "size": len(files[name]), "oid": digests[name]} for name in files]
            return self.answer(json.dumps(tree).encode())
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return self.answer(json.dumps({"id": "org/name", "sha": COMMIT, "siblings": siblings}).encode())
        name = path.split("/", 5)[5]
        if self.command == "GET":
            self.server.downloads.append(name)
        return self.answer(files[name], 200, {"X-Repo-Commit": COMMIT, "ETag": digests[name]})

    def answer(self, body, status=200, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        model = save_model(tmp_path / "upload", shard_size="400KB")
        server.wanted = {f"final/{file.name}": file.read_bytes() for file in model.iterdir()}
        unwanted = ["config.json", "final/pytorch_model.bin", "final/consolidated.safetensors", "final/onnx/a.json"]
        server.files, server.downloads = {**server.wanted, **dict.fromkeys(unwanted, b"unwanted")}, []
        server.refusals = []
        threading.Thread(target=server.serve_forever, daemon=True).start()

        def run(*flags, command="run", starter=quantrun):
            settings = ["model.revision=v2", "model.subfolder=final", f"model.cache_dir={tmp_path / 'cache'}"]
            data = [] if "--data" in flags else ["--data", CORPUS]
            job = ["--model", "org/name", *data, "--samples", 2, "--output", tmp_path / "out"]
            return starter(
                *[command, *job, *(f"--set={setting}" for setting in settings), *flags],
                HF_ENDPOINT=f"http://127.0.0.1:{server.server_port}",
                HF_HOME=str(tmp_path / "home"),
                HF_HUB_OFFLINE="0",
                HF_TOKEN="",
            )

        server.run = run
        yield server
        server.shutdown()


@pytest.mark.slow
def test_only_the_needed_files_are_fetched_and_the_commit_is_recorded(hub, tmp_path):
    result = hub.run()
    assert result.returncode == 0, result.stderr
    assert sorted(hub.downloads) == sorted(hub.wanted)
    assert read_report(tmp_path / "out")["job"]["model"]["revision"] == COMMIT


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tp", 3], "attention heads"),
        (["--model", "org/other"], "the hub has no such model"),
        (["--set", "model.revision=v9"], "no revision 'v9'"),
    ],
)
@pytest.mark.slow_after_first
def test_a_bad_job_downloads_no_weights(hub, flags, message):
    result = hub.run(*flags)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1
    assert set(hub.downloads) <= {"final/config.json"}


@pytest.mark.slow
def test_a_busy_hub_is_asked_again_after_as_long_as_it_says(hub):
    hub.refusals = [(429, {"Retry-After": 2}), (503, {})]
    result = hub.run(command="plan")
    assert result.returncode == 0 and result.stderr.count("The hub is busy. Waiting 2 s.") == 2, result.stderr


def test_the_hubs_own_cause_is_shown(hub):
    hub.refusals = [(403, {"X-Error-Message": "Enable access to gated repositories in your token"})]
    result = hub.run(command="plan")
    assert result.returncode == 2 and "HTTP 403 (Enable access to gated repositories in your token)" in result.stderr


def test_a_dataset_is_asked_for_as_patiently_and_not_for_ever(hub, saved_model):
    hub.refusals = [(503, {"Retry-After": 0})] * 6
    endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0", "HF_TOKEN": ""}
    result = quantrun("data", "--model", saved_model(), "--data", "org/name", **endpoint)
    assert result.returncode == 2 and "org/name: the hub answers with HTTP 503" in result.stderr, result.stderr
    assert len(hub.refusals) == 1


@pytest.mark.parametrize("offline", ["true", "false"])
@pytest.mark.slow
def test_a_partly_cached_model_is_refused_without_the_hub(offline, hub, tmp_path):
    assert hub.run("--json", command="data").returncode == 0
    next(tmp_path.glob("cache/*/snapshots/*/final/generation_config.json")).unlink()
    hub.refusals = [(403, {})] * 20
    result = hub.run(f"--set=model.offline={offline}", f"--set=model.revision={COMMIT}")
    assert result.returncode == 2 and "the hub cache lacks generation_config.json" in result.stderr, result.stderr


def test_a_plan_downloads_only_the_config(hub):
    result = hub.run(command="plan")
    assert result.returncode == 0 and "Calibration" in result.stdout, result.stderr
    assert hub.downloads == ["final/config.json"]


@pytest.mark.slow
def test_a_model_without_file_headers_is_planned_by_its_config_and_downloaded_only_by_a_run(hub, tmp_path):
    hub.files = {f"final/{file.name}": file.read_bytes() for file in save_decoder(tmp_path / "opt", "opt").iterdir()}
    result = hub.run(command="plan")
    assert result.returncode == 0 and "only its config" in result.stderr and hub.downloads == ["final/config.json"]
    result = hub.run()
    assert result.returncode == 0 and sorted(hub.downloads) == sorted(hub.files), result.stderr


@pytest.mark.slow
def test_one_rank_downloads_for_all(hub):
    result = hub.run("--dp", 3)
    assert result.returncode == 0 and sorted(hub.downloads) == sorted(hub.wanted), result.stderr


@pytest.mark.slow
def test_a_prefetched_job_needs_neither_the_hub_nor_its_data(hub, tmp_path):
    """The test cluster's nodes have networks of their own, so they cannot reach the hub."""
    data = shutil.copy(CORPUS, tmp_path / "data.txt")
    with private_cluster() as cluster:
        flags = "--cluster", profile_file(tmp_path, sbatch="--hold"), "--nodes", 2, "--data", data, "--prefetch"
        result = hub.run(*flags, command="submit", starter=cluster.quantrun)
        assert result.returncode == 0 and sorted(hub.downloads) == sorted(hub.wanted), result.stderr
        data.unlink()
        cluster.ask("scontrol", "release", result.stdout.strip())
        status = cluster.finish(result.stdout.strip())
    assert status["state"] == "finished", status
    assert read_report(tmp_path / "out")["job"]["model"]["revision"] == COMMIT


@pytest.mark.release
def test_a_prefetched_vision_job_has_its_processor_and_images(hub, tmp_path):
    """One image is behind a URL, and the others are files."""
    model, data = save_family(tmp_path / "vision", "qwen2_5_vl"), save_data(tmp_path / "data", with_images=True)
    hub.files = {f"final/{file.name}": file.read_bytes() for file in model.iterdir()}
    hub.files["remote.png"] = (data.parent / "1-0.png").read_bytes()
    url = f"http://127.0.0.1:{hub.server_port}/org/name/resolve/v2/remote.png"
    data.write_text(data.read_text().replace("1-0.png", url))
    job = "--data", data, "--samples", 9, "--seq-len", 200, f"--set=data.image_cache={tmp_path / 'images'}"
    with private_cluster() as cluster:
        flags = "--cluster", profile_file(tmp_path, sbatch="--hold"), "--nodes", 2, "--prefetch"
        result = hub.run(*job, *flags, command="submit", starter=cluster.quantrun)
        assert result.returncode == 0 and sorted(hub.downloads) == sorted(hub.files), result.stderr
        shown = json.loads(hub.run(*job, "--json", command="data").stdout)
        for folder in (data.parent, tmp_path / "images"):
            shutil.rmtree(folder)
        cluster.ask("scontrol", "release", result.stdout.strip())
        status = cluster.finish(result.stdout.strip())
    assert status["state"] == "finished", status
    used = read_report(tmp_path / "out")["data"]
    assert (used["images"], used["digest"]) == (9, shown["digest"])
    assert (tmp_path / "out/hf/processor_config.json").read_bytes() == hub.files["final/processor_config.json"]
