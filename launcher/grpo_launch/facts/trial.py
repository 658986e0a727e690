"""What a trial measured: a few real steps at full length, on this hardware and these releases."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grpo_launch.facts.timings import TimedSteps


@dataclass(frozen=True)
class Overrun:
    """What an attempt that ran out of memory took beyond its plan, at the least."""

    excess_bytes: int
    micro_sequences: int
    while_training: bool  # in a forward or backward pass, so that the excess is taken to grow with the micro-batch


@dataclass(frozen=True)
class GpuTrial:
    """The fullest GPU of one role."""

    free_bytes: int  # before the trial
    planned_bytes: int  # by the formulas alone
    measured_bytes: int | None  # None: the driver did not tell
    ran_out: bool = False


@dataclass(frozen=True)
class Trial:
    job_digest: str  # of the job that ran
    written_digest: str  # of that job before its corrections
    corrections: Mapping[str, Any] = field(default_factory=dict)  # by dotted key; None drops it
    gpus: Mapping[str, GpuTrial] = field(default_factory=dict)  # by role
    steps: TimedSteps | None = None  # None: it ran out of memory
    planned_phase_seconds: Mapping[str, float] = field(default_factory=dict)  # in a step at full length
    prompt_tokens: int | None = None  # the longest that it trained on
    overrun: Overrun | None = None
    limits: tuple[str, ...] = ()  # where it fell short of the worst case

    @property
    def ran_out(self) -> bool:
        return self.steps is None
