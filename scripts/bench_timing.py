"""Timing commands side by side, for scripts/bench.py."""

import contextlib
import os
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil

SECONDS_BETWEEN_SAMPLES = 0.1


@dataclass(frozen=True)
class Command:
    argv: tuple[str, ...]
    folder: Path
    env: Mapping[str, str]
    prints: str  # a run that did something else must not be timed
    status: int = 0
    prepare: Callable[[], object] = lambda: None  # before each run, off the clock


@dataclass(frozen=True)
class Cost:
    seconds: float
    cpu_seconds: float
    peak_bytes: int  # resident, over all its processes


def side_by_side(*commands: Command, rounds: int) -> list[Cost]:
    """The median times and the largest memory of each. They take turns, so that a change in load meets all alike."""
    table = [[cost_of(command) for command in commands] for _ in range(rounds)]
    return [
        Cost(
            statistics.median(cost.seconds for cost in costs),
            statistics.median(cost.cpu_seconds for cost in costs),
            max(cost.peak_bytes for cost in costs),
        )
        for costs in zip(*table, strict=True)
    ]


def cost_of(command: Command) -> Cost:
    command.prepare()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        start = time.perf_counter()
        process = psutil.Popen(command.argv, cwd=command.folder, env=command.env, **streams)
        with _MemoryWatch(process) as watch:
            os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
            seconds = time.perf_counter() - start
        before = os.times()
        status = process.wait()  # which adds its time, and that of its children, to ours
        after = os.times()
        log.seek(0)
        output = log.read()
    if status != command.status or command.prints not in output:
        expected = f"status {command.status} and {command.prints!r}"
        raise SystemExit(f"{output[-3000:]}\n`{' '.join(command.argv)}` ended with status {status}, not {expected}")
    cpu_seconds = after.children_user + after.children_system - before.children_user - before.children_system
    return Cost(seconds, cpu_seconds, watch.peak_bytes)


class _MemoryWatch(threading.Thread):
    """Adds up each live process's own high-water mark, so a peak between two samples still counts.

    `ru_maxrss` would not do: it holds one process only, and starts from the size of the one that forked it.
    """

    def __init__(self, root: psutil.Process) -> None:
        super().__init__()
        self._root = root
        self._done = threading.Event()
        self.peak_bytes = 0

    def __enter__(self) -> "_MemoryWatch":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self.join()

    def run(self) -> None:
        while not self._done.wait(SECONDS_BETWEEN_SAMPLES):
            with contextlib.suppress(psutil.Error, OSError):
                tree = [self._root, *self._root.children(recursive=True)]
                self.peak_bytes = max(self.peak_bytes, sum(_high_water_bytes(process.pid) for process in tree))


def _high_water_bytes(pid: int) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(line.split()[1]) * 1024 for line in lines if line.startswith("VmHWM:")), 0)
