"""Correcting a job, one accepted change at a time."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.memory import TIGHT_MEMORY
from grpo_launch.findings import Finding, Severity
from grpo_launch.log import log
from grpo_launch.planner.evaluation import Evaluation, describe_edits
from grpo_launch.planner.faster import with_faster_setting
from grpo_launch.planner.fixing import MOST_STEPS, SHORTAGES, Fixer, Step, shortages
from grpo_launch.planner.suggestions import what_would_work
from grpo_launch.planner.trials import TOO_CLOSE, as_tried, is_too_close_to_call
from grpo_launch.planner.tuning import tuned_engine, widened_server


def correcting_steps(fixer: Fixer, evaluation: Evaluation, *, takes_suggestions: bool) -> Iterator[Step]:
    was_tight = fixer.has(TIGHT_MEMORY, evaluation)  # by the user's own values, which is only a warning
    for _ in range(MOST_STEPS):
        step = as_tried(fixer, evaluation) or fixer.direct(evaluation) or widened_server(fixer, evaluation)
        step = step or fixer.make_fit(evaluation) or tuned_engine(fixer, evaluation)
        if step is None and not was_tight and fixer.has(TIGHT_MEMORY, evaluation):
            step = fixer.free_the_margin(evaluation)
        step = step or (_suggested(fixer, evaluation) if takes_suggestions else None)
        if step is None:
            return
        for change in step.changes:
            log.debug("accepted %s (%s)", describe_edits([change]) or f"dropping {change.removes}", change.reason)
        yield step
        evaluation = step.after


def _suggested(fixer: Fixer, evaluation: Evaluation) -> Step | None:
    for finding in with_advice(fixer, evaluation):
        if finding.severity is Severity.ERROR and finding.suggestion:
            change = replace(finding.suggestion, reason=f"{finding.suggestion.reason}; this changes the experiment")
            step = fixer.attempt(evaluation, (change,), is_suggested=True)
            if step and (finding.rule in SHORTAGES or not step.after.has(finding)):
                return step
    return None


def with_advice(fixer: Fixer, evaluation: Evaluation) -> list[Finding]:
    """The findings, with each lack of memory saying what would work, or else with what would be faster."""
    short = shortages(evaluation)
    if not short or evaluation.context.placement.missing_gpus:
        return with_faster_setting(fixer.evaluator, evaluation)
    if step := fixer.make_fit(evaluation):  # left untaken by `--fix none`
        advice, suggestion = f"It would fit with {describe_edits(step.changes)}.", None
    else:
        advice, suggestion = what_would_work(fixer.evaluator, evaluation)
    if is_too_close_to_call(short, evaluation):
        advice = f"{TOO_CLOSE} {advice}"
    return [
        replace(each, help=advice, suggestion=suggestion) if each in short else each for each in evaluation.findings
    ]
