"""What a rehearsal saw."""

from collections.abc import Mapping
from dataclasses import dataclass

from grpo_launch.findings import Finding, Skipped
from grpo_launch.protocol.rehearsal import Score

NOTABLE_DIFFERENCE = 0.05  # between the count and the formulas
NOTABLE_EXCESS = 0.02  # of the count: more than the formulas are known to be under


@dataclass(frozen=True)
class Counted:
    """One rank's live tensors, as they were counted, and as the formulas have them for the same job."""

    counted_bytes: int
    formula_bytes: int
    sequences: int = 1  # in the model at once

    @property
    def excess_bytes(self) -> int:
        return self.counted_bytes - self.formula_bytes


@dataclass(frozen=True)
class CountedMemory:
    resting: Counted  # between two steps
    peaks: Mapping[str, Counted]  # by phase
    replaces_formulas_for: str | None = None  # what the formulas cannot see; None where they stand

    @property
    def peak(self) -> Counted:
        peaks = self.peaks.values()
        return Counted(max(each.counted_bytes for each in peaks), max(each.formula_bytes for each in peaks))

    @property
    def differs(self) -> bool:
        return abs(self.peak.counted_bytes / self.peak.formula_bytes - 1) > NOTABLE_DIFFERENCE

    @property
    def exceeds_the_formulas(self) -> bool:
        return self.peak.excess_bytes > NOTABLE_EXCESS * self.peak.formula_bytes


@dataclass(frozen=True)
class Rehearsal:
    is_complete: bool = False  # it came to the end of its steps
    steps: int = 0
    has_evaluated: bool = False
    prompt_tokens: int = 0  # the longest that it scored
    scores: tuple[Score, ...] = ()
    findings: tuple[Finding, ...] = ()
    not_rehearsed: tuple[Skipped, ...] = ()
    memory: CountedMemory | None = None
    cpu_seconds: float = 0.0
    peak_resident_bytes: int = 0

    @property
    def count_in_use(self) -> CountedMemory | None:
        return self.memory if self.memory and self.memory.replaces_formulas_for else None
