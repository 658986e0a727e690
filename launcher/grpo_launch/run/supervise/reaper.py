"""The process between the launcher and one command, which sees to it that nothing of that command survives.

A launcher that gets SIGKILL cleans nothing up, so this runs as a program of its own, on the standard library alone.
It holds one end of a socket. The launcher sends the command, later perhaps a signal's number, and gets back the
command's exit status. When the socket closes, or the command ends, the reaper ends whatever is left.

It is a subreaper: an orphan anywhere below it becomes its child. So it only ever signals its own children and the
groups they lead, and works down the tree as they die. A child's id cannot be reused before it is reaped, which makes
it impossible to signal an unrelated process.
"""

import ctypes
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

GRACE_SECONDS = 8.0  # between the request to stop and SIGKILL
_SAVE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)  # as in protocol/stop.py, which is out of reach
STOP_SIGNALS = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, *_SAVE_SIGNALS)
LENGTH_BYTES = 4  # of the length that precedes the command

_PR_SET_CHILD_SUBREAPER = 36
_SWEEP_SECONDS = 0.1
_CANNOT_EXECUTE, _NOT_FOUND = 126, 127  # as a shell reports them


def exit_status(wait_status: int) -> int:
    code = os.waitstatus_to_exitcode(wait_status)
    return code if code >= 0 else 128 - code


class _Reaper:
    def __init__(self, launcher: socket.socket, training_file: str | None, term_signal: int | None) -> None:
        self._launcher, self._training_file = launcher, Path(training_file) if training_file else None
        self._substitutes: dict[int, int] = dict.fromkeys(_SAVE_SIGNALS, term_signal) if term_signal else {}
        self._launcher_is_gone = False
        self._child: int | None = None  # the one whose status is reported, until it ends
        self._stop_signal: int | None = None
        self._wakeup, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._on_signal)

    def guard(self, child: int) -> None:
        self._child = child
        while self._reap() and self._stop_signal is None:
            self._wait(None)
        self._request_stop(signal.SIGTERM)
        self._sweep()

    def back_up(self, reaper: int) -> None:
        """Stand behind the first reaper, and take over what it guarded if it is killed."""
        _, wait_status = os.waitpid(reaper, 0)
        if wait_status:
            self.report(exit_status(wait_status))
        self._request_stop(signal.SIGTERM)
        self._sweep()

    def report(self, status: int) -> None:
        with suppress(OSError):
            self._launcher.send(bytes([status]))

    def _waits_for_a_save(self, number: int) -> bool:
        """Then it is for the launcher to say when the rest is ended."""
        return number in _SAVE_SIGNALS and self._training_file is not None and self._training_file.exists()

    def _on_signal(self, number: int, _frame: object) -> None:
        if not self._waits_for_a_save(number):
            self._request_stop(number)

    def _request_stop(self, number: int) -> None:
        if self._stop_signal is None or number == signal.SIGKILL:
            self._stop_signal = self._substitutes.get(number, number)

    def _sweep(self) -> None:
        if self._training_file:
            with suppress(OSError):
                self._training_file.unlink()
        deadline = time.monotonic() + GRACE_SECONDS
        asked: set[int] = set()
        while self._reap():
            if time.monotonic() >= deadline:
                self._request_stop(signal.SIGKILL)
            for child, group in _children():
                # Once each: a second signal would interrupt a rank that is saving because of the first.
                if self._stop_signal == signal.SIGKILL or asked.isdisjoint((child, group)):
                    asked.add(child)
                    for number in (self._stop_signal or signal.SIGTERM, signal.SIGCONT):
                        with suppress(OSError):
                            os.kill(-child if child == group else child, number)
            self._wait(_SWEEP_SECONDS)

    def _reap(self) -> bool:
        """Collect the children that have ended, and tell whether any is left."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == self._child:
                    self._child, status = None, exit_status(ended[1])
                    self.report(status)
                    if not self._waits_for_a_save(status - 128):  # which a shell around the ranks does not survive
                        self._request_stop(signal.SIGTERM)
        except ChildProcessError:
            return False
        return True

    def _wait(self, seconds: float | None) -> None:
        sources = [self._wakeup] if self._launcher_is_gone else [self._wakeup, self._launcher.fileno()]
        poller = select.poll()
        for source in sources:
            poller.register(source, select.POLLIN)
        for source, _ in poller.poll(None if seconds is None else seconds * 1000):
            try:
                received = os.read(source, 64)
            except OSError:
                received = b""
            if source != self._wakeup:
                self._launcher_is_gone = not received
                for number in received or [signal.SIGTERM]:
                    self._request_stop(number)


def _adopt_orphans() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a fork does not inherit it


def _children() -> list[tuple[int, int]]:
    """The id and process group of each child."""
    found = []
    for entry in Path("/proc").iterdir():
        if entry.name.isdigit():
            with suppress(OSError, ValueError):
                _, parent, group = (entry / "stat").read_bytes().rpartition(b")")[2].split()[:3]
                if int(parent) == os.getpid():
                    found.append((int(entry.name), int(group)))
    return found


def main() -> None:
    launcher = socket.socket(fileno=int(sys.argv[1]))
    length = int.from_bytes(launcher.recv(LENGTH_BYTES, socket.MSG_WAITALL), "big")
    message = launcher.recv(length, socket.MSG_WAITALL)
    if not length or len(message) < length:  # the launcher died before it had said what to run
        return
    command = json.loads(message)

    _adopt_orphans()
    first = os.fork()  # there are two of us, so that either may be killed
    _adopt_orphans()
    reaper = _Reaper(launcher, command["training_file"], command["term_signal"])
    if first:
        reaper.back_up(first)
        return
    try:
        child = subprocess.Popen(command["argv"], env=command["env"], start_new_session=True)
    except (OSError, ValueError) as error:
        print(f"grpo-launch: cannot start {command['argv'][0]}: {error}", file=sys.stderr)
        reaper.report(_NOT_FOUND if isinstance(error, FileNotFoundError) else _CANNOT_EXECUTE)
    else:
        reaper.guard(child.pid)


if __name__ == "__main__":
    main()
