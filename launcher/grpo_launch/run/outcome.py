"""How an attempt has ended."""

from dataclasses import dataclass
from pathlib import Path

from grpo_launch.findings import Finding
from grpo_launch.run.record import Ending


@dataclass(frozen=True)
class Outcome:
    ending: Ending
    exit_status: int
    findings: tuple[Finding, ...] = ()
    failed_log: Path | None = None  # where the cause should be
