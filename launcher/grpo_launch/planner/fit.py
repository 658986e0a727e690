"""The questions that follow a plan: how long, how large, and on how few GPUs."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import replace

from grpo_launch.checks.batch import generation_batch, whole_groups
from grpo_launch.checks.devices import tensor_parallel
from grpo_launch.checks.lengths import needed_length
from grpo_launch.checks.registry import Situation
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.findings import Change, Finding
from grpo_launch.frozen import frozen
from grpo_launch.memory.budget import budget_for
from grpo_launch.memory.lengths import context_tokens, rounded_length
from grpo_launch.planner.assessment import Assessor
from grpo_launch.planner.devices import default_ranks, place
from grpo_launch.planner.plan import Plan
from grpo_launch.planner.search import Search
from grpo_launch.planner.share import shorter_engine
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.sharding import Strategy

_GPU_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128, 256)
_LONGEST_CONSIDERED_TOKENS = 2**20
_LARGEST_CONSIDERED_MICRO_BATCH = 4096


@frozen
class GpusNeeded:
    count: int
    strategy: Strategy


@frozen
class Fit:
    plan: Plan
    # With every other setting as in the plan, and the margin kept. None: not even the smallest fits.
    longest_completion_tokens: int | None
    largest_micro_batch: int | None
    # With safe corrections, but no offload that the recipe does not already have. None: more than were considered.
    fewest_gpus: dict[str, GpusNeeded | None]


def fit(plan: Plan, cards: Iterable[Gpu]) -> Fit:
    portable = _portable(plan)
    return Fit(
        plan,
        longest_completion_tokens=longest_completion(plan),
        largest_micro_batch=largest_micro_batch(plan),
        fewest_gpus={card.name: fewest_gpus(portable, plan.facts, card) for card in cards},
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
        (size for size in reversed(fitting) if _batch_is_valid(Situation(enlarged(size), plan.facts, plan.placement))),
        None,
    )


def fewest_gpus(job: Job, facts: Facts, card: Gpu, at_least: int = 1) -> GpusNeeded | None:
    """The smallest number of idle `card`s on which the batch is valid and safe corrections make the job fit."""
    job = replace(
        job,
        inherited=replace(job.inherited, num_processes=None, num_machines=None, gpu_ids=None, launcher_is_fixed=False),
    )
    job = job.changed(Change("", removes=("launch.num_processes", "launch.num_machines")))
    for situation in _situations(job, facts, card, [count for count in _GPU_COUNTS if count >= at_least]):
        changes = Search(Assessor(situation.facts), situation).first_that_fits()
        if changes is not None:
            return GpusNeeded(len(situation.facts.machine.gpus), situation.job.changed(*changes).sharding.strategy)
    return None


def _situations(job: Job, facts: Facts, card: Gpu, counts: list[int]) -> Iterator[Situation]:
    for count in counts:
        gpus = tuple(replace(card, index=index, free_bytes=card.total_bytes) for index in range(count))
        idle = replace(facts, machine=Machine(gpus), claimed_gpus=frozenset(), overrun=None)
        ranked = job.changed(Change("", {"launch.num_processes": default_ranks(job, idle)}))
        situation = Situation(ranked, idle, place(ranked, idle))
        if situation.placement.missing_gpus or not _batch_is_valid(situation):
            continue
        mends = [outcome.correction for outcome in tensor_parallel(situation) if isinstance(outcome, Finding)]
        situation = _budgeted(ranked.changed(*filter(None, [*mends, needed_length(situation)])), idle)
        shorter = shorter_engine(situation)
        yield _budgeted(situation.job.changed(shorter), idle) if shorter else situation


def _budgeted(job: Job, facts: Facts) -> Situation:
    placement = place(job, facts)
    return Situation(job, facts, placement, budget_for(job, facts, placement))


def _batch_is_valid(situation: Situation) -> bool:
    return not any(whole_groups(situation)) and not any(generation_batch(situation))


def _portable(plan: Plan) -> Job:
    """The plan's job, without the corrections that only this machine's memory needed."""
    changes = (change for finding in plan.findings if finding.kind.estimated for change in finding.fixed_by)
    written = {key: plan.written.written(key) for change in changes for key in (*change.sets, *change.removes)}
    restored = {key: value for key, value in written.items() if value is not None}
    return plan.job.changed(Change("", restored, removes=tuple(written.keys() - restored.keys())))


def _fits(plan: Plan, job: Job) -> bool:
    budget = budget_for(job, plan.facts, plan.placement)
    return bool(budget.gpus) and budget.keeps_margin and (budget.engine is None or budget.engine.holds_one_request())
