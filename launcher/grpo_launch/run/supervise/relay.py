"""Passing a command's output on as it comes and keeping it in a log, both without its secrets."""

import os
import queue
import select
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from grpo_launch.run.console import Stream
from grpo_launch.secrets import redact

_STALL_SECONDS = 1.0
_PAUSE_MILLISECONDS = 100
_CHUNK_BYTES = 2**16
_LONGEST_LINE_BYTES = 2**20

_Outbox = queue.Queue[bytes | None]  # None ends it


class Relay:
    def __init__(
        self,
        log: Path,
        routes: list[tuple[IO[bytes], Stream]],
        secrets: list[str],
        observe: Callable[[str], None] = lambda _: None,
    ) -> None:
        """`observe` is given all of the output, in whole lines, from other threads."""
        self.log = log
        self.log_error: OSError | None = None  # why the log has gaps
        self.waits_for_the_reader = True  # else what a stalled reader does not take goes to the log alone
        self._ending, self._end = os.pipe()  # closing the second tells the threads that no more will be written
        self._writing_since: dict[_Outbox, float] = {}
        self._secrets, self._observe = secrets, observe
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._threads: list[threading.Thread] = []
        for source, destination in routes:
            outbox = _Outbox(maxsize=1)
            self._threads.append(threading.Thread(target=self._pump, args=(source, outbox), daemon=True))
            self._threads.append(threading.Thread(target=self._show, args=(outbox, destination), daemon=True))
        self._keep(b"")
        for thread in self._threads:
            thread.start()

    @property
    def is_stalled(self) -> bool:
        """Whoever reads the launcher's output is not reading, and so holds up the run."""
        return any(time.monotonic() - since > _STALL_SECONDS for since in self._writing_since.copy().values())

    def drain(self, gives_up: Callable[[], bool] = lambda: False) -> None:
        """Wait for what has been written, however slowly it is read, but not for a pipe that others hold open."""
        os.close(self._end)
        for thread in self._threads:
            thread.join(_STALL_SECONDS)
            while thread.is_alive() and not gives_up():
                thread.join(_STALL_SECONDS)
        if not any(thread.is_alive() for thread in self._threads):
            os.close(self._ending)
        with self._lock, suppress(OSError):
            if self._file:
                self._file.close()
            self._file = None

    def add(self, line: str) -> None:
        """To the log alone, once it is drained."""
        with suppress(OSError), self.log.open("a", encoding="utf-8") as file:
            file.write(line)

    def _pump(self, source: IO[bytes], outbox: _Outbox) -> None:
        """A secret may arrive in two pieces, so the log gets whole lines. A prompt is shown without its line's end."""
        unfinished, shown_bytes = b"", 0
        with source:
            for chunk in self._chunks(source):
                text = unfinished + chunk
                end = max(text.rfind(b"\n"), text.rfind(b"\r")) + 1
                if len(text) - end > _LONGEST_LINE_BYTES:
                    end = text.rfind(b" ", end) + 1 or len(text)
                lines, unfinished = self._redacted(text[:end]), text[end:]
                self._keep(lines)
                show_until = max(end, shown_bytes) if chunk else len(text)
                self._post(outbox, lines if chunk and not shown_bytes else self._redacted(text[shown_bytes:show_until]))
                shown_bytes = show_until - end
        self._keep(self._redacted(unfinished) + b"\n" if unfinished else b"")
        outbox.put(None)

    def _post(self, outbox: _Outbox, data: bytes) -> None:
        while self.waits_for_the_reader or not self.is_stalled:
            with suppress(queue.Full):
                outbox.put(data, timeout=_STALL_SECONDS)
                return

    def _show(self, outbox: _Outbox, destination: Stream) -> None:
        while (data := outbox.get()) is not None:
            self._writing_since[outbox] = time.monotonic()
            destination.write(data)
            del self._writing_since[outbox]

    def _chunks(self, source: IO[bytes]) -> Iterator[bytes]:
        """An empty one marks a pause, and the end."""
        poller = select.poll()
        for descriptor in (source.fileno(), self._ending):
            poller.register(descriptor, select.POLLIN)
        while source.fileno() in dict(poller.poll()) and (chunk := source.read(_CHUNK_BYTES)):
            yield chunk
            if not chunk.endswith(b"\n") and not poller.poll(_PAUSE_MILLISECONDS):
                yield b""
        yield b""

    def _redacted(self, data: bytes) -> bytes:
        return redact(data.decode(errors="surrogateescape"), self._secrets).encode(errors="surrogateescape")

    def _keep(self, lines: bytes) -> None:
        text = lines.decode(errors="replace")
        data = text.encode()
        with self._lock:
            self._observe(text)
            try:
                self._file = self._file or self.log.open("ab", buffering=0)
                while data:
                    data = data[self._file.write(data) :]
            except OSError as error:
                self.log_error = error
