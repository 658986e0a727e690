"""The questions that follow a plan: how long, how large, on how few GPUs, and how soon."""

from bisect import bisect_left
from collections.abc import Iterable
from dataclasses import dataclass

from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import budget_for
from grpo_launch.estimate.memory.lengths import context_tokens, rounded_length
from grpo_launch.facts.machine import Gpu
from grpo_launch.planner.comparison import Alternative, alternatives
from grpo_launch.planner.gpu_count import GpusNeeded, batch_is_valid, fewest_of_each
from grpo_launch.planner.plan import Plan

_LONGEST_CONSIDERED_TOKENS = 2**20
_LARGEST_CONSIDERED_MICRO_BATCH = 4096


@dataclass(frozen=True)
class Fit:
    plan: Plan
    # With every other setting as in the plan, and the margin kept. None: not even the smallest fits.
    longest_completion_tokens: int | None
    largest_micro_batch: int | None
    # With safe corrections, but no offload that the recipe does not already have. None: more than were considered.
    fewest_gpus: dict[str, GpusNeeded | None]
    alternatives: dict[str, Alternative | None]  # likewise, but with the plan's batch


def fit(plan: Plan, gpu_models: Iterable[Gpu]) -> Fit:
    gpus = list(gpu_models)
    fewest_gpus = fewest_of_each(plan.written, plan.facts, gpus)
    return Fit(
        plan,
        longest_completion_tokens=longest_completion(plan),
        largest_micro_batch=largest_micro_batch(plan),
        fewest_gpus=fewest_gpus,
        alternatives=alternatives(plan, gpus, fewest_gpus),
    )


def longest_completion(plan: Plan) -> int | None:
    job, model = plan.job, plan.facts.model
    assert plan.budget is not None
    assert model is not None
    prompt_tokens = plan.budget.lengths.prompt_tokens

    def lengthened(tokens: int) -> Job:
        sets = {"max_completion_length": tokens}
        if job.engine and job.engine.length_key and job.engine.arguments.max_model_len:
            sets[job.engine.length_key] = rounded_length(prompt_tokens + tokens, job, model)
        return job.with_values(sets)

    lengths = range(1, (context_tokens(job, model) or _LONGEST_CONSIDERED_TOKENS) - prompt_tokens + 1)
    return bisect_left(lengths, True, key=lambda tokens: not _fits(plan, lengthened(tokens))) or None


def largest_micro_batch(plan: Plan) -> int | None:
    """Only that key changes, so the answer can be written into the recipe as it is."""

    def enlarged(size: int) -> Job:
        return plan.job.with_values({"per_device_train_batch_size": size})

    sizes = range(1, _LARGEST_CONSIDERED_MICRO_BATCH + 1)
    fitting = sizes[: bisect_left(sizes, True, key=lambda size: not _fits(plan, enlarged(size)))]
    return next(
        (
            size
            for size in reversed(fitting)
            if batch_is_valid(CheckContext(enlarged(size), plan.facts, plan.placement))
        ),
        None,
    )


def _fits(plan: Plan, job: Job) -> bool:
    budget = budget_for(job, plan.facts, plan.placement)
    return bool(budget.gpus) and budget.works
