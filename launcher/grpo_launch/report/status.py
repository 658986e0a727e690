"""A run that is going or has ended, as text or JSON."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Literal, TextIO

from rich.text import Text

from grpo_launch.findings import Finding
from grpo_launch.learning.summary import summary
from grpo_launch.report.json import FORMAT_VERSION, Json
from grpo_launch.report.screen import Screen
from grpo_launch.report.terminal import print_findings
from grpo_launch.run.record import ENDING_SENTENCES, Ending, Record
from grpo_launch.units import duration, gib, index_ranges

_STYLES = {"good": "bold green", "note": "bold cyan", "warning": "bold yellow", "error": "bold red"}


@dataclass(frozen=True)
class TimeLeft:
    seconds: float
    basis: Literal["measured", "estimated"]  # by the run's own steps, or by the plan


@dataclass(frozen=True)
class Status:
    folder: Path
    record: Record
    now: datetime
    heard_at: datetime  # when the record was last written
    is_lost: bool  # the record says that it is running, but its launcher is gone or silent
    time_left: TimeLeft | None

    @property
    def state(self) -> str:
        return "lost" if self.is_lost else self.record.ending.value

    @property
    def tone(self) -> str:
        if self.state in (Ending.RUNNING, Ending.FINISHED):
            return "warning" if self.record.findings else "note" if self.state == Ending.RUNNING else "good"
        return "warning" if self.state in (Ending.SIGNALLED, Ending.TIME_LIMIT) else "error"

    @property
    def sentence(self) -> str:
        record = self.record
        if self.is_lost:
            return f"the launcher was killed or cut off, and last heard from {self._ago(self.heard_at)}"
        if record.ended_at:
            return f"{ENDING_SENTENCES[record.ending]} (exit status {record.exit_status}), {self._ago(record.ended_at)}"
        if left := self.time_left:
            return f"about {duration(left.seconds)} left{', by the plan' if left.basis == 'estimated' else ''}"
        return "the time left is not known yet"

    def rows(self) -> Iterator[tuple[str, str]]:
        record = self.record
        yield "run", f"{self.folder}, started on {record.host} {self._ago(record.started_at)}"
        if self.state == Ending.RUNNING:
            phases = sorted({rank.phase.replace("_", " ") for rank in record.ranks})
            yield "phase", f"{', '.join(phases) or 'starting'}, as of {self._ago(self.heard_at)}"
        yield from record_summary(record)
        for text in _memory(record, is_running=self.state == Ending.RUNNING):
            yield "memory", text

    def _ago(self, moment: datetime) -> str:
        return f"{duration(max(round(self.now.timestamp() - moment.timestamp()), 0))} ago"


def record_summary(record: Record) -> Iterator[tuple[str, str]]:
    if record.training:
        yield from summary(record.training, record.ranks[0].phase_seconds if record.ranks else {})
    elif step := max((rank.step for rank in record.ranks), default=0):
        yield "steps", f"{step:,}"


def print_status(status: Status, file: TextIO) -> None:
    screen = Screen(file)
    screen.write(screen.wrapped(f"{status.state}: ", status.sentence, _STYLES[status.tone], indent=2))
    print_summary(status.rows(), [each.as_finding() for each in status.record.findings], file)


def print_summary(rows: Iterable[tuple[str, str]], findings: Sequence[Finding], file: TextIO) -> None:
    screen = Screen(file)
    if lines := [line for label, text in rows for line in screen.wrapped(label.ljust(9), text, "dim")]:
        screen.write([*lines, Text()] if findings else lines)
    print_findings(findings, file)


def status_json(status: Status) -> Json:
    left = status.time_left
    return {
        "format_version": FORMAT_VERSION,
        "folder": str(status.folder.absolute()),
        "state": status.state,
        "time_left": {"seconds": round(left.seconds, 1), "basis": left.basis} if left else None,
        "record": status.record.model_dump(mode="json"),
    }


def _memory(record: Record, *, is_running: bool) -> Iterator[str]:
    """The fullest GPU of each role."""
    measured = [gpu for gpu in record.gpus if gpu.series]
    for role in dict.fromkeys(gpu.role for gpu in measured):
        gpus = [gpu for gpu in measured if gpu.role == role]
        fullest = max(gpus, key=lambda gpu: gpu.measured_peak_bytes or 0)
        now = f"{gib(max(gpu.series[-1][1] for gpu in gpus))} now, " if is_running else ""
        peaks = f"peak {gib(fullest.measured_peak_bytes or 0)}, planned {gib(fullest.planned_peak_bytes)}"
        yield f"GPU {index_ranges(gpu.index for gpu in gpus)} ({role}): {now}{peaks}"
