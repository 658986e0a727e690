"""The most bytes that are alive in each phase of a step."""

import gc
from typing import Any

from transformers import TrainerCallback

from grpo_launch.worker.rehearsal.hollow_tensors import HollowTensors


class PhasePeaks(TrainerCallback):  # type: ignore[misc]
    """Over all steps: the optimizer's states exist only from the second, and ZeRO-3 may gather most in the first."""

    def __init__(self, tensors: HollowTensors) -> None:
        self.peak_bytes: dict[str, int] = {}
        self.resting_bytes = 0
        self._tensors = tensors
        self._phase: str | None = None

    def enter(self, phase: str | None) -> None:
        self._tensors.note_peak()
        if self._phase:
            self.peak_bytes[self._phase] = max(self.peak_bytes.get(self._phase, 0), self._tensors.peak_bytes)
        self._phase, self._tensors.peak_bytes = phase, 0

    def on_step_begin(self, *_args: Any, **_kwargs: Any) -> None:
        gc.collect()
        self.enter(None)
        self.resting_bytes = self._tensors.live_bytes

    def on_pre_optimizer_step(self, *_args: Any, **_kwargs: Any) -> None:
        self.enter("optimizer_step")

    def on_step_end(self, *_args: Any, **_kwargs: Any) -> None:
        self.enter(None)
