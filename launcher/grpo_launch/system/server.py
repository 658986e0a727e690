"""Looking at a vLLM server over HTTP. Only GET requests are sent, so nothing about it changes."""

import http.client
import json
import os
import re
from contextlib import closing
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import psutil

from grpo_launch.system.ports import LOOPBACK
from grpo_launch.units import MIB

_LARGEST_REPLY_BYTES = 4 * MIB
_SERVER_COMMAND = re.compile(r"(?:\S*python\S* )?(?:\S*trl vllm-serve|\S*vllm serve|-m trl\.scripts\.vllm_serve)\b")
_PORT_FLAG = re.compile(r" --port[ =](\d+)")
_DEFAULT_PORT = "8000"
_TOKEN_COUNTER = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total\S* (\d[\d.e+]*)$", re.MULTILINE)


@dataclass(frozen=True)
class Reply:
    status: int
    body: bytes

    def json(self) -> Any:
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError):
            return None


def get(url: str, timeout_seconds: float = 10.0) -> Reply | None:
    """None if nothing answers. No proxy is asked, and no redirect is followed."""
    try:
        parts = urlsplit(url)
        connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
        host = LOOPBACK if parts.hostname == "0.0.0.0" else parts.hostname  # TRL's default means this machine
        with closing(connect(host or "", parts.port, timeout=timeout_seconds)) as connection:
            connection.request("GET", f"{parts.path}?{parts.query}" if parts.query else parts.path)
            response = connection.getresponse()
            return Reply(response.status, response.read(_LARGEST_REPLY_BYTES))
    except (OSError, ValueError, http.client.HTTPException):
        return None


def answers(url: str, timeout_seconds: float = 3.0) -> bool:
    """Whether a healthy server is at this address."""
    reply = get(f"{url}/health", timeout_seconds)
    if reply is not None and reply.status in (307, 308):  # TRL's own server wants the closing slash
        reply = get(f"{url}/health/", timeout_seconds)
    return reply is not None and reply.status == 200


def is_starting(url: str) -> bool:
    """Whether one of this user's processes is a server for this port. A job script starts it just before training."""
    try:
        port = str(urlsplit(url).port)
    except ValueError:
        return False
    for process in psutil.process_iter(["cmdline", "uids"]):
        command = " ".join(process.info["cmdline"] or ())
        if _SERVER_COMMAND.match(command) and process.info["uids"] and process.info["uids"].real == os.getuid():
            named = _PORT_FLAG.search(command)
            if (named[1] if named else _DEFAULT_PORT) == port:
                return True
    return False


def served_models(url: str) -> list[str]:
    """Every name and path under which the server lists its models. TRL's own server lists none."""
    reply = get(f"{url}/v1/models")
    listing = reply.json() if reply else None
    models = listing.get("data") if isinstance(listing, dict) else None
    entries = [model for model in models if isinstance(model, dict)] if isinstance(models, list) else []
    return list(dict.fromkeys(str(name) for model in entries for name in (model.get("root"), model.get("id")) if name))


def tokens_processed(url: str) -> float | None:
    """A count that grows while the server works, or None if it publishes none."""
    reply = get(f"{url}/metrics", timeout_seconds=2)  # asked while the run is being supervised
    try:
        counts = [float(count) for count in _TOKEN_COUNTER.findall(reply.body)] if reply else []
    except ValueError:
        return None
    return sum(counts) if counts else None
