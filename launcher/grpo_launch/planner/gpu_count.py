"""The fewest GPUs of a kind on which a job fits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from grpo_launch.checks.batch import generation_batch, whole_groups
from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.facts import Facts
from grpo_launch.facts.machine import Gpu, Machine
from grpo_launch.findings import Change
from grpo_launch.planner.devices import default_ranks
from grpo_launch.planner.evaluation import Evaluator
from grpo_launch.planner.fixing import Fixer

GPU_COUNTS = (1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 64, 128, 256)
_CLEARLY_LARGER = 1.1


@dataclass(frozen=True)
class GpusNeeded:
    count: int
    strategy: Strategy
    completions_per_step: int  # it follows the ranks


def fewest_of_each(job: Job, facts: Facts, gpu_models: Sequence[Gpu]) -> dict[str, GpusNeeded | None]:
    """The best GPUs first: a count that is too few of those need not be tried for the others."""
    answers: dict[Gpu, GpusNeeded | None] = {}
    for gpu in sorted(gpu_models, key=lambda gpu: -gpu.total_bytes):
        of_better = [needed for other, needed in answers.items() if _is_clearly_better(other, gpu)]
        at_least = max((needed.count if needed else GPU_COUNTS[-1] + 1 for needed in of_better), default=1)
        answers[gpu] = fewest_gpus(job, facts, gpu, at_least)
    return {gpu.name: answers[gpu] for gpu in gpu_models}


def _is_clearly_better(gpu: Gpu, other: Gpu) -> bool:
    """GPUs of nearly one size are not ranked, since vLLM's defaults differ by a GPU's name."""
    is_as_new = (gpu.compute_capability or (0, 0)) >= (other.compute_capability or (0, 0))
    return is_as_new and gpu.total_bytes >= _CLEARLY_LARGER * other.total_bytes


def fewest_gpus(job: Job, facts: Facts, gpu: Gpu, at_least: int = 1) -> GpusNeeded | None:
    """The smallest number of idle `gpu`s on which safe corrections make the job fit, and that bring no new error."""
    known_errors = Evaluator(facts).evaluate(job).errors
    job = unplaced(job)
    for count in (count for count in GPU_COUNTS if count >= at_least):
        idle = on_idle_gpus(facts, gpu, count)
        ranked = job.with_values({"launch.num_processes": default_ranks(job, idle)})
        if not batch_is_valid(CheckContext(ranked, idle)):
            continue
        fitted = Fixer(Evaluator(idle)).could_fit(ranked)
        if fitted and fitted.errors <= known_errors:
            return GpusNeeded(count, fitted.job.sharding.strategy, fitted.job.batch.completions_per_step)
    return None


def unplaced(job: Job) -> Job:
    """Without what ties it to the GPUs and the launcher that it was written for."""
    launcher_config = replace(
        job.launcher_config, num_processes=None, num_machines=None, gpu_ids=None, launcher_is_fixed=False
    )
    removed = Change("", removes=("launch.num_processes", "launch.num_machines"))
    return replace(job, launcher_config=launcher_config).changed(removed)


def on_idle_gpus(facts: Facts, gpu: Gpu, count: int) -> Facts:
    gpus = tuple(replace(gpu, index=index, free_bytes=gpu.total_bytes) for index in range(count))
    return replace(facts, machine=Machine(gpus), locked_gpus=frozenset(), overrun=None)


def batch_is_valid(context: CheckContext) -> bool:
    return not any(whole_groups(context)) and not any(generation_batch(context))
