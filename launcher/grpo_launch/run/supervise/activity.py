"""Work that a rank cannot report itself: downloads, compilers, and a start that has not reached TRL yet."""

import re
import time
from collections.abc import Collection, Iterable
from contextlib import suppress

import psutil

# Above what logging and metrics collectors cause in a run that is stuck.
_BUSY_BYTES_PER_SECOND = 100_000
_BUSY_SHARE_OF_A_CORE = 0.05

_COMPILER = re.compile(r"(^|/)(cc1|cc1plus|cicc|ptxas|nvcc|clang\S*|ld|lld)( |$)|_inductor/compile_worker")


class Activity:
    """Compares each look at the processes with the one before."""

    def __init__(self) -> None:
        self._counters: dict[psutil.Process, tuple[int, float]] = {}
        self._looked_at: float | None = None

    def forget(self) -> None:
        self._looked_at = None

    def is_working(self, processes: Iterable[psutil.Process], *, starting: bool, ranks: Collection[int]) -> bool:
        """CPU time counts for compilers, and while `starting` for all but the `ranks`, which speak for themselves."""
        now, counters, working = time.monotonic(), {}, False
        for process in processes:
            with suppress(psutil.Error):
                counters[process] = moved_bytes, cpu_seconds = _counters(process)
                if self._looked_at is None:
                    continue
                seconds = now - self._looked_at
                bytes_before, cpu_before = self._counters.get(process, (0, 0.0))
                working |= moved_bytes - bytes_before > _BUSY_BYTES_PER_SECOND * seconds
                if cpu_seconds - cpu_before > _BUSY_SHARE_OF_A_CORE * seconds and process.pid not in ranks:
                    working |= starting or bool(_COMPILER.search(" ".join(process.cmdline()[:2])))
        self._counters, self._looked_at = counters, now
        return working


def _counters(process: psutil.Process) -> tuple[int, float]:
    cpu, moved_bytes = process.cpu_times(), 0
    with suppress(AttributeError, ValueError, OSError, psutil.AccessDenied):  # some kernels keep no such account
        io = process.io_counters()
        moved_bytes = io.write_chars + max(io.read_chars, io.read_bytes)  # mapped files show only in read_bytes
    return moved_bytes, cpu.user + cpu.system
