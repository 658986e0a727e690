"""A training's metrics, however many steps it has, in a bounded space."""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Collection
from dataclasses import dataclass, field

from grpo_launch.learning.step import Step

MOST_POINTS = 250
REWARD_PREFIX = "rewards/"  # before a function's name, among the curves
_STEPS_TIMED = 100  # only the latest, since completions grow or shrink as a model learns
_MOST_CURVES = 40


@dataclass(frozen=True)
class Training:
    """What the record keeps. Fields may be added."""

    step: int = 0
    max_steps: int | None = None
    seconds_per_step: float | None = None  # of late, with saving and evaluation
    stepped_at: float | None = None  # Unix time of the last step, or of the start
    scored_steps: int = 0  # of this attempt, that generated completions
    signal_steps: int = 0  # of those, in which rewards differed within a group and gave a gradient
    first_reward: float | None = None  # means over a tenth of the steps
    last_reward: float | None = None
    cut_off_share: float | None = None
    curves: dict[str, list[tuple[int, float]]] = field(default_factory=dict)  # a step, and the mean since the last


@dataclass
class _Mean:
    last_step: int = 0
    total: float = 0.0
    count: int = 0

    def add(self, step: int, total: float, count: int = 1) -> None:
        self.last_step, self.total, self.count = step, self.total + total, self.count + count


class History:
    def __init__(self, first_step: int = 0, max_steps: int | None = None, started_at: float | None = None) -> None:
        self._first_step = self._step = first_step
        self._max_steps, self._started_at, self._stepped_at = max_steps, started_at, started_at
        self._steps_per_point = 1
        self._curves: dict[str, defaultdict[int, _Mean]] = {}
        self._counts = Counter[str]()
        self._generated_at: deque[tuple[int, float]] = deque(maxlen=_STEPS_TIMED)

    def add(self, step: Step, time: float | None = None) -> None:
        self._step, self._stepped_at = step.number, time
        if step.has_generated:
            self._counts.update(scored=1, signal=step.has_signal)
            if time is not None:
                self._generated_at.append((step.number, time))
        while (point := (step.number - self._first_step - 1) // self._steps_per_point) >= MOST_POINTS:
            self._thin()
        values = {**step.metrics, **{REWARD_PREFIX + name: mean for name, mean in step.rewards.items()}}
        if step.has_generated and step.is_unscored:
            del values["reward"]  # or NaN would be drawn as the 0 that some releases make of it
        for name, value in values.items():
            if math.isfinite(value) and (name in self._curves or len(self._curves) < _MOST_CURVES):
                self._curves.setdefault(name, defaultdict(_Mean))[point].add(step.number, value)

    def training(self) -> Training:
        rewards = list(self._curves.get("reward", {}).values())
        tenth = max(len(rewards) // 10, 1)
        return Training(
            step=self._step,
            max_steps=self._max_steps,
            seconds_per_step=self._seconds_per_step(),
            stepped_at=self._stepped_at,
            scored_steps=self._counts["scored"],
            signal_steps=self._counts["signal"],
            first_reward=_mean(rewards[:tenth]),
            last_reward=_mean(rewards[-tenth:]),
            cut_off_share=_mean(self._curves.get("cut_off_share", {}).values()),
            curves={
                name: [(each.last_step, float(f"{each.total / each.count:.5g}")) for each in points.values()]
                for name, points in self._curves.items()
            },
        )

    def _seconds_per_step(self) -> float | None:
        """From one step that generates to another: that leaves out the warm-up, and spans whole generations."""
        if len(self._generated_at) > 1:
            (first, first_at), (last, last_at) = self._generated_at[0], self._generated_at[-1]
            return (last_at - first_at) / max(last - first, 1)
        if self._started_at is None or self._stepped_at is None or self._step == self._first_step:
            return None
        return (self._stepped_at - self._started_at) / (self._step - self._first_step)

    def _thin(self) -> None:
        self._steps_per_point *= 2
        for name, points in self._curves.items():
            merged: defaultdict[int, _Mean] = defaultdict(_Mean)
            self._curves[name] = merged
            for point, each in points.items():
                merged[point // 2].add(each.last_step, each.total, each.count)


def _mean(points: Collection[_Mean]) -> float | None:
    count = sum(each.count for each in points)
    return sum(each.total for each in points) / count if count else None
