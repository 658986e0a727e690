"""How an attempt has ended."""

from dataclasses import dataclass
from pathlib import Path

from grpo_launch.checks.memory import OUT_OF_MEMORY
from grpo_launch.findings import Finding, Severity
from grpo_launch.run.record import Ending, Record
from grpo_launch.run.trainer_check import CheckReport, Observed


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    exit_status: int
    findings: tuple[Finding, ...] = ()
    failed_log: Path | None = None  # where the cause should be


@dataclass(frozen=True)
class Report:
    """What an attempt returns, wherever it stops."""

    folder: Path
    exit_status: int
    record: Record
    findings: tuple[Finding, ...]  # the cause of a failure first
    check: CheckReport | None  # None if no rank came to the trainer check

    @property
    def observed(self) -> Observed | None:
        return self.check.observed if self.check else None

    @property
    def ran_out_of_memory(self) -> bool:
        errors = [finding.code for finding in self.findings if finding.severity is Severity.ERROR]
        return errors[:1] == [OUT_OF_MEMORY.code]
