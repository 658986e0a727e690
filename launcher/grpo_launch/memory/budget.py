"""The trainer, the engine and the overheads together, on each GPU."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from grpo_launch.facts.machine import Gpu
from grpo_launch.memory.engine import EngineMemory
from grpo_launch.memory.phases import Phase, Usage
from grpo_launch.memory.placement import GpuRole
from grpo_launch.memory.trainer import TrainerMemory


@dataclass(frozen=True)
class GpuBudget:
    """The use of GPUs that have the same role, size and free memory."""

    gpus: tuple[Gpu, ...]
    role: GpuRole
    phases: Mapping[Phase, Usage]
    margin_bytes: int

    @property
    def gpu(self) -> Gpu:
        return self.gpus[0]

    @cached_property
    def peak_phase(self) -> Phase:
        return max(self.phases, key=lambda phase: sum(self.phases[phase].values()))

    @property
    def peak_bytes(self) -> int:
        return sum(self.phases[self.peak_phase].values())

    @property
    def spare_bytes(self) -> int:
        return self.gpu.free_bytes - self.peak_bytes


@dataclass(frozen=True)
class Budget:
    gpus: tuple[GpuBudget, ...]
    trainer: TrainerMemory
    engine: EngineMemory | None
    host: Usage  # RAM on one machine
    prompt_tokens: int  # the length budgeted for
    completion_tokens: int
    prompt_is_assumed: bool
