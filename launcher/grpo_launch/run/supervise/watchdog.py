"""Noticing that a run has stopped getting anywhere."""

import re
import time
from contextlib import suppress
from pathlib import Path

from grpo_launch.protocol.heartbeat import Heartbeat, of_ranks, read_heartbeats
from grpo_launch.run.supervise.activity import Activity
from grpo_launch.run.supervise.tree import Tree
from grpo_launch.system.server import tokens_processed

DEFAULT_HANG_SECONDS = 600.0

_LATE_SECONDS = 1.0
_STARTING_PHASES = ("load", "engine_start")
# Only a bar that moves is progress. A stuck run may well keep printing, and a stalled bar keeps its clock going.
_BAR_COUNT = re.compile(r"(\d[\d.]*[kMGT]?)(?:/[\d.]+[kMGT]?|[A-Za-z]{1,8}| examples) \[\d+:")
_BAR_TAIL_CHARACTERS = 400


def heartbeat_seconds(hang_seconds: float) -> float:
    return min(2.0, max(0.1, hang_seconds / 20))


class Watchdog:
    def __init__(
        self, folder: Path, hang_seconds: float, server_url: str | None = None, peers: Path | None = None
    ) -> None:
        """`peers` is a file that the launchers of one job touch as they progress, where they share a file system."""
        self.hang_seconds = hang_seconds
        self.heartbeats: dict[int, Heartbeat] = {}
        self._folder, self._server_url, self._peers = folder, server_url, peers
        self._activity = Activity()
        self._signs: dict[str, object] = {}
        self._bar_counts: set[str] = set()
        self._output_progressed = self._has_told = False
        self._progressed_at = self._looked_at = time.monotonic()

    @property
    def silent_seconds(self) -> float:
        return time.monotonic() - self._progressed_at

    @property
    def may_be_generating(self) -> bool:
        """Whether the ranks wait for a server that does not tell if it is working."""
        generating = any(heartbeat.phase == "generate" for heartbeat in self.heartbeats.values())
        return generating and self._server_url is not None and self._signs.get("server") is None

    def observe(self, output: str) -> None:
        counts = set(_BAR_COUNT.findall(output[-_BAR_TAIL_CHARACTERS:]))
        if not counts <= self._bar_counts or (
            output and not self.heartbeats
        ):  # with no rank reporting, any output counts
            self._bar_counts |= counts
            self._output_progressed = True

    def note_progress(self) -> None:
        self._progressed_at = self._looked_at = time.monotonic()
        self._has_told = False

    def finds_a_hang(self, tree: Tree) -> bool:
        """True once for each silence. Call it often: it looks only ten times in a timeout."""
        now = time.monotonic()
        overdue_seconds = now - self._looked_at - self.hang_seconds / 10
        if overdue_seconds < 0:
            return False
        self._looked_at = now
        if overdue_seconds > _LATE_SECONDS:  # suspended by a scheduler, or starved, and then the ranks were too
            self._progressed_at += overdue_seconds
        self.heartbeats.update(read_heartbeats(self._folder))
        if self._changed("ranks", sum(heartbeat.progress for heartbeat in self.heartbeats.values())):
            self._bar_counts = set()
            self._activity.forget()
            self._progress_here()
        elif self._others_work(tree) or self._output_progressed:
            self._progress_here()
        elif self._peers and self._changed("peers", _modified(self._peers)):
            self.note_progress()
        is_new = self.silent_seconds >= self.hang_seconds and not self._has_told
        self._has_told |= is_new
        return is_new

    def _others_work(self, tree: Tree) -> bool:
        ranks = of_ranks(self.heartbeats)
        starting = all(heartbeat.phase in _STARTING_PHASES for heartbeat in ranks)
        if self._activity.is_working(tree.processes(), starting=starting, ranks=self.heartbeats):
            return True
        if self._server_url is None or not any(heartbeat.phase == "generate" for heartbeat in ranks):
            return False
        return self._changed("server", tokens_processed(self._server_url))

    def _progress_here(self) -> None:
        self._output_progressed = False
        self.note_progress()
        if self._peers:
            with suppress(OSError):
                self._peers.touch()
            self._changed("peers", _modified(self._peers))

    def _changed(self, sign: str, value: object) -> bool:
        before, self._signs[sign] = self._signs.get(sign), value
        return bool(value) and value != before


def _modified(path: Path) -> int | None:
    try:
        return path.stat().st_mtime_ns
    except OSError:
        return None
