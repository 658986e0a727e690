"""Whether a change to a job is known to keep what is learned."""

from collections.abc import Iterator

from grpo_launch.config.dotted import value_at
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.config.script import UNNAMED
from grpo_launch.estimate.memory.training.loading import uses_liger_loss
from grpo_launch.facts.model import Model
from grpo_launch.upstream import deepspeed
from grpo_launch.upstream.constraints import mapping_of
from grpo_launch.upstream.safe_corrections import KNOWN_SAFE, CorrectionKind, Trait


def why_unsafe(before: Job, after: Job, model: Model | None) -> str | None:
    """None if it is known to be safe. The jobs are compared, so it does not matter who proposes the change."""
    for kind in correction_kinds(before, after):
        if obstacle := _obstacle(kind, before, model):
            return f"{kind.value} is not known to train the same with {obstacle}"
    return None


def correction_kinds(before: Job, after: Job) -> Iterator[CorrectionKind]:
    """A change of no kind only restores what the user wrote: its spelling, or a run without sleep mode or offload."""
    old, new = before.batch, after.batch
    if new.micro_sequences < old.micro_sequences and new.accumulation_steps > old.accumulation_steps:
        yield CorrectionKind.SPLIT
    if new.eval_sequences != old.eval_sequences:
        yield CorrectionKind.EVAL_BATCH
    if after.settings.gradient_checkpointing and not before.settings.gradient_checkpointing:
        yield CorrectionKind.CHECKPOINTING
    if not before.settings.use_cpu:  # which turns every strategy off
        yield from _sharding_kinds(before, after)
    if not (before.engine and after.engine):
        return
    if after.engine.mode is EngineMode.COLOCATE and before.engine.mode is not EngineMode.COLOCATE:
        yield CorrectionKind.COLOCATE
    if after.engine.arguments.enable_sleep_mode and not before.engine.arguments.enable_sleep_mode:
        yield CorrectionKind.SLEEP
    elif after.engine.arguments != before.engine.arguments:
        yield CorrectionKind.ENGINE_SIZE


def optimizer_name(job: Job) -> str:
    if written := value_at(job.sharding.deepspeed, "optimizer.type"):
        return f"deepspeed {str(written).lower()}"
    return job.script.own_optimizer or str(job.value("optim") or "adamw_torch")


def loss_name(job: Job) -> str:
    if job.script.has_own_loss:
        return UNNAMED
    name = unlisted_choice(job, "loss_type") or job.stack.trainer.only_loss or job.settings.loss_type
    return f"liger {name}" if uses_liger_loss(job) else name


def unlisted_choice(job: Job, name: str) -> str | None:
    """The written text, if the release is not known to take it. `Job.value` gives the default in its place."""
    key, written = job.keys.get(name), job.recipe.get(name)
    return written if key and key.choices and isinstance(written, str) and written not in key.choices else None


def has_sampling_seed(job: Job) -> bool:
    return mapping_of(job.value, "generation_kwargs").get("seed") not in (None, -1)  # -1 is vLLM's "none"


def clipping_by_default(job: Job) -> float | None:
    """The norm at which DeepSpeed clips, 0 for never, where its JSON says nothing and so max_grad_norm is not read."""
    if not job.sharding.deepspeed or "gradient_clipping" in job.sharding.deepspeed:
        return None
    return deepspeed.DEEPSPEED_DEFAULT_CLIPPING if job.stack.has(deepspeed.DEEPSPEED_CLIPS_BY_DEFAULT) else 0.0


def _sharding_kinds(before: Job, after: Job) -> Iterator[CorrectionKind]:
    old, new = before.sharding, after.sharding
    if new.strategy is not old.strategy or new.is_plain_ddp != old.is_plain_ddp:
        if new.deepspeed:
            yield CorrectionKind.ZERO
        else:
            yield CorrectionKind.FSDP if new.strategy.is_fsdp else CorrectionKind.DDP
    if new.offload != "none" and (new.offload, new.strategy) != (old.offload, old.strategy):
        yield CorrectionKind.OFFLOAD


def _obstacle(kind: CorrectionKind, job: Job, model: Model | None) -> str | None:
    known = KNOWN_SAFE[kind]
    if known.optimizers is not None and (optimizer := optimizer_name(job)) not in known.optimizers:
        return f"the optimizer {optimizer}"
    if known.losses is not None:
        if (loss := loss_name(job)) not in known.losses:
            return f"the loss {loss}"
        if not job.stack.has(releases := known.losses[loss]):
            return f"the loss {loss} on {job.stack.label(releases.package)}"
    traits = _traits(job, model) if known.not_with else ()
    return next((trait.value for trait in traits if trait in known.not_with), None)


def _traits(job: Job, model: Model | None) -> Iterator[Trait]:
    if job.value("top_entropy_quantile") not in (None, 1):
        yield Trait.ENTROPY_MASK
    if job.value("entropy_coef") or job.value("use_adaptive_entropy"):
        yield Trait.ENTROPY_BONUS
    if model and model.experts and "router_aux_loss_coef" in job.keys:
        written = job.value("router_aux_loss_coef")
        if model.config.get("router_aux_loss_coef") if written is None else written:
            yield Trait.ROUTER_LOSS
    if "scheduler" in job.sharding.deepspeed or clipping_by_default(job) not in (None, job.value("max_grad_norm")):
        yield Trait.DEEPSPEED_SCHEDULE
    if has_sampling_seed(job):
        yield Trait.SAMPLING_SEED
    if model is None or model.has_weights_in_buffers is None:
        yield Trait.UNKNOWN_FAMILY
    elif model.has_weights_in_buffers:
        yield Trait.WEIGHTS_IN_BUFFERS
