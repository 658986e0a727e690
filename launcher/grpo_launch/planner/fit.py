"""The questions that follow a plan: how long, how large, and on how few GPUs."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from grpo_launch.checks.batch import generation_batch, whole_groups
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.budget import budget_for
from grpo_launch.estimate.memory.lengths import context_tokens, rounded_length
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.findings import Change
from grpo_launch.planner.devices import default_ranks
from grpo_launch.planner.evaluation import Evaluator
from grpo_launch.planner.fixing import Fixer
from grpo_launch.planner.plan import Plan

_GPU_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128, 256)
_CLEARLY_LARGER = 1.1
_LONGEST_CONSIDERED_TOKENS = 2**20
_LARGEST_CONSIDERED_MICRO_BATCH = 4096


@dataclass(frozen=True)
class GpusNeeded:
    count: int
    strategy: Strategy


@dataclass(frozen=True)
class Fit:
    plan: Plan
    # With every other setting as in the plan, and the margin kept. None: not even the smallest fits.
    longest_completion_tokens: int | None
    largest_micro_batch: int | None
    # With safe corrections, but no offload that the recipe does not already have. None: more than were considered.
    fewest_gpus: dict[str, GpusNeeded | None]


def fit(plan: Plan, gpu_models: Iterable[Gpu]) -> Fit:
    return Fit(
        plan,
        longest_completion_tokens=longest_completion(plan),
        largest_micro_batch=largest_micro_batch(plan),
        fewest_gpus=_fewest_of_each(plan, list(gpu_models)),
    )


def _fewest_of_each(plan: Plan, gpu_models: Sequence[Gpu]) -> dict[str, GpusNeeded | None]:
    """The best GPUs first: a count that is too few of those need not be tried for the others."""
    answers: dict[Gpu, GpusNeeded | None] = {}
    for gpu in sorted(gpu_models, key=lambda gpu: -gpu.total_bytes):
        of_better = [needed for other, needed in answers.items() if _is_clearly_better(other, gpu)]
        at_least = max((needed.count if needed else _GPU_COUNTS[-1] + 1 for needed in of_better), default=1)
        answers[gpu] = fewest_gpus(plan.written, plan.facts, gpu, at_least)
    return {gpu.name: answers[gpu] for gpu in gpu_models}


def _is_clearly_better(gpu: Gpu, other: Gpu) -> bool:
    """GPUs of nearly one size are not ranked, since vLLM's defaults differ by a GPU's name."""
    is_as_new = (gpu.compute_capability or (0, 0)) >= (other.compute_capability or (0, 0))
    return is_as_new and gpu.total_bytes >= _CLEARLY_LARGER * other.total_bytes


def longest_completion(plan: Plan) -> int | None:
    job, model = plan.job, plan.facts.model
    assert plan.budget is not None
    assert model is not None
    prompt_tokens = plan.budget.lengths.prompt_tokens

    def lengthened(tokens: int) -> Job:
        sets = {"max_completion_length": tokens}
        if job.engine and job.engine.length_key and job.engine.arguments.max_model_len:
            sets[job.engine.length_key] = rounded_length(prompt_tokens + tokens, job, model)
        return job.changed(Change("", sets))

    lengths = range(1, (context_tokens(job, model) or _LONGEST_CONSIDERED_TOKENS) - prompt_tokens + 1)
    return bisect_left(lengths, True, key=lambda tokens: not _fits(plan, lengthened(tokens))) or None


def largest_micro_batch(plan: Plan) -> int | None:
    """Only that key changes, so the answer can be written into the recipe as it is."""

    def enlarged(size: int) -> Job:
        return plan.job.changed(Change("", {"per_device_train_batch_size": size}))

    sizes = range(1, _LARGEST_CONSIDERED_MICRO_BATCH + 1)
    fitting = sizes[: bisect_left(sizes, True, key=lambda size: not _fits(plan, enlarged(size)))]
    return next(
        (
            size
            for size in reversed(fitting)
            if _batch_is_valid(CheckContext(enlarged(size), plan.facts, plan.placement))
        ),
        None,
    )


def fewest_gpus(job: Job, facts: Facts, gpu: Gpu, at_least: int = 1) -> GpusNeeded | None:
    """The smallest number of idle `gpu`s on which safe corrections make the job fit, and that bring no new error."""
    known_errors = Evaluator(facts).evaluate(job).errors
    job = replace(
        job,
        launcher_config=replace(
            job.launcher_config, num_processes=None, num_machines=None, gpu_ids=None, launcher_is_fixed=False
        ),
    )
    job = job.changed(Change("", removes=("launch.num_processes", "launch.num_machines")))
    for count in (count for count in _GPU_COUNTS if count >= at_least):
        gpus = tuple(replace(gpu, index=index, free_bytes=gpu.total_bytes) for index in range(count))
        idle = replace(facts, machine=Machine(gpus), locked_gpus=frozenset(), overrun=None)
        ranked = job.changed(Change("", {"launch.num_processes": default_ranks(job, idle)}))
        if not _batch_is_valid(CheckContext(ranked, idle)):
            continue
        fitted = Fixer(Evaluator(idle)).could_fit(ranked)
        if fitted and fitted.errors <= known_errors:
            return GpusNeeded(count, fitted.job.sharding.strategy)
    return None


def _batch_is_valid(context: CheckContext) -> bool:
    return not any(whole_groups(context)) and not any(generation_batch(context))


def _fits(plan: Plan, job: Job) -> bool:
    budget = budget_for(job, plan.facts, plan.placement)
    return bool(budget.gpus) and budget.works
