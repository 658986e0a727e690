"""The metrics that a trainer printed, judged and summed up as those of a run of ours are."""

import math
import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.explain.lines import quotable
from grpo_launch.explain.reading import Block
from grpo_launch.explain.signature import Clue
from grpo_launch.findings import Finding
from grpo_launch.learning.history import History, Training
from grpo_launch.learning.rules import STEPS_JUDGED, Series, gradient_not_finite, idle_rewards, no_learning
from grpo_launch.learning.step import Step

_MARK = Clue.STEP.value[0].encode()
_BEFORE_BYTES, _AFTER_BYTES = 256, 8192  # of the mark, within one dict
# transformers 5 prints numbers as strings.
_ENTRY = re.compile(rb"[{ ]'([^'\n]{1,200})': '?(None|nan|-?inf|-?\d+(?:\.\d*)?(?:e[-+]?\d+)?)'?(?=[,}])")
_ALL_READ, _THEN_EVERY = 20_000, 100  # steps. Reading them all would take a minute for each GiB


class LoggedSteps:
    """A log does not number them, and each may be the mean of several."""

    def __init__(self) -> None:
        self._count = 0
        self._history = History()
        self._latest: deque[bytes] = deque(maxlen=STEPS_JUDGED)

    def read(self, block: Block) -> None:
        data, position = block.data, block.start - 1
        while (position := data.find(_MARK, position + 1, block.end + len(_MARK) - 1)) >= 0:
            start = data.rfind(b"{", max(position - _BEFORE_BYTES, 0), position)
            if start < 0 or (end := data.find(b"}", position, position + _AFTER_BYTES)) < 0:
                continue
            text, position = data[start : end + 1], end
            if not text.startswith(b"{'loss': "):  # a script may print its settings
                continue
            self._count += 1
            self._latest.append(text)
            if self._count <= _ALL_READ or self._count % _THEN_EVERY == 0:
                self._history.add(_step(self._count, text))

    @property
    def training(self) -> Training | None:
        training = replace(self._history.training(), step=self._count)
        if self._count > _ALL_READ:
            return replace(training, scored_steps=0, signal_steps=0)
        return training if self._count else None

    def findings(self, *, has_finished: bool) -> Iterator[Finding]:
        first = self._count - len(self._latest) + 1
        series = Series([_step(*each) for each in enumerate(self._latest, first)], first == 1, has_finished)
        # The weights cannot be seen, and nothing came after the last gradient.
        for finding in (no_learning(series), idle_rewards(series), gradient_not_finite(series, at_once=True)):
            if finding:
                yield replace(finding, message=quotable(finding.message), notes=tuple(map(quotable, finding.notes)))


def _step(number: int, text: bytes) -> Step:
    entries = _ENTRY.findall(text)
    logged = {name.decode(errors="replace"): math.nan if value == b"None" else float(value) for name, value in entries}
    return Step.of(number, logged)
