"""One command and everything that it starts, as the launcher sees it through its reaper."""

import json
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from grpo_launch.errors import SIGNAL_BASE
from grpo_launch.run.supervise import reaper


class Tree:
    def __init__(
        self,
        argv: Sequence[str],
        env: Mapping[str, str],
        *,
        reads_input: bool = False,
        merges_streams: bool = False,
        holds: Sequence[int] = (),
        training_file: Path | None = None,
        term_signal: int | None = None,
    ) -> None:
        """Start the command. The descriptors in `holds` stay open until the last of its processes is gone.

        `training_file` is that of `StopFiles`. `term_signal` is sent in place of TERM, USR1 and USR2.
        """
        self.status: int | None = None  # the command's own, as a shell gives it
        self.is_gone = False  # nothing that it started is left
        self._socket, far_end = socket.socketpair()
        with far_end:
            # In a session of its own, out of reach of what is sent to the launcher's process group. The command is
            # not on its command line, so that `pkill -f train.py` spares it.
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, str(far_end.fileno())],
                stdin=None if reads_input else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT if merges_streams else subprocess.PIPE,
                bufsize=0,
                pass_fds=(far_end.fileno(), *holds),
                start_new_session=True,
            )
        assert self._reaper.stdout
        self.stdout, self.stderr = self._reaper.stdout, self._reaper.stderr  # no stderr if they are merged
        stopping = {"training_file": training_file and str(training_file), "term_signal": term_signal}
        command = json.dumps({"argv": list(argv), "env": dict(env), **stopping}).encode()
        with suppress(OSError):  # a reaper that is already dead shows in `poll`
            self._socket.sendall(len(command).to_bytes(reaper.LENGTH_BYTES, "big") + command)
        self._socket.setblocking(False)

    def fileno(self) -> int:
        """Readable whenever `poll` has something to learn."""
        return self._socket.fileno()

    def poll(self) -> None:
        while not self.is_gone:
            try:
                received = self._socket.recv(1)
            except BlockingIOError:
                return
            except ConnectionResetError:  # it ended with a request of ours unread
                continue
            if not received:
                self._socket.close()
                self._reaper.wait()
                self.is_gone = True
            if self.status is None:
                self.status = received[0] if received else SIGNAL_BASE + signal.SIGKILL

    def stop(self, number: int = signal.SIGTERM) -> None:
        """Send this signal now, and SIGKILL to whatever outlasts the grace period. Safe in a signal handler."""
        with suppress(OSError):
            self._socket.send(bytes([number]))

    def processes(self) -> list[psutil.Process]:
        try:
            return [] if self.is_gone else psutil.Process(self._reaper.pid).children(recursive=True)
        except psutil.Error:
            return []

    def signal_members(self, pids: Sequence[int], number: int) -> None:
        """Signal those of `pids` that belong to this tree. psutil refuses an id that has been reused meanwhile."""
        for process in self.processes():
            if process.pid in pids:
                with suppress(psutil.Error):
                    process.send_signal(number)


def wait_for_news(trees: Collection[Tree], seconds: float) -> None:
    """Until a command ends or a tree is gone, but no longer than `seconds`."""
    poller = select.poll()
    for tree in trees:
        if not tree.is_gone:
            poller.register(tree, select.POLLIN)
    poller.poll(seconds * 1000)
    for tree in trees:
        tree.poll()


def wait_until_gone(trees: Collection[Tree], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while not all(tree.is_gone for tree in trees) and (left_seconds := deadline - time.monotonic()) > 0:
        wait_for_news(trees, left_seconds)
