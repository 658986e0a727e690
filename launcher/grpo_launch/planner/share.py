"""Choosing vLLM's share of a GPU for an otherwise fixed job."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import ceil

from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import Budget, budget_for
from grpo_launch.findings import Change
from grpo_launch.units import GIB

_PERCENTS = range(1, 96)  # above 0.95, vLLM has no room left for what it does not count
_POOL_ERROR_BYTES = GIB  # a share that we raise gets this to spare, or a small pool could turn out to be none


@dataclass(frozen=True)
class Fitted:
    changes: tuple[Change, ...]
    budget: Budget


def fit_engine(
    context: CheckContext, job: Job, may_change: Callable[[str], bool], *, fills_the_cache: bool
) -> Fitted | None:
    """Make `job` keep its margin and hold one request, by the engine's share alone.

    A share that does both is kept, unless `fills_the_cache` asks for one that holds all it can of a generation.
    """
    budget = budget_for(job, context.facts, context.placement)
    if budget.works and (not fills_the_cache or budget.concurrent_sequences == budget.engine_sequences):
        return Fitted((), budget)
    if not (job.engine and budget.engine and may_change(job.engine.share_key)):
        return Fitted((), budget) if budget.works else None
    if budget.trainer_alone_overflows:
        return None
    key = job.engine.share_key

    @cache
    def at(percent: int) -> Budget:
        shared = job.with_values({key: percent / 100})
        return budget_for(shared, context.facts, context.placement)

    if not at(_PERCENTS[0]).keeps_margin:
        return None
    largest = bisect_left(_PERCENTS, True, key=lambda percent: not at(percent).keeps_margin)
    if not at(largest).works:
        return None
    # No more than the batch can use: the rest is better left as headroom.
    wanted = min(budget.engine_sequences, at(largest).concurrent_sequences)
    if budget.works and wanted <= budget.concurrent_sequences:
        return Fitted((), budget)
    smallest = 1 + bisect_left(_PERCENTS, True, hi=largest, key=lambda p: _holds(at(p), wanted))
    total_bytes = min(gpu.total_bytes for gpu in context.facts.machine.gpus)
    percent = min(largest, smallest + ceil(100 * _POOL_ERROR_BYTES / total_bytes))
    if _pool_tokens(at(percent)) == _pool_tokens(at(largest)):  # its size is fixed, so a smaller share frees nothing
        percent = largest
    reason = f"its KV cache then holds {wanted:,} of a generation's {budget.engine_sequences:,} sequences"
    if percent == largest and not budget.keeps_margin:
        reason = "the largest share that leaves the trainer room"
    return Fitted((Change(reason, {key: percent / 100}),), at(percent))


def _pool_tokens(budget: Budget) -> int:
    return budget.engine.kv_tokens if budget.engine else 0


def _holds(budget: Budget, sequences: int) -> bool:
    return budget.engine is None or (budget.engine.holds_one_request() and budget.concurrent_sequences >= sequences)
