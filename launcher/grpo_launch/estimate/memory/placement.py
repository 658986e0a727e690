"""Which GPU does what."""

from dataclasses import dataclass
from enum import Enum
from functools import cached_property

from grpo_launch.facts.machine import Gpu
from grpo_launch.upstream import hardware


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
    idle_gpus: tuple[Gpu, ...] = ()  # free, but not needed
    missing_gpus: int = 0  # how many more the job needs than there are
    # Only for an engine inside rank 0, whose `vllm_device` is a position among the visible GPUs:
    skipped_gpus: tuple[Gpu, ...] = ()  # idle ones that stand between the trainer's and the engine's
    shared_gpu: Gpu | None = None  # the trainer's GPU that it names instead of a spare one

    @property
    def visible_gpus(self) -> tuple[Gpu, ...]:
        """In the order that makes `vllm_device` name the engine's."""
        return self.trainer_gpus + self.skipped_gpus + self.engine_gpus

    @cached_property
    def sdpa_kernels(self) -> hardware.SdpaKernels:
        return hardware.sdpa_kernels([gpu.compute_capability for gpu in self.trainer_gpus])

    @cached_property
    def trainer_groups(self) -> tuple[tuple[Gpu, ...], ...]:
        return _alike(tuple(gpu for gpu in self.trainer_gpus if gpu is not self.shared_gpu))

    @cached_property
    def engine_groups(self) -> tuple[tuple[Gpu, ...], ...]:
        return _alike(self.engine_gpus)


def _alike(gpus: tuple[Gpu, ...]) -> tuple[tuple[Gpu, ...], ...]:
    """Groups that one budget serves, so that planning for many GPUs costs no more than for one."""
    groups: dict[tuple[str, int, int], list[Gpu]] = {}
    for gpu in gpus:
        groups.setdefault((gpu.name, gpu.total_bytes, gpu.free_bytes), []).append(gpu)
    return tuple(tuple(group) for group in groups.values())
