"""What trials mean for a plan: a correction that is known to run, and the refusals that one could settle."""

from grpo_launch.checks.memory import OUT_OF_MEMORY, RAN_OUT_OF_MEMORY
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import GpuBudget
from grpo_launch.estimate.memory.measured import job_digest
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.facts import Facts
from grpo_launch.facts.trial import Trial
from grpo_launch.findings import Change, Finding
from grpo_launch.planner.evaluation import Evaluation
from grpo_launch.planner.fixing import SHORTAGES, Fixer, Step, shortages

TOO_CLOSE = "This is too close to call: `--trial`, on the GPUs themselves, measures it in minutes."
# The furthest that the trainer's formulas have been over a trace of the real trainer (`make accuracy`).
_MOST_OVERESTIMATED = 1.29


def as_tried(fixer: Fixer, evaluation: Evaluation) -> Step | None:
    """Where memory is short, the corrections with which a trial ran come before any that rest on the estimate."""
    facts = evaluation.context.facts
    short_codes = {rule.code for rule in (*SHORTAGES, RAN_OUT_OF_MEMORY)}
    if short_codes.isdisjoint(code for code, _ in evaluation.errors):
        return None
    for trial in facts.trials:
        if not trial.ran_out and (change := _change_towards(trial, evaluation.job, facts)):
            step = fixer.attempt(evaluation, (change,))
            if step and not shortages(step.after) and step.after.errors <= evaluation.errors:
                return step
    return None


def _change_towards(trial: Trial, job: Job, facts: Facts) -> Change | None:
    def change(keys: list[str]) -> Change:
        return Change.to({key: trial.corrections[key] for key in keys}, "with which a trial ran")

    def arrives(keys: list[str]) -> bool:
        return job_digest(job.changed(change(keys)), facts) == trial.job_digest

    keys = list(trial.corrections)
    if not arrives(keys):
        return None
    return change([key for key in keys if not arrives([other for other in keys if other != key])])


def is_too_close_to_call(short: list[Finding], evaluation: Evaluation) -> bool:
    """Whether every GPU would have room if the trainer's part were overestimated as far as it has ever been."""
    budget, has_run_out = evaluation.context.budget, evaluation.context.facts.overrun is not None
    if not budget or has_run_out or any(finding.rule is not OUT_OF_MEMORY or finding.is_measured for finding in short):
        return False
    return all(-gpus.spare_bytes <= _estimated_bytes(gpus) * (1 - 1 / _MOST_OVERESTIMATED) for gpus in budget.gpus)


def _estimated_bytes(gpus: GpuBudget) -> int:
    """vLLM measures its way to its share."""
    usage = {} if gpus.role is GpuRole.ENGINE else gpus.phases[gpus.peak_phase]
    return sum(size for name, size in usage.items() if not name.startswith(("engine_", "kv_cache")))
