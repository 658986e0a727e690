"""Save and stop, in the launcher: asking the ranks to end after this step, and bounding the wait for it."""

import math
import signal
import time
from collections.abc import Callable
from pathlib import Path

from grpo_launch.errors import SIGNAL_BASE, ExitStatus
from grpo_launch.findings import Rule, Severity
from grpo_launch.protocol.stop import NO_SIGNAL, StopFiles
from grpo_launch.run.outcome import Outcome
from grpo_launch.run.record import Ending, Record
from grpo_launch.system.checkpoint_files import last_complete

DEFAULT_STOP_SECONDS = 600.0

STOP_TIMEOUT = Rule(
    "stop-timeout",
    Severity.WARNING,
    cause="A run that was told to stop did not finish its step and save within launch.stop_timeout.",
    fix="Raise launch.stop_timeout above the time of a step and a save.",
)


def signalled(number: int) -> Outcome:
    return Outcome(Ending.SIGNALLED, SIGNAL_BASE + number)


def checkpoint_to_resume(folder: Path, record: Record) -> Path | None:
    """The last one that this attempt saved. A machine may hold too little of it to judge, so the ranks' word counts."""
    if (stopped := StopFiles(folder).stopped()) and stopped.checkpoint:
        return Path(stopped.checkpoint)
    saved = record.output_dir and last_complete(Path(record.output_dir), saved_after=record.started_at.timestamp())
    return saved.path if saved else None


class SaveAndStop:
    def __init__(self, folder: Path, timeout_seconds: float, say: Callable[[str], None]) -> None:
        self.files, self.timeout_seconds, self._say = StopFiles(folder), timeout_seconds, say
        self.outcome: Outcome | None = None  # of the first request
        self._deadline = math.inf

    def request(self, why: str, outcome: Outcome, number: int = NO_SIGNAL) -> bool:
        """The run is to end with `outcome`. False if it is not training, or cannot be asked."""
        if self.outcome:
            return True
        if not self.files.training.exists():
            return False
        try:
            self.files.request(number)
        except OSError:
            return False
        self.outcome, self._deadline = outcome, time.monotonic() + self.timeout_seconds
        saving = " and saving a checkpoint" if self.files.saves_checkpoints() else ""
        self._say(f"stopping {why}: finishing this step{saving}, for up to {self.timeout_seconds:,.0f} s")
        return True

    def on_signal(self, number: int) -> bool:
        return self.request(f"on {signal.Signals(number).name}", signalled(number), number)

    @property
    def is_overdue(self) -> bool:
        return time.monotonic() > self._deadline

    def outcome_if_stopped(self) -> Outcome | None:
        """The ranks may also have been asked on another machine."""
        if (stopped := self.files.stopped()) is None:
            return None
        if self.outcome:
            return self.outcome
        return signalled(stopped.signal) if stopped.signal else Outcome(Ending.OTHER_MACHINE_ENDED, ExitStatus.STOPPED)
