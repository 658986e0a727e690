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


def _steps_of_all_epochs(job: Job, facts: Facts) -> int | None:
    data, epochs = facts.text.data, job.value("num_train_epochs")
    if not (data and data.train) or data.train.is_sample or Dependency.DATA in job.script.overrides:
        return None
    if not isinstance(epochs, int | float) or not 0 <= epochs < float("inf"):
        return None
    micro_batches = _micro_batches_per_epoch(job, data.train.rows - data.held_out_rows)
    accumulation_steps = job.batch.accumulation_steps
    if micro_batches and job.stack.has(transformers.EPOCH_OMITS_A_PARTIAL_STEP):
        return ceil(epochs * max(1, micro_batches // accumulation_steps))
    return ceil(epochs * ceil_div(micro_batches, accumulation_steps))


def _micro_batches_per_epoch(job: Job, rows: int) -> int:
    batch = job.batch
    completions = rows * batch.num_generations
    if job.stack.has(trl.SAMPLER_DROPS_A_PARTIAL_BATCH):
        spans_accumulation = job.stack.has(trl.GENERATION_SPANS_ACCUMULATION)
        drawn = batch.completions_per_generation if spans_accumulation else batch.completions_per_step
        completions = completions // drawn * drawn * job.batch.num_iterations
    return ceil_div(completions, batch.micro_sequences * batch.ranks)
