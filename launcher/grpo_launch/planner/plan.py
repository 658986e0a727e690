"""The planner's answer."""

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, Literal

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.memory.measured import trial_of
from grpo_launch.estimate.memory.placement import Placement
from grpo_launch.estimate.time.run_time import RunTime, run_time
from grpo_launch.facts import Facts
from grpo_launch.facts.trial import Trial
from grpo_launch.findings import Finding, Skipped, Workaround
from grpo_launch.planner.basis import (
    Assumption,
    Basis,
    assumptions_about_the_job,
    limits_of_a_rehearsal,
    limits_of_a_trial,
    overruled_errors,
)

Fix = Literal["none", "safe", "all"]


class Verdict(str, Enum):
    READY = "ready"
    CORRECTED = "corrected"
    REFUSED = "refused"
    INVALID = "invalid"


@dataclass(frozen=True)
class Correction:
    key: str  # dotted
    before: Any  # None: it was unset
    after: Any  # None: it is dropped
    reason: str


@dataclass(frozen=True)
class Plan:
    written: Job
    job: Job  # the one that runs
    facts: Facts
    placement: Placement
    budget: Budget | None
    findings: tuple[Finding, ...]
    corrections: tuple[Correction, ...]
    skipped: tuple[Skipped, ...]
    fix: Fix
    ignored_codes: frozenset[str]

    @property
    def verdict(self) -> Verdict:
        if any(finding.blocks for finding in self.findings):
            return Verdict.REFUSED
        return Verdict.CORRECTED if self.corrections else Verdict.READY

    @property
    def is_refused_for_certain(self) -> bool:
        """By more than the estimate of its memory."""
        return any(finding.blocks and not finding.rule.estimated for finding in self.findings)

    @cached_property
    def trial(self) -> Trial | None:
        """Of the job that runs."""
        return trial_of(self.job, self.facts, self.placement)

    @property
    def assumptions(self) -> tuple[Assumption, ...]:
        if self.trial and not self.trial.ran_out:  # which also ran with whatever was overruled
            return tuple(limits_of_a_trial(self.trial))
        return (
            *limits_of_a_rehearsal(self.facts),
            *assumptions_about_the_job(self.job, self.facts, self.budget),
            *overruled_errors(self.findings, self.ignored_codes),
        )

    @property
    def basis(self) -> Basis:
        if self.assumptions:
            return Basis.ASSUMED
        if self.trial:
            return Basis.MEASURED
        return Basis.REHEARSED if self.facts.rehearsal else Basis.ESTIMATED

    @cached_property
    def time(self) -> RunTime:
        facts = self.facts
        if self.trial and not self.trial.limits:
            facts = replace(facts, timings=replace(facts.timings, steps=self.trial.steps))
        return run_time(self.job, facts, self.placement, self.budget)

    @property
    def workarounds(self) -> tuple[Workaround, ...]:
        return tuple(finding.workaround for finding in self.findings if finding.workaround and not finding.fixed_by)
