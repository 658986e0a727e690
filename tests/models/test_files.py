"""Models in folders, in the cache, and on a stand-in for the Hub."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_launch.errors import InputError
from grpo_launch.models import probe_model
from tests.model_configs import make_config, make_model, write_model

COMMIT = "c" * 40
TOKEN = "hf_" + "s3cret" * 6
EMBEDDING = "model.embed_tokens.weight"


def safetensors(shapes, dtype="BF16"):
    header = json.dumps({name: {"shape": shape, "dtype": dtype} for name, shape in shapes.items()}).encode()
    return len(header).to_bytes(8, "little") + header


@pytest.fixture
def folder(tmp_path):
    return write_model(tmp_path / "model", "tiny")


def test_a_config_alone_is_enough(folder):
    model = probe_model(str(folder))
    assert model.parameters == make_model("tiny").parameters
    assert model.embedding_rows is None


def test_the_checkpoint_gives_the_real_rows_and_an_unwritten_dtype(tmp_path):
    folder = write_model(tmp_path, "tiny", torch_dtype=None)
    (folder / "model.safetensors").write_bytes(safetensors({EMBEDDING: [500, 64]}, "F16"))
    model = probe_model(str(folder))
    assert (model.vocab_size, model.embedding_rows, model.checkpoint_dtype) == (512, 500, "float16")


def test_an_unknown_architecture_is_counted_from_all_of_its_shards(tmp_path):
    folder = write_model(tmp_path, "tiny", model_type="novel")
    shards = {
        "a.safetensors": {EMBEDDING: [512, 64], "model.layers.0.odd.weight": [7, 64]},
        "b.safetensors": {"model.layers.1.odd.weight": [7, 64]},
    }
    index = {"weight_map": {name: shard for shard, shapes in shards.items() for name in shapes}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "a.safetensors").write_bytes(safetensors(shards["a.safetensors"]))
    assert "sized as a Llama of its dimensions" in probe_model(str(folder)).estimate_reason

    (folder / "b.safetensors").write_bytes(safetensors(shards["b.safetensors"]))
    model = probe_model(str(folder))
    assert model.parameters == 512 * 64 + 2 * 7 * 64
    assert model.tied_embeddings
    assert "counted from the checkpoint" in model.estimate_reason


def test_a_checkpoint_is_read_whatever_it_calls_its_embedding(tmp_path):
    folder = write_model(tmp_path, "tiny", model_type="novel", hybrid_override_pattern="M*")
    (folder / "model.safetensors").write_bytes(safetensors({"backbone.embeddings.weight": [512, 64]}))
    model = probe_model(str(folder))
    assert (model.parameters, [layer.mixer for layer in model.layers]) == (512 * 64, ["linear", "full"])


def test_an_adapter_is_sized_as_its_base(folder, tmp_path):
    (tmp_path / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(folder)}))
    model = probe_model(str(tmp_path))
    assert (model.adapter_of, model.parameters) == (str(folder), make_model("tiny").parameters)
    assert "adapter" in model.estimate_reason


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", b"{", "unreadable config.json"),
        ("config.json", b"\xff\xfe\xfd", "unreadable config.json"),
        ("config.json", b"[]", "not a JSON object"),
        ("model.safetensors", b"", "unreadable model.safetensors"),
        ("model.safetensors", safetensors({EMBEDDING: [512, 64]})[:-5], "unreadable model.safetensors"),
        ("model.safetensors", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_broken_file_is_named(folder, name, content, message):
    (folder / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        probe_model(str(folder))


def test_a_wrong_path_says_what_is_there(folder):
    with pytest.raises(InputError, match=f"Did you mean {folder}"):
        probe_model(str(folder.parent))
    with pytest.raises(InputError, match="is a file"):
        probe_model(str(folder / "config.json"))
    with pytest.raises(InputError, match="neither a folder nor a Hub id"):
        probe_model(str(folder / "missing"))


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        name, _, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        body = self.server.files.get(file, b"")
        if name == "org/gated" and self.headers.get("Authorization") != f"Bearer {TOKEN}":
            status, code = 403, "GatedRepo"
        elif name not in ("org/model", "org/gated"):
            status, code = 404, "RepoNotFound"
        elif revision not in ("main", COMMIT):
            status, code = 404, "RevisionNotFound"
        else:
            status, code = (200, "") if body else (404, "EntryNotFound")
        self.send_response(status)
        body = body if status == 200 else b""
        etag = hashlib.sha256(body).hexdigest()
        headers = {"X-Error-Code": code, "X-Repo-Commit": COMMIT, "ETag": etag, "Content-Length": len(body)}
        for header, value in headers.items():
            self.send_header(header, value)
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.requests = []
        server.files = {
            "config.json": json.dumps(make_config("tiny")).encode(),
            "model.safetensors": safetensors({EMBEDDING: [500, 64]}) + bytes(1000),
        }
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


PROBE = """
import json, sys
from grpo_launch.errors import InputError
from grpo_launch.models.hub import Repository
from grpo_launch.models import probe_model
name, revision, token = json.loads(sys.argv[1])
try:
    rows = probe_model(name, revision, token=token).embedding_rows
    print(rows, Repository(name, revision, token=token).file("absent.json"), "huggingface_hub" in sys.modules)
except InputError as error:
    print(error)
"""


@pytest.fixture
def probe(hub, tmp_path):
    """In a new process each time, since huggingface_hub reads its settings once."""

    def run(name, revision=None, token=None, **variables):
        env = {
            key: value for key, value in os.environ.items() if not key.startswith(("HF_", "HUGGING", "TRANSFORMERS"))
        }
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "XDG_CACHE_HOME": str(tmp_path), "no_proxy": "*"}
        command = [sys.executable, "-c", PROBE, json.dumps([name, revision, token])]
        result = subprocess.run(command, env=env | variables, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert TOKEN not in result.stdout + result.stderr
        return result.stdout.strip()

    return run


def test_the_second_plan_neither_asks_the_hub_nor_imports_its_library(probe, hub, tmp_path):
    assert probe("org/model") == "500 None True"
    assert not list(tmp_path.rglob("model.safetensors"))
    hub.requests.clear()
    assert probe("org/model") == "500 None False"
    assert probe("org/model", HF_HUB_OFFLINE="1") == "500 None False"
    assert hub.requests == []


def test_a_gated_model_needs_the_token(probe):
    assert "is gated" in probe("org/gated")
    assert probe("org/gated", token=TOKEN) == "500 None True"


def test_each_failure_has_its_own_cause(probe, hub):
    assert "the Hub does not have it" in probe("org/typo", HF_TOKEN=TOKEN)
    assert "has no revision 'v9'" in probe("org/model", "v9")
    assert "HF_HUB_OFFLINE is set" in probe("org/model", HF_HUB_OFFLINE="1")
    hub.shutdown()
    hub.server_close()
    assert "cannot be reached" in probe("org/model", HF_TOKEN=TOKEN)


@pytest.mark.network
def test_a_real_model_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    model = probe_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    assert (model.parameters, model.embedding_rows) == (134_515_008, 49152)
    assert not list(tmp_path.rglob("model.safetensors"))
