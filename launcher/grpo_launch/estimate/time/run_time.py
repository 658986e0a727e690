"""A whole run's time and cost, with what is measured in place of what is estimated."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from math import ceil

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.memory.placement import Placement
from grpo_launch.estimate.time import constants
from grpo_launch.estimate.time.step import generations_per_step, step_of
from grpo_launch.estimate.time.step_count import steps_left
from grpo_launch.facts import Facts

REWARD_PHASE = "reward"
_SECONDS_PER_HOUR = 3600


@dataclass(frozen=True)
class Range:
    low: float
    expected: float
    high: float

    def times(self, factor: float) -> "Range":
        return Range(self.low * factor, self.expected * factor, self.high * factor)

    def plus(self, amount: float) -> "Range":
        return Range(self.low + amount, self.expected + amount, self.high + amount)


@dataclass(frozen=True)
class RunTime:
    steps: int | None  # still to take. None: the data is not known
    gpu_count: int  # over all machines, with those of a server that the job waits for
    gpu_hour_price: float | None
    seconds_per_step: Range | None = None
    unknown_because: str | None = None  # why there are no seconds
    phases: Mapping[str, float] = field(default_factory=dict)  # expected seconds in a step
    mean_completion_tokens: int | None = None
    completion_is_assumed: bool = False
    counts_rewards: bool = False
    is_measured: bool = False

    @property
    def hours(self) -> Range | None:
        if self.seconds_per_step is None or self.steps is None:
            return None
        return self.seconds_per_step.times(self.steps / _SECONDS_PER_HOUR)

    @property
    def gpu_hours(self) -> Range | None:
        return self.hours.times(self.gpu_count) if self.hours and self.gpu_count else None

    @property
    def cost(self) -> Range | None:
        return self.gpu_hours.times(self.gpu_hour_price) if self.gpu_hours and self.gpu_hour_price else None


def run_time(job: Job, facts: Facts, placement: Placement, budget: Budget | None) -> RunTime:
    engine_gpus = job.engine.own_gpu_count if job.engine and not placement.shared_gpu else 0
    time = RunTime(
        steps_left(job, facts), 0 if job.settings.use_cpu else job.ranks + engine_gpus, job.launch.gpu_hour_price
    )
    if steps := facts.timings.steps:
        return replace(
            time,
            seconds_per_step=Range(min(steps.seconds), sum(steps.seconds) / len(steps.seconds), max(steps.seconds)),
            phases=steps.phases,
            mean_completion_tokens=steps.mean_completion_tokens,
            counts_rewards=True,
            is_measured=True,
        )
    if reason := why_unknown(job, placement, budget):
        return replace(time, unknown_because=reason)
    assert budget is not None
    return _with_rewards(_estimated(time, job, facts, placement, budget), job, facts)


def why_unknown(job: Job, placement: Placement, budget: Budget | None) -> str | None:
    if job.settings.use_cpu:
        return "a CPU's speed is not known"
    if budget is None:
        return "the model is not known"
    if placement.missing_gpus or not placement.trainer_gpus:
        return "GPUs are missing"
    if unknown := [gpu for gpu in placement.trainer_gpus + placement.engine_gpus if gpu.speed is None]:
        return f"the speed of {'a slice of ' * unknown[0].is_mig}{unknown[0].name} is not known"
    if job.engine and budget.engine is None:
        return "the vLLM server's GPUs are not known"
    if budget.engine and not budget.engine.kv_tokens:
        return "vLLM has no room to generate"
    return None


def _estimated(time: RunTime, job: Job, facts: Facts, placement: Placement, budget: Budget) -> RunTime:
    step = shortest = longest = step_of(job, facts, placement, budget)
    if is_assumed := job.launch.mean_completion_tokens is None:
        limit_tokens = budget.lengths.completion_tokens
        shortest = replace(step, mean_completion_tokens=ceil(limit_tokens * constants.SHORT_LENGTH_FRACTION))
        longest = replace(step, mean_completion_tokens=limit_tokens)
    low, high = shortest.seconds / constants.ERROR_FACTOR, longest.seconds * constants.ERROR_FACTOR
    return replace(
        time,
        seconds_per_step=Range(low, step.seconds, high),
        phases={phase.value: seconds for phase, seconds in step.seconds_by_phase.items()},
        mean_completion_tokens=step.mean_completion_tokens,
        completion_is_assumed=is_assumed,
    )


def _with_rewards(time: RunTime, job: Job, facts: Facts) -> RunTime:
    each_seconds = facts.timings.reward_seconds_per_completion
    if each_seconds is None or time.seconds_per_step is None:
        return time
    seconds = each_seconds * job.batch.sequences_per_rank * generations_per_step(job)  # the ranks score side by side
    return replace(
        time,
        seconds_per_step=time.seconds_per_step.plus(seconds),
        phases={**time.phases, REWARD_PHASE: seconds},
        counts_rewards=True,
    )
