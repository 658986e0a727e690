"""A smaller micro-batch with more accumulation, which keeps the completions per step and per generation."""

from grpo_launch.config.job import Job
from grpo_launch.findings import Change
from grpo_launch.upstream import trl


def micro_batch_splits(job: Job) -> list[Change]:
    """Every split that this release allows, the mildest first."""
    # Where each micro-batch is generated on its own, a smaller one is a smaller generation.
    if not job.stack.has(trl.GENERATION_SPANS_ACCUMULATION):
        return []
    settings = job.settings
    size = settings.per_device_train_batch_size
    reason = f"smaller micro-batches, the same {job.batch.completions_per_step:,} completions per step"
    splits = []
    for parts in (parts for parts in range(2, min(size, 4096) + 1) if size % parts == 0):
        sets = {
            "per_device_train_batch_size": size // parts,
            "gradient_accumulation_steps": settings.gradient_accumulation_steps * parts,
        }
        if settings.steps_per_generation:
            sets["steps_per_generation"] = settings.steps_per_generation * parts
        splits.append(Change(reason, sets))
    return splits
