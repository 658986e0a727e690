"""The search for the safe change that fits and trains fastest.

There are hundreds of combinations, and fitting vLLM's share to one takes a dozen budgets. So each waits in a queue at
the least time that it could take, and is worked out further only when it comes to the front.
"""

import heapq
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import product
from math import prod

from grpo_launch.checks.kv_cache import crawls
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import Budget, budget_for
from grpo_launch.estimate.memory.split import micro_batch_splits
from grpo_launch.estimate.time.step import Step, step_of
from grpo_launch.findings import Change
from grpo_launch.log import log
from grpo_launch.planner import dimensions
from grpo_launch.planner.evaluation import Evaluator, describe_edits
from grpo_launch.planner.share import Fitted, fit_engine
from grpo_launch.units import GIB

Changes = tuple[Change, ...]

# The times are estimates, so each further change must be worth about their error.
WORTHWHILE_FACTOR = 1.15
_UNSET_ENGINE_FACTOR = 1.03  # but what is unset of vLLM's is ours to choose
_MORE_SHARDING_FACTOR = 1.03  # and of two strategies that are about as fast, the simpler wins
_LARGEST_HOST_BYTES = 4096 * GIB  # where the RAM is not stated, no offload is chosen that needs more


@dataclass(frozen=True, order=True)
class _Entry:
    cost: float  # seconds, with a handicap for each change. Nothing that `refine` gives costs less
    refine: Callable[[], Iterator["_Entry"]] | None = field(default=None, compare=False)
    fitted: Fitted | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Search:
    evaluator: Evaluator
    context: CheckContext
    is_from_scratch: bool = False  # the values that may change are our own, so time alone decides
    _jobs: dict[str, Job] = field(
        default_factory=dict, init=False
    )  # by their edits, with all that they have worked out

    def candidates(self) -> Iterator[Changes]:
        """Changes that keep the margin on every GPU: the fastest first, offload last. The caller has to check each."""
        for shardings in [(), *self._shardings(offloaded=False)], self._shardings(offloaded=True):
            queue = [
                _Entry(0, partial(self._engines, sharding, _MORE_SHARDING_FACTOR**position))
                for position, sharding in enumerate(shardings)
            ]
            while queue:
                entry = heapq.heappop(queue)
                if entry.fitted and self.is_from_scratch:
                    yield entry.fitted.changes
                elif entry.fitted:
                    yield from self._without_needless_changes(entry.fitted)
                for refined in entry.refine() if entry.refine else ():
                    heapq.heappush(queue, refined)

    def lowest_memory_candidates(self) -> Iterator[Changes]:
        """Those without new offload and with the lowest memory, which are much quicker to find than the best."""
        for sharding in filter(self._trainer_can_fit, [(), *self._shardings(offloaded=False)]):
            lightest = self._lightest_trainer(sharding)
            # Tensor parallelism costs NCCL buffers, so for a small model the largest size does not take the least.
            for size in self._sizes:
                if fitted := self._fit(sharding + size + lightest + self._sleeps[-1], fills_the_cache=False):
                    yield fitted.changes

    def _engines(self, sharding: Changes, handicap: float) -> Iterator[_Entry]:
        """Each kind of engine, as if its cache held the whole batch."""
        if not self._trainer_can_fit(sharding):
            return
        training_seconds = cache(lambda index: self._step(sharding + self._trainers[index]).training_seconds)
        for size, sleep in product(self._sizes, self._sleeps):
            engine = size + sleep
            seconds = training_seconds(0) + self._step(sharding + engine, self._roomy_budget(size)).generation_seconds
            refine = partial(self._trainers_beside, sharding, engine, handicap, training_seconds)
            yield _Entry(self._cost(seconds, sharding + engine, handicap), refine)

    def _trainers_beside(
        self, sharding: Changes, engine: Changes, handicap: float, training_seconds: Callable[[int], float]
    ) -> Iterator[_Entry]:
        """Each trainer, as if it left the engine as much room as the smallest does."""
        if (smallest := self._fit(sharding + self._lightest_trainer(sharding) + engine)) is None:
            return
        generation_seconds = self._step(smallest.changes, smallest.budget).generation_seconds
        for index, trainer in enumerate(self._trainers):
            changes = sharding + trainer + engine
            cost = self._cost(training_seconds(index) + generation_seconds, changes, handicap)
            yield _Entry(cost, partial(self._worked_out, changes, handicap, training_seconds(index)))

    def _worked_out(self, changes: Changes, handicap: float, training_seconds: float) -> Iterator[_Entry]:
        if fitted := self._fit(changes):
            seconds = training_seconds + self._step(fitted.changes, fitted.budget).generation_seconds
            log.debug("%s: about %.3g s a step", describe_edits(fitted.changes) or "the settings as they are", seconds)
            yield _Entry(self._cost(seconds, changes, handicap), fitted=fitted)

    def _without_needless_changes(self, fastest: Fitted) -> Iterator[Changes]:
        """A correction is made to gain room, and never only to gain time."""
        best = fastest
        for change in (each for each in fastest.changes if not self._sets_share(each)):
            fitted = self._fit(tuple(each for each in best.changes if each != change and not self._sets_share(each)))
            if fitted is None or not self._overruled_keys(fitted) <= self._overruled_keys(best):
                continue
            # Only a crawl is worth overruling the user for. What is unset may be changed for any larger cache.
            starts_to_crawl = crawls(fitted.budget) and not crawls(best.budget)
            if _holds_all(fitted.budget) or (self._overrules(change) and not starts_to_crawl):
                best = fitted
        yield self._explained(best)
        if best is not fastest:  # the checks may yet reject the other
            yield self._explained(fastest)

    def _fit(self, changes: Changes, *, fills_the_cache: bool = True) -> Fitted | None:
        job = self._job(changes)
        is_ours = fills_the_cache and job.engine is not None and job.written(job.engine.share_key) is None
        fitted = fit_engine(self.context, job, self._may_change, fills_the_cache=is_ours)
        if fitted is None:
            _reject(changes, "it does not keep the margin" + " at any share that holds a request" * bool(job.engine))
            return None
        if self._before.trainer.has_master_weights and not fitted.budget.trainer.has_master_weights:
            _reject(changes, "the optimizer would lose its float32 master weights")
            return None
        is_host_known = self.context.facts.machine.host.memory_bytes is not None
        if not is_host_known and sum(fitted.budget.host.values()) > _LARGEST_HOST_BYTES:
            _reject(changes, "it needs more RAM than a machine is likely to have")
            return None
        return Fitted(changes + fitted.changes, fitted.budget)

    def _explained(self, fitted: Fitted) -> Changes:
        if self._before.trainer.has_master_weights or not fitted.budget.trainer.has_master_weights:
            return fitted.changes
        first, *others = fitted.changes
        return replace(first, reason=f"{first.reason}; the optimizer gains float32 master weights"), *others

    def _trainer_can_fit(self, sharding: Changes) -> bool:
        smallest = sharding + self._lightest_trainer(sharding)
        if overflows := self._budget(smallest).trainer_alone_overflows:
            _reject(smallest, "the trainer alone does not fit")
        return not overflows

    def _lightest_trainer(self, sharding: Changes) -> Changes:
        """FSDP keeps whole gradients while it accumulates, so there the first split may cost more than it saves."""
        split = self._trainers[-1]
        if self.context.job.batch.accumulation_steps > 1 or not self._job(sharding).sharding.strategy.is_fsdp:
            return split
        whole = tuple(change for change in split if "gradient_accumulation_steps" not in change.sets)
        return min(split, whole, key=lambda trainer: self._budget(sharding + trainer).trainer.peak_bytes)

    def _roomy_budget(self, size: Changes) -> Budget:
        budget = self._budgets_by_size[self._sizes.index(size)]
        return replace(budget, engine=budget.engine and replace(budget.engine, kv_cache_bytes=2**60))

    def _job(self, changes: Changes) -> Job:
        edits = repr([(change.sets, change.removes) for change in changes])
        if edits not in self._jobs:
            self._jobs[edits] = self.context.job.changed(*changes)
        return self._jobs[edits]

    def _budget(self, changes: Changes) -> Budget:
        return budget_for(self._job(changes), self.context.facts, self.context.placement)

    def _step(self, changes: Changes, budget: Budget | None = None) -> Step:
        context = self.context
        return step_of(self._job(changes), context.facts, context.placement, budget or self._before)

    def _cost(self, seconds: float, changes: Changes, handicap: float) -> float:
        if self.is_from_scratch:
            return seconds * handicap * _UNSET_ENGINE_FACTOR ** len(changes)
        is_ours = (each in self._engine_changes and not self._overrules(each) for each in changes)
        return seconds * handicap * prod(_UNSET_ENGINE_FACTOR if each else WORTHWHILE_FACTOR for each in is_ours)

    def _overrules(self, change: Change) -> bool:
        job = self.context.job
        is_from_a_file = "launch.strategy" in change.sets and job.launcher_config.sharding is not None
        return is_from_a_file or any(job.written(key) is not None for key in change.sets)

    def _overruled_keys(self, fitted: Fitted) -> set[str]:
        return {key for change in filter(self._overrules, fitted.changes) for key in change.sets}

    def _sets_share(self, change: Change) -> bool:
        engine = self.context.job.engine
        return engine is not None and engine.share_key in change.sets

    def _may_change(self, key: str) -> bool:
        return self.evaluator.allows(Change("", {key: None}), self.context.job)

    def _options(self, changes: Sequence[Change]) -> list[Changes]:
        return [(), *((change,) for change in changes if self.evaluator.may_correct(change, self.context.job))]

    def _shardings(self, *, offloaded: bool) -> list[Changes]:
        return [each for each in self._all_shardings if (self._job(each).sharding.offload != "none") == offloaded]

    @cached_property
    def _all_shardings(self) -> list[Changes]:
        return self._options(dimensions.shardings(self.context.job))[1:]

    @cached_property
    def _trainers(self) -> list[Changes]:
        """From the trainer as it is to the one with every saving."""
        job = self.context.job
        splits = self._options(micro_batch_splits(job))
        if self.is_from_scratch:  # there is no experiment yet that a split could change
            splits = [(), *((split,) for split in micro_batch_splits(job) if self.evaluator.allows(split, job))]
        each = (self._options(dimensions.checkpointing(job)), splits, self._options(dimensions.eval_batch(job)))
        return [sum(options, ()) for options in product(*each)]

    @cached_property
    def _sizes(self) -> list[Changes]:
        return self._options(dimensions.tensor_parallel_sizes(self.context))

    @cached_property
    def _budgets_by_size(self) -> list[Budget]:
        return [self._budget(size) for size in self._sizes]

    @cached_property
    def _sleeps(self) -> list[Changes]:
        return self._options(dimensions.sleep(self.context))

    @cached_property
    def _engine_changes(self) -> list[Change]:
        return [change for changes in self._sizes + self._sleeps for change in changes]

    @property
    def _before(self) -> Budget:
        assert self.context.budget is not None
        return self.context.budget


def _holds_all(budget: Budget) -> bool:
    return budget.concurrent_sequences == budget.engine_sequences


def _reject(changes: Changes, reason: str) -> None:
    log.debug("rejected %s (%s)", describe_edits(changes) or "the settings as they are", reason)
