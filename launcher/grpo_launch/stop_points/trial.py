"""`--trial`: a real launch for two steps at full length. Only what it measures is kept, for later plans."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from grpo_launch import retry
from grpo_launch.checks.host import HOST_MEMORY
from grpo_launch.config.dotted import leaves
from grpo_launch.errors import InputError
from grpo_launch.estimate.memory.budget import budget_for
from grpo_launch.estimate.memory.measured import job_digest
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.estimate.time.run_time import run_time
from grpo_launch.facts import Facts
from grpo_launch.facts.timings import TimedSteps
from grpo_launch.facts.trial import GpuTrial, Trial
from grpo_launch.findings import Rule, Severity, gravest_first
from grpo_launch.planner.devices import default_ranks
from grpo_launch.planner.options import PlanOptions
from grpo_launch.planner.plan import Plan
from grpo_launch.protocol.environment import CHECK_REQUEST_NAME, TRIAL
from grpo_launch.protocol.trial import RankTrial, read_rank_trials
from grpo_launch.run.commands import invocation_for
from grpo_launch.run.commands.command import Invocation, Ports
from grpo_launch.run.console import Console
from grpo_launch.run.outcome import Report
from grpo_launch.run.record import Ending
from grpo_launch.run.trainer_check import needs_trainer_check
from grpo_launch.stop_points import StopPoint
from grpo_launch.system.trials import keep_trial

TRIAL_FAILED = Rule(
    "trial-failed",
    Severity.ERROR,
    cause="The job failed in a trial, for a reason that its log does not make plain.",
    fix="The trial's output is on standard error. The real run would fail in the same way.",
)


class TrialRun(StopPoint):
    uses_devices = tests_estimates = True
    retries = 5

    def __init__(self) -> None:
        self._trials: list[Trial] = []

    def starts(self, plan: Plan) -> bool:
        """A host that runs out of memory may take other people's work with it."""
        return super().starts(plan) and not any(each.blocks and each.rule is HOST_MEMORY for each in plan.findings)

    def invocation(self, plan: Plan, folder: Path, ports: Ports) -> Invocation:
        invocation = invocation_for(plan, folder, ports, TRIAL)
        # Only where the real run has one, or a trainer check could correct the trial alone.
        files = {name: text for name, text in invocation.files.items() if name != CHECK_REQUEST_NAME}
        return invocation if needs_trainer_check(plan) else replace(invocation, files=files)

    def after_attempt(self, plan: Plan, report: Report, console: Console) -> None:
        """The launcher and the trainer check each know the job in their own way, so each gets an entry."""
        ranks = read_rank_trials(report.folder) if report.record.ending is Ending.FINISHED else []
        if not (ranks or report.ran_out_of_memory) or report.record.ending is Ending.REFUSED:
            return
        observed = report.observed
        checked = observed.plan(plan.fix, plan.ignored_codes) if observed else None
        for each in filter(None, (plan, checked)):
            self._trials.append(_trial(each, checked or plan, report, ranks))
            try:
                keep_trial(self._trials[-1], plan.written, plan.facts.machine)
            except (OSError, RuntimeError) as error:
                console.say(f"warning: the trial could not be kept, so no later plan will rest on it: {error}")

    def plan_after(self, plan: Plan, report: Report) -> Plan:
        observed = report.observed
        if report.record.ending is not Ending.FINISHED:
            return _failed(replace(plan, facts=self._with_trials(plan.facts)), report)
        if not read_rank_trials(report.folder):
            help = f"Its output is above. --trial needs a script that trains a {plan.job.script.trainer.class_name}."
            raise InputError(f"{plan.job.script.target} ended before it took a step", help=help)
        plan = retry.plan_again(plan, self._with_trials(plan.facts))
        return replace(observed, facts=self._with_trials(observed.facts)).plan_after(plan) if observed else plan

    def _with_trials(self, facts: Facts) -> Facts:
        newest = {trial.job_digest: trial for trial in self._trials}
        return replace(facts, trials=tuple(reversed(newest.values())), overrun=None)


