"""A chat template, rendered in a child process. It is untrusted code, and jinja's sandbox bounds no resource."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from grpo_launch.data.prompts import Chat, Failure
from grpo_launch.units import MIB

CPU_SECONDS = 3  # for one batch of chats, which takes real templates a few hundredths
MEMORY_BYTES = 512 * MIB
# A batch may render to this many times its size, and this much more for each chat.
GROWTH_FACTOR = 8
ADDED_CHARACTERS = 65_536

_CHILD = Path(__file__).with_name("template_child.py")
_INHERITED_VARIABLES = ("LD_LIBRARY_PATH", "TZ")


class SandboxedTemplate:
    """Starts its process at once, so that jinja is imported while the caller loads the tokenizer."""

    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.writes_the_date = "strftime_now" in source
        self._lock = threading.Lock()
        self._child = subprocess.Popen(
            [sys.executable, "-I", "-S", str(_CHILD)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={name: os.environ[name] for name in _INHERITED_VARIABLES if name in os.environ},
        )
        self._send(
            {
                "template": source,
                "variables": {"tools": None, "documents": None, **variables},
                "import_paths": _import_paths("jinja2", "markupsafe"),
                "cpu_seconds": CPU_SECONDS,
                "memory_bytes": MEMORY_BYTES,
                "growth_factor": GROWTH_FACTOR,
                "added_characters": ADDED_CHARACTERS,
            }
        )

    def render(self, chats: Sequence[Chat]) -> list[str | Failure]:
        assert self._child.stdout is not None
        with self._lock:
            self._send([(chat.messages, chat.ending.value) for chat in chats])
            reply = self._child.stdout.readline()
        if not reply.endswith(b"\n"):
            return [Failure(self._cause_of_death())] * len(chats)
        return [text if isinstance(text, str) else Failure(text["error"]) for text in json.loads(reply)]

    @property
    def was_stopped(self) -> bool:
        return self._child.poll() is not None

    def close(self) -> None:
        self._child.kill()
        with contextlib.suppress(OSError), self._child:  # closes the pipes, and reaps it
            pass

    def _send(self, value: Any) -> None:
        assert self._child.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the missing reply reports it
            # Templates ask only whether an image is there, so its bytes stay behind.
            self._child.stdin.write(json.dumps(value, default=_placeholder).encode() + b"\n")
            self._child.stdin.flush()

    def _cause_of_death(self) -> str:
        if self._child.wait() == -signal.SIGPROF:
            return f"it was stopped after {CPU_SECONDS} seconds"
        return f"it was stopped for writing far more than it was given, or taking over {MEMORY_BYTES // MIB} MiB"


def _placeholder(value: object) -> str:
    return f"<{type(value).__name__}>"


def _import_paths(*packages: str) -> list[str]:
    specs = [importlib.util.find_spec(package) for package in packages]
    return [str(Path(spec.origin).parents[1]) for spec in specs if spec and spec.origin]
