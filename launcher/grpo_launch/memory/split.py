"""A smaller micro-batch with more accumulation, which keeps the completions per step and per generation."""

from grpo_launch.facts.model import Model
from grpo_launch.findings import Change
from grpo_launch.recipe.job import Job
from grpo_launch.stack import trl


def micro_batch_splits(job: Job, model: Model | None) -> list[Change]:
    """Every split that this release allows, the mildest first."""
    # Where each micro-batch is generated on its own, a smaller one is a smaller generation.
    if not job.stack.has(trl.GENERATION_SPANS_ACCUMULATION):
        return []
    settings = job.settings
    size = settings.per_device_train_batch_size
    reason = f"smaller micro-batches, the same {job.batch.completions_per_step:,} completions per step"
    if cause := loss_depends_on_split(job, model):
        reason += f"; this slightly changes the loss under {cause}"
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


def loss_depends_on_split(job: Job, model: Model | None) -> str | None:
    """The setting, if any, that makes the loss a function of how completions fall into micro-batches."""
    if job.settings.loss_type == "bnpo":
        return "loss_type: bnpo"
    if job.value("top_entropy_quantile") not in (None, 1):
        return "an entropy mask"
    if job.value("entropy_coef") or job.value("use_adaptive_entropy"):
        return "an entropy bonus"
    if model and model.experts and "router_aux_loss_coef" in job.keys:
        written = job.value("router_aux_loss_coef")
        if model.config.get("router_aux_loss_coef") if written is None else written:
            return "the experts' auxiliary loss"
    return None
