"""What an attempt knows beyond the user's words."""

from dataclasses import dataclass

from grpo_launch.facts import Overrun
from grpo_launch.findings import Change
from grpo_launch.memory.phases import Phase
from grpo_launch.planner.plan import Plan


@dataclass(frozen=True)
class Circumstances:
    claimed_gpus: frozenset[int] = frozenset()  # held by other launches
    changes: tuple[Change, ...] = ()  # laid over the recipe before it is planned
    locked_keys: frozenset[str] = frozenset()  # no correction may touch these
    failed: Plan | None = None  # an attempt that ran out of memory
    failed_phase: Phase | None = None  # None: not known
    needed_bytes_at_least: int | None = None  # measured on its fullest GPU

    @property
    def overrun(self) -> Overrun | None:
        if self.failed is None:
            return None
        excess_bytes = 0
        if self.failed.budget and self.failed.budget.gpus:
            fullest = min(self.failed.budget.gpus, key=lambda budget: budget.spare_bytes)
            # It ran out, so it needed more than was free, whatever the last sample showed.
            needed_bytes = max(self.needed_bytes_at_least or 0, fullest.gpu.free_bytes + 1)
            excess_bytes = max(0, needed_bytes - fullest.peak_bytes)
            excess_bytes += fullest.phases[fullest.peak_phase].get("measured_excess", 0)
        while_training = self.failed_phase in (None, Phase.SCORE, Phase.BACKWARD)
        return Overrun(excess_bytes, self.failed.job.batch.micro_sequences, while_training)
