"""Correcting a job, one accepted change at a time."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.kv_cache import KV_CACHE_CRAWLS
from grpo_launch.checks.memory import TIGHT_MEMORY
from grpo_launch.findings import Finding, Severity
from grpo_launch.planner.assessment import Assessment
from grpo_launch.planner.mending import MOST_STEPS, SHORTAGES, Mender, Step, shortages
from grpo_launch.planner.share import fit_engine
from grpo_launch.planner.suggestions import describe_edits, what_would_work


def correcting_steps(mender: Mender, assessment: Assessment, *, takes_suggestions: bool) -> Iterator[Step]:
    was_tight = _is_tight(mender, assessment)  # a margin that the user's own values leave too small is only a warning
    for _ in range(MOST_STEPS):
        step = mender.direct(assessment) or mender.make_fit(assessment) or _tuned(mender, assessment)
        if step is None and not was_tight and _is_tight(mender, assessment):
            step = mender.free_the_margin(assessment)
        step = step or (_suggested(mender, assessment) if takes_suggestions else None)
        if step is None:
            return
        yield step
        assessment = step.after


def _is_tight(mender: Mender, assessment: Assessment) -> bool:
    tight = (finding for finding in assessment.findings if finding.kind is TIGHT_MEMORY)
    return any(mender.assessor.stands_by(finding, assessment.job) for finding in tight)


def _tuned(mender: Mender, assessment: Assessment) -> Step | None:
    """A share that the user left unset is ours to choose well, even where the default would run."""
    job, budget = assessment.job, assessment.situation.budget
    risks = [finding for finding in assessment.findings if finding.kind in (KV_CACHE_CRAWLS, TIGHT_MEMORY)]
    if not (risks and budget and job.engine) or job.written(job.engine.share_key) is not None:
        return None
    if assessment.errors or not all(mender.assessor.stands_by(finding, job) for finding in risks):
        return None
    fitted = fit_engine(assessment.situation, job, budget.engine_sequences, lambda _: True)
    step = mender.attempt(assessment, fitted.changes) if fitted else None
    return step if step and len(step.after.findings) < len(assessment.findings) and not step.after.errors else None


def _suggested(mender: Mender, assessment: Assessment) -> Step | None:
    for finding in with_advice(mender, assessment):
        if finding.severity is Severity.ERROR and finding.suggestion:
            change = replace(finding.suggestion, reason=f"{finding.suggestion.reason}; this changes the experiment")
            step = mender.attempt(assessment, (change,), is_suggested=True)
            if step and (finding.kind in SHORTAGES or not step.after.has(finding)):
                return step
    return None


def with_advice(mender: Mender, assessment: Assessment) -> list[Finding]:
    """The findings, with each lack of memory saying what would work."""
    short = shortages(assessment)
    if not short or assessment.situation.placement.missing_gpus:
        return list(assessment.findings)
    if step := mender.make_fit(assessment):  # left untaken by `--fix none`
        advice, suggestion = f"It would fit with {describe_edits(step.changes)}.", None
    else:
        advice, suggestion = what_would_work(mender.assessor, assessment)
    return [
        replace(each, help=advice, suggestion=suggestion) if each in short else each for each in assessment.findings
    ]
