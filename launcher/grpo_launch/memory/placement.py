"""Which GPU does what."""

from dataclasses import dataclass
from enum import Enum

from grpo_launch.facts.machine import Gpu


class GpuRole(str, Enum):
    COLOCATED = "colocated"
    TRAINER = "trainer"
    ENGINE = "engine"


@dataclass(frozen=True)
class Placement:
    """One machine's GPUs. Every training machine of a job is taken to be like it."""

    trainer_gpus: tuple[Gpu, ...] = ()  # by local rank
    engine_gpus: tuple[Gpu, ...] = ()  # a server's that we start, or the spare GPU of an engine inside rank 0
    busy_gpus: tuple[Gpu, ...] = ()  # left out because something else is using them
    missing_gpus: int = 0  # how many more the job needs than there are
