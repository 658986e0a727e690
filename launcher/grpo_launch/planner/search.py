"""The search for the safe change that fits and trains fastest.

Candidates are ranked by, in order: no new offload; a KV cache that does not crawl; the written strategy, then less
sharding; a KV cache that holds what it held before; no more tensor parallelism; no new checkpointing;
the largest micro-batch; no sleep mode.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product

from grpo_launch.checks.kv_cache import crawls
from grpo_launch.checks.registry import CheckContext
from grpo_launch.estimate.memory.budget import Budget, budget_for
from grpo_launch.estimate.memory.split import micro_batch_splits
from grpo_launch.findings import Change
from grpo_launch.log import log
from grpo_launch.planner import dimensions
from grpo_launch.planner.evaluation import Evaluator, describe_edits
from grpo_launch.planner.share import Fitted, fit_engine
from grpo_launch.units import GIB

Changes = tuple[Change, ...]

_LARGEST_HOST_BYTES = 4096 * GIB  # where the RAM is not stated, no offload is chosen that needs more


@dataclass(frozen=True)
class Search:
    evaluator: Evaluator
    context: CheckContext

    def candidates(self) -> Iterator[Changes]:
        """Changes that keep the margin on every GPU, the best first. The caller still has to check each."""
        for shardings in [(), *self._shardings(offloaded=False)], self._shardings(offloaded=True):
            crawling = []
            for sharding in shardings:
                if fitted := self._best_with(sharding, self._splits):
                    if crawls(fitted.budget) and not self._already_crawls:
                        crawling.append(fitted.changes)
                    else:
                        yield fitted.changes
            yield from crawling

    def lowest_memory_candidates(self) -> Iterator[Changes]:
        """Those without new offload and with the lowest memory, which are much quicker to find than the best."""
        for sharding in [(), *self._shardings(offloaded=False)]:
            yield from (fitted.changes for fitted in self._lowest_memory(sharding, self._splits))

    def _shardings(self, *, offloaded: bool) -> list[Changes]:
        job = self.context.job
        changes = self._options(dimensions.shardings(job))[1:]
        return [each for each in changes if (job.changed(*each).sharding.offload != "none") == offloaded]

    def _best_with(self, sharding: Changes, splits: list[Changes]) -> Fitted | None:
        # If the options with the lowest memory do not fit, nothing does; and no others give a better pool than they do.
        best_pool = max((self._pool_rank(each.budget) for each in self._lowest_memory(sharding, splits)), default=None)
        if best_pool is None:
            return None
        sizes, checkpointing, sleep, evaluation = self._minor_dimensions
        for options in product(sizes, checkpointing, splits, sleep, evaluation):
            fitted = self._fit(sum(options, sharding))
            if fitted and self._pool_rank(fitted.budget) >= best_pool:
                return fitted
            if fitted:
                _reject(fitted.changes, "another candidate leaves a larger KV cache")
        return None

    def _lowest_memory(self, sharding: Changes, splits: list[Changes]) -> Iterator[Fitted]:
        sizes, *others = self._minor_dimensions
        lowest_memory = sum((dimension[-1] for dimension in others), sharding + splits[-1])
        budget = budget_for(self.context.job.changed(*lowest_memory), self.context.facts, self.context.placement)
        if budget.trainer_alone_overflows:
            _reject(lowest_memory, "the trainer alone does not fit")
            return iter(())
        # Tensor parallelism costs NCCL buffers, so for a small model the largest size does not take the least memory.
        return filter(None, (self._fit(lowest_memory + size) for size in sizes))

    def _fit(self, changes: Changes) -> Fitted | None:
        job = self.context.job
        fitted = fit_engine(self.context, job.changed(*changes), None, self._may_change)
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
        if fitted.budget.trainer.has_master_weights and not self._before.trainer.has_master_weights:
            gained = f"{changes[0].reason}; the optimizer gains float32 master weights"
            changes = (replace(changes[0], reason=gained), *changes[1:])
        return Fitted(changes + fitted.changes, fitted.budget)

    def _pool_rank(self, budget: Budget) -> tuple[bool, bool]:
        held_before = self._before.concurrent_sequences / self._before.engine_sequences if self._engine_worked else 1
        return not crawls(budget), budget.concurrent_sequences / budget.engine_sequences >= held_before

    def _may_change(self, key: str) -> bool:
        return self.evaluator.allows(Change("", {key: None}), self.context.job)

    def _options(self, changes: Sequence[Change]) -> list[Changes]:
        return [(), *((change,) for change in changes if self.evaluator.may_correct(change, self.context.job))]

    @cached_property
    def _splits(self) -> list[Changes]:
        return self._options(micro_batch_splits(self.context.job))

    @cached_property
    def _minor_dimensions(self) -> list[list[Changes]]:
        context, job = self.context, self.context.job
        all_dimensions = (
            dimensions.tensor_parallel_sizes(context),
            dimensions.checkpointing(job),
            dimensions.sleep(context),
            dimensions.eval_batch(job),
        )
        return [self._options(dimension) for dimension in all_dimensions]

    @property
    def _before(self) -> Budget:
        assert self.context.budget is not None
        return self.context.budget

    @property
    def _engine_worked(self) -> bool:
        return self._before.engine is None or self._before.engine.holds_one_request()

    @property
    def _already_crawls(self) -> bool:
        return self._engine_worked and crawls(self._before)


def _reject(changes: Changes, reason: str) -> None:
    log.debug("rejected %s (%s)", describe_edits(changes) or "the settings as they are", reason)
