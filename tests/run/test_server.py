import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from grpo_launch.findings import Severity
from grpo_launch.run.supervise.server import examine
from grpo_launch.system.server import answers, tokens_processed
from tests.builders import codes_of, make_job, make_stack

MODEL = "Qwen/Qwen2.5-7B"
TRLS_OWN = {"/health/": {}, "/get_world_size/": {"world_size": 1}}
PLAIN_VLLM = {"/health": {}, "/v1/models": {"data": [{"id": "policy", "root": MODEL}]}}
FOR_TRAINING = {
    **PLAIN_VLLM,
    "/get_world_size": {"world_size": 1},
    "/server_info": {"vllm_config": {"weight_transfer_config": {"backend": "nccl"}}},
}


@pytest.fixture
def serve():
    def start(routes):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                path = self.path.partition("?")[0]
                redirects = {f"{path}/", path.rstrip("/")} & routes.keys()  # as FastAPI does
                self.send_response(200 if path in routes else 307 if redirects else 404)
                self.end_headers()
                body = routes.get(path, {})
                self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

        server = servers.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        servers.callback(server.shutdown)
        return f"http://127.0.0.1:{server.server_port}"

    with ExitStack() as servers:
        yield start


@pytest.mark.parametrize(("routes", "healthy"), [(TRLS_OWN, True), (PLAIN_VLLM, True), ({"/": {}}, False)])
def test_only_a_healthy_server_answers(serve, routes, healthy):
    assert answers(serve(routes), timeout_seconds=30) is healthy


@pytest.mark.parametrize(
    ("trl", "routes", "is_right"),
    [
        ("0.18.2", TRLS_OWN, True),
        ("0.18.2", PLAIN_VLLM, False),
        ("0.18.2", FOR_TRAINING, False),
        ("0.16.1", TRLS_OWN, False),
        ("1.20.0", FOR_TRAINING, True),
        ("1.20.0", PLAIN_VLLM, False),
        ("1.20.0", TRLS_OWN, False),
        ("1.20.0", {**FOR_TRAINING, "/server_info": {"vllm_config": {"weight_transfer_config": None}}}, False),
    ],
)
def test_the_server_must_be_of_the_releases_kind(serve, trl, routes, is_right):
    findings = examine(make_job(make_stack(trl=trl), model_name_or_path=MODEL), serve(routes))
    assert codes_of(findings) == ([] if is_right else ["wrong-server-kind"])


@pytest.mark.parametrize(
    ("trained", "severities"),
    [
        ("/models/qwen2.5-7b/", []),
        ("/cache/models--Qwen--Qwen2.5-7B/snapshots/abc", []),
        ("/models/after-sft", [Severity.WARNING]),
        ("meta-llama/Llama-3.1-8B", [Severity.ERROR]),
    ],
)
def test_only_a_model_that_is_surely_another_refuses(serve, trained, severities):
    findings = examine(make_job(model_name_or_path=trained), serve(FOR_TRAINING))
    assert [finding.severity for finding in findings] == severities


def test_a_servers_work_is_read_from_its_metrics(serve):
    metrics = b'vllm:prompt_tokens_total{engine="0"} 10.0\nvllm:generation_tokens_total{engine="0"} 2e+03\n'
    assert tokens_processed(serve({"/metrics": metrics})) == 2010
    assert tokens_processed(serve(TRLS_OWN)) is None
