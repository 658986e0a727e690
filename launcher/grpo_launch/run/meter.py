"""Measuring what a run takes on each GPU."""

import time
from collections.abc import Iterable

from grpo_launch.system import nvml

_MOST_SAMPLES = 600


class Meter:
    """Counts what is used beyond the first reading, which is taken before the run starts."""

    def __init__(self, indices: Iterable[int]) -> None:
        wanted = set(indices)
        readings = nvml.used_bytes_by_gpu() if wanted else {}
        self._before = {index: used for index, used in readings.items() if index in wanted}
        self._started_at = time.monotonic()
        self._bucket_seconds = 1.0
        # By GPU, then by bucket of time: the highest reading in it, so that thinning never loses a peak.
        self._highest: dict[int, dict[int, int]] = {index: {} for index in self._before}

    def sample(self) -> None:
        if not self._before:
            return
        seconds = time.monotonic() - self._started_at
        while seconds / self._bucket_seconds >= _MOST_SAMPLES:
            self._thin()
        bucket = int(seconds / self._bucket_seconds)
        for index, used_bytes in nvml.used_bytes_by_gpu().items():
            if (highest := self._highest.get(index)) is not None:
                highest[bucket] = max(highest.get(bucket, 0), used_bytes - self._before[index])

    def peak_bytes(self, index: int) -> int | None:
        return max(self._highest.get(index, {}).values(), default=None)

    def series(self, index: int) -> list[tuple[float, int]]:
        """Seconds since the start, and bytes."""
        return [(bucket * self._bucket_seconds, used) for bucket, used in self._highest.get(index, {}).items()]

    def _thin(self) -> None:
        self._bucket_seconds *= 2
        for index, highest in self._highest.items():
            merged: dict[int, int] = {}
            for bucket, used_bytes in highest.items():
                merged[bucket // 2] = max(merged.get(bucket // 2, 0), used_bytes)
            self._highest[index] = merged
