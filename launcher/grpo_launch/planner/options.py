"""What an attempt knows beyond what the user wrote."""

from dataclasses import dataclass

from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.facts.checkpoint import Checkpoint
from grpo_launch.facts.machine import Machine
from grpo_launch.facts.trial import Overrun
from grpo_launch.findings import Change
from grpo_launch.planner.plan import Plan


@dataclass(frozen=True)
class Footprint:
    """What a plan expected of its fullest GPU."""

    micro_sequences: int
    peak_bytes: int = 0  # without any excess that earlier attempts had measured
    free_bytes: int = 0


def footprint_of(plan: Plan) -> Footprint:
    micro_sequences = plan.job.batch.micro_sequences
    if not (plan.budget and plan.budget.gpus):
        return Footprint(micro_sequences)
    fullest = min(plan.budget.gpus, key=lambda budget: budget.spare_bytes)
    excess_bytes = fullest.phases[fullest.peak_phase].get("measured_excess", 0)
    return Footprint(micro_sequences, fullest.peak_bytes - excess_bytes, fullest.gpu.free_bytes)


@dataclass(frozen=True)
class PlanOptions:
    locked_gpus: frozenset[int] = frozenset()  # held by other launches
    machine: Machine | None = None  # planned for in place of this one: the tightest of a job's machines
    changes: tuple[Change, ...] = ()  # laid over the recipe before it is planned
    locked_keys: frozenset[str] = frozenset()  # no correction may touch these, or keys nested in them
    settled_codes: frozenset[str] = frozenset()  # findings that are known not to apply
    checkpoint: Checkpoint | None = None  # to resume from, even if the script has no key for it
    is_retry: bool = False
    failed: Footprint | None = None  # of an attempt whose trainer ran out of memory
    failed_phase: Phase | None = None  # None: not known
    needed_bytes_at_least: int | None = None  # measured on its fullest GPU

    @property
    def overrun(self) -> Overrun | None:
        if self.failed is None:
            return None
        # It ran out, so it needed more than was free, whatever the last sample showed.
        needed_bytes = max(self.needed_bytes_at_least or 0, self.failed.free_bytes + 1)
        while_training = self.failed_phase in (None, Phase.SCORE, Phase.BACKWARD)
        return Overrun(max(0, needed_bytes - self.failed.peak_bytes), self.failed.micro_sequences, while_training)
