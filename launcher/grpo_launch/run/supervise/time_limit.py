"""When a Slurm job must begin to save, to be done before its time limit."""

import math
import os
from time import monotonic

from grpo_launch.system.slurm import seconds_left

_LARGEST_SHARE = 0.25  # of the time that is left at the start, or a short job would stop before it trains


class TimeLimit:
    def __init__(self, stop_timeout_seconds: float) -> None:
        left_seconds = seconds_left(os.environ) or math.inf
        self._margin_seconds = min(stop_timeout_seconds, left_seconds * _LARGEST_SHARE)
        self._ends_at = monotonic() + left_seconds

    def is_near(self) -> bool:
        if self._ends_at - monotonic() > self._margin_seconds:
            return False
        self._ends_at = monotonic() + (seconds_left(os.environ) or math.inf)  # the job may have been given more
        return self._ends_at - monotonic() <= self._margin_seconds + 1
