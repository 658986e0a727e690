"""What the script's process reported, as facts for the planner."""

import re
from dataclasses import replace
from pathlib import Path

from grpo_launch.errors import InputError
from grpo_launch.estimate.memory.counted import resting_usage, sequences_at_once
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.trainer_cache import remembered_trainer_memory
from grpo_launch.facts.rehearsal import Counted, CountedMemory, Rehearsal
from grpo_launch.findings import Dependency, Skipped
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol import rehearsal as protocol
from grpo_launch.protocol.rehearsal import EARLY_EXIT, THE_REST, TIMED_OUT_NAME, Outcome, read_report
from grpo_launch.rehearsal.findings import SCRIPT_FAILED, finding_of, foreseen_in, hang_of, skipped_of, where_it_was
from grpo_launch.run.outcome import Report

_PHASES = {
    Phase.SCORE: (protocol.Phase.SCORE, protocol.Phase.EVALUATE),
    Phase.BACKWARD: (protocol.Phase.BACKWARD,),
    Phase.OPTIMIZER_STEP: (protocol.Phase.OPTIMIZER_STEP,),
}
_USERS_FRAME = re.compile(r'^  File "(?![^"]*(?:/lib/python|/grpo_launch/|<))([^"]+)", line (\d+)', re.MULTILINE)


def read_result(attempt: Report, rehearsed: Plan, timeout_seconds: float) -> tuple[Rehearsal, float | None]:
    """And the rewards' seconds for one completion."""
    try:
        report = read_report(attempt.folder)
    except OSError:
        raise InputError("the rehearsal did not start", help="The script's output is above.") from None
    findings, not_rehearsed = list(map(finding_of, report.problems)), list(map(skipped_of, report.limits))
    findings += [each for limit in report.limits for each in foreseen_in(limit, rehearsed.findings)]
    stacks = attempt.folder / TIMED_OUT_NAME
    if stacks.read_text(errors="replace"):
        reason = f"the limit of {timeout_seconds:,.0f} s was reached {where_it_was(report)}"
        not_rehearsed.append(Skipped(THE_REST, f"{reason}; launch.rehearsal_timeout raises it"))
        call_seconds = stacks.stat().st_mtime - report.entered_at
        if report.function and call_seconds > timeout_seconds / 2:
            findings.append(hang_of(report, call_seconds, _innermost_line(stacks)))
    elif attempt.check and rehearsed.is_refused_for_certain:
        not_rehearsed = [Skipped(THE_REST, "the trainer check refused the run")]
    elif report.outcome is Outcome.RUNNING:
        not_rehearsed.append(Skipped(THE_REST, f"it died {where_it_was(report)}, with status {attempt.exit_status}"))
    elif attempt.exit_status and report.limits == [EARLY_EXIT]:  # with another limit, that may be why it gave up
        message = f"the script exited with status {attempt.exit_status:d} before it called train()"
        findings.append(SCRIPT_FAILED.found(message, help="Its output is above. Check the arguments that it is given."))
    rehearsal = Rehearsal(
        is_complete=report.outcome is Outcome.FINISHED,
        steps=report.steps_done,
        has_evaluated=report.has_evaluated,
        prompt_tokens=report.prompt_tokens,
        scores=tuple(report.scores),
        findings=tuple(findings),
        not_rehearsed=tuple(not_rehearsed),
        memory=_counted_memory(report, rehearsed),
        cpu_seconds=report.cpu_seconds,
        peak_resident_bytes=report.peak_resident_bytes,
    )
    return rehearsal, report.reward_seconds_per_completion


def _counted_memory(report: protocol.Report, plan: Plan) -> CountedMemory | None:
    if not (report.peak_bytes and plan.budget) or plan.job.settings.use_cpu:  # the count is of a GPU's allocations
        return None
    trainer, lengths, facts = plan.budget.trainer, plan.budget.lengths, plan.facts
    if facts.model and report.prompt_tokens and (lengths.prompt_is_assumed or not facts.text.longest_prompt_tokens):
        counted = replace(lengths, prompt_tokens=report.prompt_tokens)
        trainer = remembered_trainer_memory(
            plan.job, facts.model, facts.reward_models, counted, plan.placement.sdpa_kernels
        )
    peaks = {
        phase.value: Counted(counted_bytes, sum(trainer.phases[phase].values()), sequences_at_once(plan.job, phase))
        for phase, parts in _PHASES.items()
        if (counted_bytes := max(report.peak_bytes.get(part, 0) for part in parts))
    }
    count = CountedMemory(Counted(report.resting_bytes, sum(resting_usage(trainer).values())), peaks)
    return CountedMemory(count.resting, peaks, _unseen_by_the_formulas(plan, count))


def _unseen_by_the_formulas(plan: Plan, count: CountedMemory) -> str | None:
    if plan.facts.text.has_images and not plan.facts.text.heaviest_rows:
        return "images that could not be measured"
    if any(model and model.estimate_reason for model in (plan.facts.model, *plan.facts.reward_models)):
        return "an architecture that the formulas only estimate"
    # Where they agree, the script has done nothing to its model, and the formulas say more about the parts.
    script = plan.job.script
    is_changed = (script.builds_its_model and count.differs) or Dependency.LORA in script.overrides
    if is_changed:
        return "a model that the script builds itself"
    return "tensors that the formulas miss" if count.exceeds_the_formulas else None


def _innermost_line(stacks: Path) -> protocol.Place | None:
    frame = _USERS_FRAME.search(stacks.read_text(errors="replace"))
    return protocol.Place.at(frame[1], int(frame[2])) if frame else None
