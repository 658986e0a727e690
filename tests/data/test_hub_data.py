import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs

import datasets
import pytest
from huggingface_hub import HfFileSystem, constants

from grpo_launch.data import probe_text
from grpo_launch.data.loader import limits, process
from grpo_launch.errors import InputError
from tests.text_builders import chat, text_job, text_of

NAME = "owner/MathSet"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.is_down = False
        self.downloads = []
        self.files = {
            "README.md": b"---\nlicense: mit\n---\n",
            "train-00000-of-00002.jsonl": json.dumps(chat(1)).encode(),
            "train-00001-of-00002.jsonl": json.dumps(chat(7)).encode(),
            "test-00000-of-00001.jsonl": json.dumps(chat(97)).encode(),
        }

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.rpartition("/")[2]
        siblings = [{"rfilename": file, "size": len(content)} for file, content in hub.files.items()]
        tree = [{"type": "file", "path": file["rfilename"], "size": file["size"], "oid": "0"} for file in siblings]
        if path == f"/api/datasets/{NAME}" or path.startswith(f"/api/datasets/{NAME}/revision/"):
            body = json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings}).encode()
        elif path == f"/api/datasets/{NAME}/tree/{hub.commit}":
            body = json.dumps(tree).encode()
        elif path.startswith(f"/api/datasets/{NAME}/paths-info/"):
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = json.dumps([file for file in tree if file["path"] in asked]).encode()
        else:
            body = hub.files.get(name, b"")
        self.send_response(400 if hub.is_down else 200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "EntryNotFound" if NAME in path else "RepoNotFound")
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command != "HEAD":
            hub.downloads += [name] if name in hub.files else []
            self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()

    def do_POST(self):
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(project, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.delenv("HF_HUB_OFFLINE")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(project / "hf/hub"))
        settings = {
            "HF_ENDPOINT": endpoint,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": project / "hf/datasets",
            "DOWNLOADED_DATASETS_PATH": project / "hf/datasets/downloads",
            "USE_PARQUET_EXPORT": False,  # another host serves it
        }
        for name, value in settings.items():
            monkeypatch.setattr(datasets.config, name, value)
        HfFileSystem.clear_instance_cache()
        yield server
        server.shutdown()


def skipped_reason(**keys):
    text, skipped = probe_text(text_job(dataset_name=NAME, **keys), is_here=True)
    assert text.data is None
    return skipped[0].reason


def test_a_repeat_asks_only_for_the_revision(hub, monkeypatch):
    time.sleep(0.03)  # a file that has only just been written is not trusted to stay
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 10
    assert sorted(hub.downloads) == sorted(hub.files)
    monkeypatch.setattr(process, "ask", None)
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 10


def test_of_data_too_large_to_prepare_only_the_split_in_use_is_downloaded(hub, monkeypatch):
    monkeypatch.setattr(limits, "PREPARE_BYTES", 600)  # the test split tips it over
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 10
    assert sorted(hub.downloads) == sorted(name for name in hub.files if "test" not in name)
    assert not list(Path("hf").rglob("*.arrow"))


def test_follows_a_new_revision(hub):
    text_of(dataset_name=NAME)
    hub.files["train-00001-of-00002.jsonl"] = json.dumps(chat(17)).encode()
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 20


def test_an_unknown_name_is_bad_input(hub):
    with pytest.raises(InputError, match="no dataset on the Hub"):
        text_of(dataset_name="owner/other")


def test_a_large_download_is_left_to_the_run(hub, monkeypatch):
    monkeypatch.setattr(limits, "DOWNLOAD_BYTES", 100)
    assert "would take a download" in skipped_reason()
    assert hub.downloads == ["README.md"]


def test_offline_without_a_cache_is_skipped():
    assert "not in the cache" in skipped_reason()


@pytest.mark.loader_child
def test_without_the_hub_the_arrow_files_of_an_earlier_run_serve(hub, monkeypatch):
    datasets.load_dataset(NAME)
    hub.is_down = True
    monkeypatch.setenv("HF_ENDPOINT", constants.ENDPOINT)
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 10
    assert "the cache does not serve" in skipped_reason(dataset_config="never-loaded")
