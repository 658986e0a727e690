"""Passing a command's output on as it comes, and keeping it in a log without its secrets."""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

from grpo_launch.run.console import Stream
from grpo_launch.secrets import redact

_STALL_SECONDS = 1.0
_CHUNK_BYTES = 2**16
_LONGEST_LINE_BYTES = 2**20


class Relay:
    def __init__(
        self, log: Path, routes: list[tuple[IO[bytes], Stream]], secrets: list[str], observe: Callable[[str], None]
    ) -> None:
        """`observe` is given all of the output, in whole lines, from other threads."""
        self.log = log
        self.log_error: OSError | None = None  # why the log has gaps
        self._chunks = 0
        self._writing_since: dict[IO[bytes], float] = {}
        self._secrets, self._observe = secrets, observe
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._threads = [threading.Thread(target=self._pump, args=route, daemon=True) for route in routes]
        self._keep(b"")
        for thread in self._threads:
            thread.start()

    @property
    def is_stalled(self) -> bool:
        """Whoever reads the launcher's output is not reading, and so holds up the run."""
        return any(time.monotonic() - since > _STALL_SECONDS for since in self._writing_since.copy().values())

    def drain(self, gives_up: Callable[[], bool]) -> None:
        """Wait for the end of the output, however slowly it is read, but not for a pipe that a stranger holds open."""
        for thread in self._threads:
            while thread.is_alive():
                chunks_before = self._chunks
                thread.join(_STALL_SECONDS)
                if gives_up() or (self._chunks == chunks_before and not self._writing_since):
                    break
        with self._lock, suppress(OSError):
            if self._file:
                self._file.close()
            self._file = None

    def add(self, line: str) -> None:
        """To the log alone, once it is drained."""
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(line)

    def _pump(self, source: IO[bytes], destination: Stream) -> None:
        unfinished = b""  # a secret may arrive in two pieces, so only whole lines are redacted
        with source:
            while chunk := source.read(_CHUNK_BYTES):
                text = unfinished + chunk
                end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                if len(text) - end > _LONGEST_LINE_BYTES:
                    end = text.rfind(b" ", end) + 1 or len(text)
                unfinished = text[end:]
                self._keep(text[:end])
                self._writing_since[source] = time.monotonic()
                destination.write(chunk)
                self._chunks += 1
                del self._writing_since[source]
        self._keep(unfinished + b"\n" if unfinished else b"")

    def _keep(self, lines: bytes) -> None:
        text = lines.decode(errors="replace")
        data = redact(text, self._secrets).encode()
        with self._lock:
            self._observe(text)
            try:
                self._file = self._file or self.log.open("ab", buffering=0)
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self.log_error = error
