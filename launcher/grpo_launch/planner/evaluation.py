"""One look at one job: its devices, its budget and its findings."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from grpo_launch.checks.kv_cache import KV_CACHE_TOO_SMALL
from grpo_launch.checks.memory import ENGINE_SHARE_NOT_FREE, ESTIMATED_MODEL, OUT_OF_MEMORY, RAN_OUT_OF_MEMORY
from grpo_launch.checks.registry import CheckContext, run_checks
from grpo_launch.checks.safety import why_unsafe
from grpo_launch.config.job import Job
from grpo_launch.config.script import Script
from grpo_launch.estimate.memory.budget import budget_for
from grpo_launch.estimate.memory.measured import had_as_little_room, trial_of
from grpo_launch.estimate.memory.placement import Placement
from grpo_launch.estimate.time.step import step_of
from grpo_launch.facts import Facts
from grpo_launch.facts.trial import Trial
from grpo_launch.findings import Change, Finding, Severity, Skipped
from grpo_launch.log import log
from grpo_launch.planner.devices import place

_SETTLED_BY_A_TRIAL = (ENGINE_SHARE_NOT_FREE, ESTIMATED_MODEL, KV_CACHE_TOO_SMALL, RAN_OUT_OF_MEMORY)

Identity = tuple[str, tuple[str, ...]]


def identity(finding: Finding) -> Identity:
    """What stays the same about a finding while the figures in its message change."""
    return finding.code, finding.keys[:1]


def describe_edits(changes: Iterable[Change]) -> str:
    return ", ".join(f"{key}: {str(value).lower()}" for change in changes for key, value in change.sets.items())


@dataclass(frozen=True)
class Evaluation:
    context: CheckContext
    findings: tuple[Finding, ...]
    skipped: tuple[Skipped, ...]

    @property
    def job(self) -> Job:
        return self.context.job

    @property
    def errors(self) -> frozenset[Identity]:
        return frozenset(identity(finding) for finding in self.findings if finding.severity is Severity.ERROR)

    @cached_property
    def step_seconds(self) -> float:
        context = self.context
        assert context.budget is not None
        return step_of(context.job, context.facts, context.placement, context.budget).seconds

    def has(self, finding: Finding) -> bool:
        return any(identity(other) == identity(finding) for other in self.findings)


@dataclass(frozen=True)
class Evaluator:
    facts: Facts
    ignored_codes: frozenset[str] = frozenset()
    locked_keys: frozenset[str] = frozenset()
    settled_codes: frozenset[str] = frozenset()
    ranks_were_chosen: bool = False
    only_safe: bool = True  # False while looking for a suggestion

    def evaluate(self, job: Job) -> Evaluation:
        placement = place(job, self.facts)
        budget = budget_for(job, self.facts, placement) if self.facts.model else None
        context = CheckContext(job, self.facts, placement, budget, self.ranks_were_chosen)
        outcomes = [*job.reading_findings, *run_checks(context)]
        findings: Iterable[Finding] = (
            each for each in outcomes if isinstance(each, Finding) and each.code not in self.settled_codes
        )
        if trial := trial_of(job, self.facts, placement):
            findings = _after_a_trial(findings, trial, placement)
        return Evaluation(
            context,
            findings=tuple(self._demoted(self._weighed(finding, job.script), job) for finding in findings),
            skipped=tuple(outcome for outcome in outcomes if isinstance(outcome, Skipped)),
        )

    def allows(self, change: Change, job: Job) -> bool:
        keys = [*change.sets, *change.removes]
        return self.locked_keys.union(job.script.assigns).isdisjoint([*keys, *(key.partition(".")[0] for key in keys)])

    def why_unsafe(self, before: Job, after: Job) -> str | None:
        return why_unsafe(before, after, self.facts.model) if self.only_safe else None

    def may_correct(self, change: Change, job: Job) -> bool:
        reason = self.why_unsafe(job, job.changed(change)) if self.allows(change, job) else "it cannot be changed here"
        if reason:
            log.debug("rejected %s (%s)", describe_edits([change]), reason)
        return not reason

    def stands_by(self, finding: Finding, job: Job) -> bool:
        return finding.code not in self.ignored_codes and not _override(finding, job.script)

    def _demoted(self, finding: Finding, job: Job) -> Finding:
        """A correction that is not known to be safe for this job is only a suggestion."""
        if not (finding.correction and (reason := self.why_unsafe(job, job.changed(finding.correction)))):
            return finding
        suggestion = finding.suggestion or finding.correction
        return replace(finding, correction=None, suggestion=suggestion, notes=(*finding.notes, reason))

    def _weighed(self, finding: Finding, script: Script) -> Finding:
        """A finding that the user overruled, or that rests on a guess, neither refuses nor corrects."""
        if finding.code in self.ignored_codes:
            remark = "overruled by --ignore"
        elif override := _override(finding, script):
            remark = f"this may not apply: {override}"
        else:
            return finding
        severity = Severity.WARNING if finding.severity is Severity.ERROR else finding.severity
        # A workaround is harmless where it is not needed, so only --ignore removes it.
        workaround = None if finding.code in self.ignored_codes else finding.workaround
        notes = (*finding.notes, remark)
        return replace(finding, severity=severity, notes=notes, correction=None, suggestion=None, workaround=workaround)


def _after_a_trial(findings: Iterable[Finding], trial: Trial, placement: Placement) -> Iterator[Finding]:
    has_run = not trial.ran_out and had_as_little_room(trial, placement)
    for finding in findings:
        if finding.rule is OUT_OF_MEMORY and not trial.limits:
            note = "a trial of this job ran out, so that is a lower bound" if trial.ran_out else "a trial measured it"
            yield replace(finding, is_measured=True, notes=(*finding.notes, note))
        elif not (has_run and finding.rule in _SETTLED_BY_A_TRIAL):
            yield finding


def _override(finding: Finding, script: Script) -> str | None:
    for dependency in finding.rule.depends_on:
        if dependency in script.overrides:
            return script.overrides[dependency]
    assigned = [key for key in finding.keys if key in script.assigns] if finding.rule.depends_on else []
    return f"the script sets {assigned[0]} itself" if assigned else None
