"""Safe changes to a job. Each is assessed again before it is accepted."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from grpo_launch.checks.host import HOST_MEMORY
from grpo_launch.checks.kv_cache import KV_CACHE_TOO_SMALL, shorter_length
from grpo_launch.checks.memory import ENGINE_SHARE_NOT_FREE, OUT_OF_MEMORY
from grpo_launch.findings import Finding, Premise, Severity
from grpo_launch.frozen import frozen
from grpo_launch.planner.assessment import Assessment, Assessor, identity
from grpo_launch.planner.levers import engine_moves
from grpo_launch.planner.search import Changes, Search
from grpo_launch.recipe.job import Job

SHORTAGES = (OUT_OF_MEMORY, ENGINE_SHARE_NOT_FREE, KV_CACHE_TOO_SMALL, HOST_MEMORY)
MOST_STEPS = 200  # far above any recipe's keys; it only stops two corrections that undo each other

Remedies = Callable[[Search], Iterator[Changes]]


@frozen
class Step:
    before: Assessment
    changes: Changes
    after: Assessment


@frozen
class Mender:
    assessor: Assessor

    def direct(self, assessment: Assessment) -> Step | None:
        """A finding's own correction. Spelling goes first, as a key carried over can change every figure."""
        correctable = [(finding, finding.correction) for finding in assessment.findings if finding.correction]
        correctable.sort(key=lambda pair: (not pair[1].removes, pair[0].kind.estimated))
        for finding, correction in correctable:
            step = self.attempt(assessment, (correction,))
            if step and not step.after.has(finding):
                return step
        return None

    def make_fit(self, assessment: Assessment) -> Step | None:
        """The remedy that trains fastest, if memory is short."""
        return self._first_accepted(assessment, Search.remedies) if self._is_short(assessment) else None

    def free_the_margin(self, assessment: Assessment) -> Step | None:
        """For a job that runs as it is, so that neither offload nor a move of its server is worth it."""
        step = self._first_accepted(assessment, Search.remedies)
        changed = {key for change in step.changes for key in change.sets} if step else set()
        return step if changed.isdisjoint(("launch.offload", "vllm_mode")) else None

    def unproven_fit(self, assessment: Assessment) -> Step | None:
        """The remedy that would be chosen if every kind of correction were known to be safe for this job."""
        return Mender(replace(self.assessor, only_safe=False)).make_fit(assessment)

    def could_fit(self, job: Job) -> Assessment | None:
        """The job, corrected to keep its margin without new offload. Not the best way to, but quick to find."""
        assessment = self.assessor.assess(job)
        for _ in range(MOST_STEPS):
            if (step := self.direct(assessment)) is None:
                break
            assessment = step.after
        situation = assessment.situation
        if situation.budget and situation.budget.works and not situation.placement.missing_gpus:
            return None if shortages(assessment) else assessment
        step = self._first_accepted(assessment, Search.frugal_remedies)
        return step.after if step else None

    def attempt(self, assessment: Assessment, changes: Changes, *, is_suggested: bool = False) -> Step | None:
        """Every change to a job comes through here."""
        if not all(self.assessor.allows(change, assessment.job) for change in changes):
            return None
        job = assessment.job.changed(*changes)
        if job.recipe == assessment.job.recipe or (not is_suggested and self.assessor.why_unsafe(assessment.job, job)):
            return None
        return Step(assessment, changes, self.assessor.assess(job))

    def _first_accepted(self, assessment: Assessment, remedies: Remedies) -> Step | None:
        if assessment.situation.placement.missing_gpus:
            return None
        for changes in self._candidates(assessment, remedies):
            step = self._attempt_with_consequences(assessment, changes)
            if step and not self._is_short(step.after) and step.after.errors <= assessment.errors:
                return step
        return None

    def _attempt_with_consequences(self, assessment: Assessment, changes: Changes) -> Step | None:
        """A change may raise an error that has a correction of its own, as checkpointing does with LoRA under DDP."""
        if (step := self.attempt(assessment, changes)) is None:
            return None
        raised = step.after.errors - assessment.errors
        findings = (each for each in step.after.findings if identity(each) in raised and each.kind not in SHORTAGES)
        mends = tuple(each.correction for each in findings if each.correction)
        return self.attempt(assessment, changes + mends) if mends else step

    def _is_short(self, assessment: Assessment) -> bool:
        """An overflow that rests on assumed prompts is too unsure to refuse a run, but not to correct it.

        A script's own prompts are the exception: the trainer's door will measure them.
        """
        if Premise.DATA in assessment.job.script.doubts:
            return bool(shortages(assessment))
        overflows = (finding for finding in assessment.findings if finding.kind is OUT_OF_MEMORY)
        return bool(shortages(assessment)) or any(self.assessor.stands_by(each, assessment.job) for each in overflows)

    def _candidates(self, assessment: Assessment, remedies: Remedies) -> Iterator[Changes]:
        yield from self._candidates_in_place(assessment, remedies)
        for move in engine_moves(assessment.situation):
            step = self._attempt_with_consequences(assessment, (move,))
            if step and not step.after.situation.placement.missing_gpus:
                yield from ((*step.changes, *changes) for changes in self._candidates_in_place(step.after, remedies))

    def _candidates_in_place(self, assessment: Assessment, remedies: Remedies) -> Iterator[Changes]:
        """A shorter engine costs nothing, so the search counts on one. It is taken only where it is needed."""
        situation = assessment.situation
        shorter = shorter_length(situation)
        if not (shorter and self.assessor.allows(shorter, situation.job)):
            yield from remedies(Search(self.assessor, situation))
            return
        for changes in remedies(Search(self.assessor, self.assessor.assess(situation.job.changed(shorter)).situation)):
            yield changes
            yield (shorter, *changes)


def shortages(assessment: Assessment) -> list[Finding]:
    return [
        finding for finding in assessment.findings if finding.kind in SHORTAGES and finding.severity is Severity.ERROR
    ]
