"""Following the metrics that an attempt's ranks report."""

from collections import deque
from pathlib import Path

from grpo_launch.findings import Finding
from grpo_launch.learning.history import History, Training
from grpo_launch.learning.rules import STEPS_JUDGED, Series, diverged_weights, idle_rewards, no_learning
from grpo_launch.learning.step import Step
from grpo_launch.protocol.metrics import Begun, MetricsReader, read_divergence


class LearningWatch:
    """A script may call `train` several times. The latest call counts."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._reader = folder, MetricsReader(folder)
        self._begun: Begun | None = None
        self._history = History()
        self._latest: deque[Step] = deque(maxlen=STEPS_JUDGED)
        self._said: set[tuple[str, bool]] = set()
        self._unsaid: list[Finding] = []
        self.reason_to_stop: Finding | None = None  # while nothing is learned, and there are steps left
        self.lines_read = 0

    @property
    def training(self) -> Training | None:
        return self._history.training() if self._begun else None

    def new_findings(self) -> list[Finding]:
        """Of the steps since the last call. Each rule is said once."""
        for line in self._reader.new_lines():
            self.lines_read += 1
            if isinstance(line, Begun):
                self._begun, self._history = line, History(line.step, line.max_steps, line.time)
                self._latest.clear()
            else:
                self._latest.append(step := Step.of(line.step, line.metrics, line.prompts))
                self._history.add(step, line.time)
                self._judge(self._series())
        findings, self._unsaid = self._unsaid, []
        return findings

    def divergence(self) -> Finding | None:
        diverged = read_divergence(self._folder)
        return diverged_weights(diverged.step, diverged.weight, self._series()) if diverged else None

    def _series(self) -> Series:
        latest, begun = self._latest, self._begun
        has_finished = bool(latest and begun and latest[-1].number >= begun.max_steps)
        return Series(latest, bool(latest) and latest[0].number == 1, has_finished, begun.settings if begun else {})

    def _judge(self, series: Series) -> None:
        reason = no_learning(series)
        self.reason_to_stop = None if series.has_finished else reason
        for finding in filter(None, (reason, idle_rewards(series))):
            if (kind := (finding.code, finding is reason)) not in self._said:
                self._said.add(kind)
                self._unsaid.append(finding)
