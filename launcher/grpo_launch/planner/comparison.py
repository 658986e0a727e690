"""The same training on other GPUs: as many completions in a step and in a generation, and so the same steps."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from grpo_launch.checks.registry import CheckContext
from grpo_launch.config.job import Job
from grpo_launch.estimate.time.run_time import RunTime, run_time
from grpo_launch.facts.machine import Gpu
from grpo_launch.facts.timings import Timings
from grpo_launch.planner.correcting import correcting_steps
from grpo_launch.planner.evaluation import Evaluator
from grpo_launch.planner.fixing import Fixer
from grpo_launch.planner.gpu_count import GPU_COUNTS, GpusNeeded, batch_is_valid, on_idle_gpus, unplaced
from grpo_launch.planner.plan import Plan
from grpo_launch.units import ceil_div

_GPUS_PER_MACHINE = 8


@dataclass(frozen=True)
class Alternative:
    job: Job  # corrected for these GPUs
    time: RunTime


def alternatives(
    plan: Plan, gpu_models: Iterable[Gpu], fewest_gpus: Mapping[str, GpusNeeded | None]
) -> dict[str, Alternative | None]:
    """Of each kind, on the fewest that fit and over which the batch divides."""
    needs = ((gpu, fewest_gpus[gpu.name]) for gpu in gpu_models)
    return {gpu.name: _on_fewest(plan, gpu, needed.count) if needed else None for gpu, needed in needs}


def _on_fewest(plan: Plan, gpu: Gpu, at_least: int) -> Alternative | None:
    written = unplaced(plan.written)
    engine_gpus = written.engine.own_gpu_count if written.engine else 0
    facts = replace(plan.facts, timings=Timings(None, plan.facts.timings.reward_seconds_per_completion))
    known_codes = {finding.code for finding in plan.findings if finding.blocks}
    for ranks in sorted({*GPU_COUNTS, plan.job.ranks}):
        job = _with_the_same_batch(written, plan.job.ranks, ranks) if ranks + engine_gpus >= at_least else None
        if job is None:
            continue
        idle = on_idle_gpus(facts, gpu, ranks + engine_gpus)
        if not batch_is_valid(CheckContext(job, idle)):
            continue
        evaluator = Evaluator(idle, plan.ignored_codes, locked_keys=frozenset({"launch.offload"}))
        last = evaluator.evaluate(job)
        for step in correcting_steps(Fixer(evaluator), last, takes_suggestions=False):
            last = step.after
        budget = last.context.budget
        if budget and budget.works and {code for code, _ in last.errors} <= known_codes:
            spread = last.job.with_values({"launch.num_machines": ceil_div(ranks, _GPUS_PER_MACHINE)})
            return Alternative(spread, run_time(spread, idle, last.context.placement, budget))
    return None


def _with_the_same_batch(job: Job, planned_ranks: int, ranks: int) -> Job | None:
    """With the largest micro-batch, up to the written one, that divides. None if none does."""
    settings = job.with_values({"launch.num_processes": planned_ranks}).settings
    rows = settings.per_device_train_batch_size * planned_ranks
    counts = {"gradient_accumulation_steps": settings.gradient_accumulation_steps}
    if settings.steps_per_generation:
        counts["steps_per_generation"] = settings.steps_per_generation
    for size in range(min(settings.per_device_train_batch_size, 4096), 0, -1):
        if all(rows * count % (size * ranks) == 0 for count in counts.values()):
            sets = {key: rows * count // (size * ranks) for key, count in counts.items()}
            return job.with_values({**sets, "per_device_train_batch_size": size, "launch.num_processes": ranks})
    return None
