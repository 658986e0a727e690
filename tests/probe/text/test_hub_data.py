import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from huggingface_hub import constants

from grpo_launch.errors import InputError
from grpo_launch.probe.text import probe_text, stores
from tests.text_builders import chat, text_job, text_of

NAME = "owner/MathSet"


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.is_down = False
        self.downloads = []
        self.files = {
            "README.md": b"---\nlicense: mit\n---\n",
            "data/train-00000-of-00002.jsonl": json.dumps(chat(1)).encode(),
            "data/train-00001-of-00002.jsonl": json.dumps(chat(7)).encode(),
            "data/test-00000-of-00001.jsonl": json.dumps(chat(97)).encode(),
        }

    @property
    def commit(self):
        return hashlib.sha1(repr(self.files).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        hub, path = self.server, self.path.partition("?")[0]
        name = path.removeprefix(f"/datasets/{NAME}/resolve/{hub.commit}/")
        siblings = [{"rfilename": file, "size": len(content)} for file, content in hub.files.items()]
        listing = json.dumps({"id": NAME, "sha": hub.commit, "siblings": siblings}).encode()
        body = listing if path == f"/api/datasets/{NAME}" else hub.files.get(name, b"")
        self.send_response(400 if hub.is_down else 200 if body else 404)
        if not body:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.send_header("X-Repo-Commit", hub.commit)
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            hub.downloads += [name] if name in hub.files else []
            self.wfile.write(body)

    def do_GET(self):
        self.do_HEAD()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(monkeypatch):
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
        yield server
        server.shutdown()


def skipped_reason(**keys):
    text, skipped = probe_text(text_job(dataset_name=NAME, **keys), is_here=True)
    assert text.data is None
    return skipped[0].reason


def test_downloads_only_the_split_in_use_and_only_once(hub):
    assert [text_of(dataset_name=NAME).longest_prompt_tokens for _ in range(2)] == [10, 10]
    assert sorted(hub.downloads) == sorted(name for name in hub.files if "test" not in name)


def test_follows_a_new_revision(hub):
    text_of(dataset_name=NAME)
    hub.files["data/train-00001-of-00002.jsonl"] = json.dumps(chat(17)).encode()
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 20


def test_an_unknown_name_is_bad_input(hub):
    with pytest.raises(InputError, match="no dataset on the Hub"):
        text_of(dataset_name="owner/other")


def test_a_large_download_is_left_to_the_run(hub, monkeypatch):
    monkeypatch.setattr(stores, "DOWNLOAD_LIMIT_BYTES", 100)
    assert "would take a download" in skipped_reason()
    assert hub.downloads == ["README.md"]


def test_offline_without_a_cache_is_skipped():
    assert "not in the cache" in skipped_reason()


def test_without_the_hub_downloaded_files_serve_unless_some_are_missing(hub):
    text_of(dataset_name=NAME)
    hub.is_down = True
    assert text_of(dataset_name=NAME).longest_prompt_tokens == 10
    assert "only a part" in skipped_reason(eval_strategy="steps")
    next(Path("hf").rglob("train-00001-of-00002.jsonl")).unlink()
    assert "only a part" in skipped_reason()


@pytest.mark.stack
def test_offline_the_arrow_files_of_an_earlier_run_serve():
    pytest.importorskip("datasets").load_dataset("data", cache_dir="hf/datasets")
    Path("hf/datasets/data").rename("hf/datasets/owner___math_set")
    assert text_of(dataset_name=NAME).data.train == text_of().data.train
