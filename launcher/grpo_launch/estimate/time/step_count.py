"""How many optimizer steps a run takes, as TRL's sampler and transformers' Trainer count them."""

from math import ceil

from grpo_launch.config.job import Job
from grpo_launch.facts import Facts
from grpo_launch.findings import Dependency
from grpo_launch.units import ceil_div
from grpo_launch.upstream import transformers, trl


def steps_left(job: Job, facts: Facts) -> int | None:
    """Without those that a checkpoint has taken. None where the data is not known."""
    total = job.settings.max_steps if job.settings.max_steps > 0 else _steps_of_all_epochs(job, facts)
    return None if total is None else max(0, total - (facts.checkpoint.step if facts.checkpoint else 0))


def steps_per_epoch(job: Job, facts: Facts) -> int | None:
    """None where the data is not known."""
    data, batch = facts.text.data, job.batch
    if not (data and data.train) or data.train.is_sample:
        return None
    completions = (data.train.rows - data.held_out_rows) * batch.num_generations
    if job.stack.has(trl.SAMPLER_DROPS_A_PARTIAL_BATCH):
        drawn = completions_drawn_at_once(job)
        completions = completions // drawn * drawn * batch.num_iterations
    micro_batches = ceil_div(completions, batch.micro_sequences * batch.ranks)
    if micro_batches and job.stack.has(transformers.EPOCH_OMITS_A_PARTIAL_STEP):
        return max(1, micro_batches // batch.accumulation_steps)
    return ceil_div(micro_batches, batch.accumulation_steps)


def completions_drawn_at_once(job: Job) -> int:
    """Before generation spanned the accumulation steps, the sampler's batch did already."""
    spans_accumulation = job.stack.has(trl.GENERATION_SPANS_ACCUMULATION)
    return job.batch.completions_per_generation if spans_accumulation else job.batch.completions_per_step


def _steps_of_all_epochs(job: Job, facts: Facts) -> int | None:
    steps, epochs = steps_per_epoch(job, facts), job.value("num_train_epochs")
    if steps is None or Dependency.DATA in job.script.overrides:
        return None
    return ceil(epochs * steps) if isinstance(epochs, int | float) and 0 <= epochs < float("inf") else None
