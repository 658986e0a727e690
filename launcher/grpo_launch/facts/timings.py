"""Seconds that were measured, which replace or complete the estimate of a run's time."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class TimedSteps:
    """Real steps of the job as it is planned, on its own devices."""

    seconds: tuple[float, ...]  # of each; at least one
    phases: Mapping[str, float] = field(default_factory=dict)  # mean seconds in a step
    mean_completion_tokens: int | None = None


@dataclass(frozen=True)
class Timings:
    steps: TimedSteps | None = None
    reward_seconds_per_completion: float | None = None  # of all reward functions together
