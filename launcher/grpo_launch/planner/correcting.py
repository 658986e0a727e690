"""Correcting a job, one accepted change at a time. Every change is assessed again before it is accepted."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.host import HOST_MEMORY
from grpo_launch.checks.kv_cache import KV_CACHE_CRAWLS, KV_CACHE_TOO_SMALL, shorter_length
from grpo_launch.checks.memory import ENGINE_SHARE_NOT_FREE, OUT_OF_MEMORY, TIGHT_MEMORY
from grpo_launch.findings import Change, Finding, Premise, Severity
from grpo_launch.frozen import frozen
from grpo_launch.planner.assessment import Assessment, Assessor
from grpo_launch.planner.levers import engine_moves
from grpo_launch.planner.search import Changes, Search
from grpo_launch.planner.share import fit_engine, shorter_engine
from grpo_launch.planner.suggestions import describe_edits, what_would_work

SHORTAGES = (OUT_OF_MEMORY, ENGINE_SHARE_NOT_FREE, KV_CACHE_TOO_SMALL, HOST_MEMORY)
_MOST_STEPS = 200  # far above any recipe's keys; it only stops two corrections that undo each other


@frozen
class Step:
    before: Assessment
    changes: Changes
    after: Assessment


@frozen
class Corrector:
    assessor: Assessor
    takes_suggestions: bool

    def steps(self, assessment: Assessment) -> Iterator[Step]:
        for _ in range(_MOST_STEPS):
            step = self._direct(assessment) or self.make_fit(assessment) or self._tuned(assessment)
            step = step or (self._suggested(assessment) if self.takes_suggestions else None)
            if step is None:
                return
            yield step
            assessment = step.after

    def _direct(self, assessment: Assessment) -> Step | None:
        """A finding's own correction. Spelling goes first, as a key carried over can change every figure."""
        correctable = [(finding, finding.correction) for finding in assessment.findings if finding.correction]
        correctable.sort(key=lambda pair: (not pair[1].removes, pair[0].kind.estimated))
        for finding, correction in correctable:
            step = self._try(assessment, (correction,))
            if step and not step.after.has(finding):
                return step
        return None

    def make_fit(self, assessment: Assessment) -> Step | None:
        if not self._is_short(assessment) or assessment.situation.placement.missing_gpus:
            return None
        for changes in self._remedies(assessment):
            step = self._try(assessment, changes)
            if step and not self._is_short(step.after) and step.after.errors <= assessment.errors:
                return step
        return None

    def _is_short(self, assessment: Assessment) -> bool:
        """An overflow that rests on assumed prompts is too unsure to refuse a run, but not to correct it.

        A script's own prompts are the exception: the trainer's door will measure them.
        """
        if Premise.DATA in assessment.job.script.doubts:
            return bool(shortages(assessment))
        overflows = (finding for finding in assessment.findings if finding.kind is OUT_OF_MEMORY)
        return bool(shortages(assessment)) or any(self.assessor.stands_by(each, assessment.job) for each in overflows)

    def _remedies(self, assessment: Assessment) -> Iterator[Changes]:
        yield from self._remedies_in_place(assessment)
        for move in engine_moves(assessment.situation):
            step = self._try(assessment, (move,))
            if step and not step.after.situation.placement.missing_gpus:
                yield from ((move, *changes) for changes in self._remedies_in_place(step.after))

    def _remedies_in_place(self, assessment: Assessment) -> Iterator[Changes]:
        """A shorter engine costs nothing, so the search counts on one. It is taken only where it is needed."""
        situation = assessment.situation
        shorter = shorter_length(situation)
        if not shorter and any(finding.kind is KV_CACHE_TOO_SMALL for finding in shortages(assessment)):
            shorter = shorter_engine(situation)
        if not (shorter and self.assessor.allows(shorter, situation.job)):
            yield from Search(self.assessor, situation).remedies()
            return
        for changes in Search(self.assessor, self.assessor.assess(situation.job.changed(shorter)).situation).remedies():
            yield changes
            yield (shorter, *changes)

    def _tuned(self, assessment: Assessment) -> Step | None:
        """A share that the user left unset is ours to choose well, even where the default would run."""
        job, budget = assessment.job, assessment.situation.budget
        risks = [finding for finding in assessment.findings if finding.kind in (KV_CACHE_CRAWLS, TIGHT_MEMORY)]
        if not (risks and budget and job.engine) or job.written(job.engine.share_key) is not None:
            return None
        if assessment.errors or not all(self.assessor.stands_by(finding, job) for finding in risks):
            return None
        fitted = fit_engine(assessment.situation, job, budget.engine_sequences, lambda _: True)
        step = self._try(assessment, fitted.changes) if fitted else None
        return step if step and len(step.after.findings) < len(assessment.findings) and not step.after.errors else None

    def _suggested(self, assessment: Assessment) -> Step | None:
        for finding in with_advice(self.assessor, assessment):
            if finding.severity is Severity.ERROR and finding.suggestion:
                change = replace(finding.suggestion, reason=f"{finding.suggestion.reason}; this changes the experiment")
                step = self._try(assessment, (change,))
                if step and (finding.kind in SHORTAGES or not step.after.has(finding)):
                    return step
        return None

    def _try(self, assessment: Assessment, changes: tuple[Change, ...]) -> Step | None:
        if not all(self.assessor.allows(change, assessment.job) for change in changes):
            return None
        job = assessment.job.changed(*changes)
        return None if job.recipe == assessment.job.recipe else Step(assessment, changes, self.assessor.assess(job))


def shortages(assessment: Assessment) -> list[Finding]:
    return [
        finding for finding in assessment.findings if finding.kind in SHORTAGES and finding.severity is Severity.ERROR
    ]


def with_advice(assessor: Assessor, assessment: Assessment) -> list[Finding]:
    """The findings, with each lack of memory saying what would work."""
    short = shortages(assessment)
    if not short or assessment.situation.placement.missing_gpus:
        return list(assessment.findings)
    if step := Corrector(assessor, takes_suggestions=False).make_fit(assessment):  # left untaken by `--fix none`
        advice, suggestion = f"It would fit with {describe_edits(step.changes)}.", None
    else:
        advice, suggestion = what_would_work(assessor, assessment.situation)
    return [
        replace(each, help=advice, suggestion=suggestion) if each in short else each for each in assessment.findings
    ]
