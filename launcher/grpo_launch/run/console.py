"""The launcher's two output streams, which may close, fill up or stall while a run goes on."""

import codecs
import errno
import io
import os
import select
import threading
from contextlib import suppress
from pathlib import Path
from typing import TextIO

from grpo_launch.findings import Finding
from grpo_launch.report.terminal import print_findings
from grpo_launch.secrets import redact

_TIMEOUT_SECONDS = 2.0
_READER_IS_GONE = (errno.EPIPE, errno.EIO)  # a closed pipe, and a closed terminal after `disown`


class Stream:
    """Writing never raises: a run must not end, or lose its exit status, because nobody reads it any more."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._descriptor: int | None = None
        with suppress(OSError, ValueError):
            stream.flush()
        with suppress(OSError, ValueError):
            self._descriptor = stream.fileno()

    @property
    def columns(self) -> int | None:
        """The width of the terminal, if it is one."""
        with suppress(OSError):
            return None if self._descriptor is None else os.get_terminal_size(self._descriptor).columns
        return None

    def ends_up_with(self, other: "Stream") -> bool:
        """As in a terminal, or under `2>&1`."""
        with suppress(OSError):
            if self._descriptor is not None and other._descriptor is not None:
                return os.path.sameopenfile(self._descriptor, other._descriptor)
        return self._stream is other._stream

    def write(self, data: bytes) -> None:
        if self._descriptor is None:
            with suppress(OSError, ValueError):
                self._stream.write(self._decoder.decode(data))
            return
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # another program has made the shared terminal non-blocking
                select.select([], [self._descriptor], [])
            except OSError as error:
                if error.errno not in _READER_IS_GONE:
                    return
                # Or printing a retry's plan would raise, and Python's last flush would change the exit status.
                with Path(os.devnull).open("wb") as nowhere:
                    os.dup2(nowhere.fileno(), self._descriptor)


class Console:
    def __init__(self, output: TextIO, errors: TextIO) -> None:
        self.output, self.errors = Stream(output), Stream(errors)

    def say(self, message: str) -> None:
        self._write(f"grpo-launch: {message}\n")

    def report(self, finding: Finding) -> None:
        text = io.StringIO()
        print_findings([finding], text)
        self._write(f"\n{text.getvalue()}")

    def _write(self, text: str) -> None:
        # From a thread, so that a stalled reader cannot keep the launcher from supervising.
        data = redact(text).encode(errors="backslashreplace")
        writer = threading.Thread(target=self.errors.write, args=(data,), daemon=True)
        writer.start()
        writer.join(_TIMEOUT_SECONDS)