def _failed(plan: Plan, report: Report) -> Plan:
    """Its log goes with its folder, so no finding points into that."""
    causes = [
        replace(each, place=None) if each.place and each.place.source.startswith(str(report.folder)) else each
        for each in report.findings
    ]
    if not any(each.blocks for each in causes):
        causes.append(TRIAL_FAILED.found(f"the trial ended with status {report.exit_status}"))
    return replace(plan, findings=tuple(gravest_first([*causes, *plan.findings])))


def _trial(plan: Plan, best_known: Plan, report: Report, ranks: Sequence[RankTrial]) -> Trial:
    """The planned figures are those of `best_known`: the trainer check's plan, if there was one."""
    ranks_chosen = plan.written.stated_ranks or default_ranks(plan.written, plan.facts)
    written = plan.written.with_values({"launch.num_processes": ranks_chosen})
    old, new = dict(leaves(written.recipe)), dict(leaves(plan.job.recipe))
    job, facts = best_known.job, replace(best_known.facts, trials=(), overrun=None)
    budget = budget_for(job, facts, best_known.placement) if facts.model else None
    full_tokens = budget.lengths.completion_tokens if budget else None
    at_full_length = job.with_values({"launch.mean_completion_tokens": full_tokens})
    return Trial(
        job_digest=job_digest(plan.job, plan.facts),
        written_digest=job_digest(written, plan.facts),
        corrections={key: new.get(key) for key in {**new, **old} if new.get(key) != old.get(key)},
        gpus={
            role.value: _fullest_gpu(role, max(each.peak_bytes for each in budget.gpus if each.role is role), report)
            for role in GpuRole
            if budget and any(each.role is role for each in budget.gpus)
            if any(gpu.role == role for gpu in report.record.gpus)
        },
        steps=_timed_steps(ranks) if ranks else None,
        planned_phase_seconds=run_time(at_full_length, facts, best_known.placement, budget).phases,
        prompt_tokens=max(filter(None, (rank.prompt_tokens for rank in ranks)), default=None),
        overrun=None if ranks else retry.after_running_out(plan, report, PlanOptions(), None).overrun,
        limits=_limits(ranks, full_tokens),
    )


def _fullest_gpu(role: GpuRole, planned_bytes: int, report: Report) -> GpuTrial:
    gpus = [gpu for gpu in report.record.gpus if gpu.role == role]
    readings = [gpu.measured_peak_bytes or 0 for gpu in gpus]
    if role is GpuRole.TRAINER:  # a sample can miss a peak. Beside vLLM, torch also counts a pool that sleeps
        readings += [rank.torch_peak_reserved_bytes or 0 for rank in report.record.ranks]
    is_to_blame = (report.record.ending is Ending.SERVER_DIED) == (role is GpuRole.ENGINE)
    free_bytes = min(gpu.free_bytes for gpu in gpus)
    # With room to spare, torch keeps more than it needs. The job has also run on the GPU with the least.
    measured_bytes = min(max(readings), free_bytes) or None
    return GpuTrial(free_bytes, planned_bytes, measured_bytes, report.ran_out_of_memory and is_to_blame)


def _timed_steps(ranks: Sequence[RankTrial]) -> TimedSteps:
    """One generation's steps count as one mean step: they differ by design, not by chance."""
    steps = len(ranks[0].step_seconds)
    phases = {name: seconds / steps for name, seconds in ranks[0].phase_seconds.items() if seconds and name != "train"}
    shortest = min((rank.completion_tokens or 0 for rank in ranks), default=0)
    return TimedSteps((max(sum(rank.step_seconds) for rank in ranks) / steps,), phases, shortest or None)


def _limits(ranks: Sequence[RankTrial], full_tokens: int | None) -> tuple[str, ...]:
    limits = [limit for rank in ranks for limit in rank.limits]
    shortest = min((rank.completion_tokens or 0 for rank in ranks), default=None)
    if shortest is not None and shortest < (full_tokens or 1):
        seen = f"some of the trial's ended after {shortest:,} tokens" if shortest else "the trial's were not counted"
        limits.append(f"completions of full length fit, although {seen}")
    return tuple(dict.fromkeys(limits))
