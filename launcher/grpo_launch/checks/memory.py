"""The budget against each GPU's free memory."""

from collections.abc import Iterator
from dataclasses import replace

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.checks.safety import why_unsafe
from grpo_launch.estimate.memory.budget import Budget, GpuBudget, budget_for
from grpo_launch.estimate.memory.phases import Phase
from grpo_launch.estimate.memory.placement import GpuRole
from grpo_launch.estimate.memory.split import micro_batch_splits
from grpo_launch.facts.text import Text
from grpo_launch.findings import Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.units import gib, index_ranges
from grpo_launch.upstream.torch import EFFICIENT_ATTENTION_SHARES_NO_KEYS

MEMORY_DEPENDS_ON = (Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA, Dependency.ENGINE)

OUT_OF_MEMORY = Rule(
    "out-of-memory",
    Severity.ERROR,
    cause="A GPU's peak is above its free memory. The optimizer's state arrives with the first step, so such a run "
    "often starts cleanly and fails in the second.",
    fix="The planner takes the fastest safe change that fits. Failing that: more GPUs, LoRA or shorter completions.",
    depends_on=MEMORY_DEPENDS_ON,
    estimated=True,
)
TIGHT_MEMORY = Rule(
    "tight-memory",
    Severity.WARNING,
    cause="A GPU's peak fits, but within the margin that covers the estimate's error.",
    fix="Lower vLLM's share or the micro-batch, or set launch.margin_gib if you know that it fits.",
    depends_on=MEMORY_DEPENDS_ON,
)
ENGINE_SHARE_NOT_FREE = Rule(
    "engine-share-not-free",
    Severity.ERROR,
    cause="vLLM's share is a fraction of the GPU's total memory, and it refuses to start unless that much is free "
    "after the trainer has loaded.",
    fix="The share is lowered.",
    depends_on=MEMORY_DEPENDS_ON,
    estimated=True,
)
RAN_OUT_OF_MEMORY = Rule(
    "ran-out-of-memory",
    Severity.ERROR,
    cause="The last attempt ran out of memory in a forward or backward pass. What it measured is only a lower bound.",
    fix="The micro-batch is split, and the measured excess is added to the budget.",
)
ESTIMATED_MODEL = Rule(
    "estimated-model",
    Severity.WARNING,
    cause="The model's architecture is not one whose tensors are known, so its memory is a rougher estimate.",
    fix="The margin is wider. Watch the measured peak that the run prints.",
)
NO_MASTER_WEIGHTS = Rule(
    "no-master-weights",
    Severity.NOTE,
    cause="With 16-bit weights and no float32 copy, most of a small update is lost to rounding.",
    fix="A ZeRO strategy or FSDP2 keeps float32 master weights; so does loading in float32.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA),
)

_WHEN = {
    Phase.LOAD: "while loading",
    Phase.ENGINE_START: "as vLLM starts",
    Phase.WEIGHT_SYNC: "during the weight sync",
    Phase.GENERATE: "while generating",
    Phase.SCORE: "while scoring",
    Phase.BACKWARD: "in the backward pass",
    Phase.OPTIMIZER_STEP: "in the optimizer step",
    Phase.SAVE: "while saving",
}


@check
def gpu_memory(context: CheckContext) -> Iterator[Outcome]:
    budget = context.budget
    if budget is None:
        yield Skipped("memory", "the model is not known")
        return
    for role in GpuRole:
        if alike := [gpus for gpus in budget.gpus if gpus.role is role]:
            yield from _fullest_gpu(context, budget, min(alike, key=lambda gpus: gpus.spare_bytes - gpus.margin_bytes))


def _fullest_gpu(context: CheckContext, budget: Budget, gpus: GpuBudget) -> Iterator[Finding]:
    job = context.job
    name = f"GPU {index_ranges(gpu.index for gpu in gpus.gpus)}"
    need = f"{name} would need {gib(gpus.peak_bytes)} {_WHEN[gpus.peak_phase]}"
    keys = [job.engine.share_key] if job.engine and gpus.engine else []
    if gpus.role is not GpuRole.ENGINE:
        keys += ["per_device_train_batch_size", "max_completion_length", "launch.strategy", "model_name_or_path"]

    if gpus.spare_bytes < 0:
        rests_on_guess = budget.lengths.prompt_is_assumed and _fits_with_short_prompts(context)
        guess = f"if prompts have {budget.lengths.prompt_tokens:,} tokens, " if rests_on_guess else ""
        free = "a little less" if gib(gpus.gpu.free_bytes) == gib(gpus.peak_bytes) else gib(gpus.gpu.free_bytes)
        yield OUT_OF_MEMORY.found(
            f"{guess}{need}, but has {free} free{_float32_remark(budget, gpus)}",
            keys=keys,
            notes=[_largest_parts(gpus), *_math_kernel_remark(budget, gpus), *_wrong_gpu_remark(context, gpus)],
            severity=Severity.WARNING if rests_on_guess else None,
        )
    elif gpus.engine and not gpus.engine_can_start:
        free_bytes = gpus.gpu.free_bytes - gpus.used_at_engine_start_bytes
        yield ENGINE_SHARE_NOT_FREE.found(
            f"vLLM asks for {gib(gpus.engine.required_free_bytes)} of {name}, "
            f"but {gib(free_bytes)} is free when it starts",
            keys=keys[:1],
        )
    elif gpus.spare_bytes < gpus.margin_bytes:
        yield TIGHT_MEMORY.found(
            f"{need}, which leaves {gib(gpus.spare_bytes)}: less than the margin of {gib(gpus.margin_bytes)}", keys=keys
        )


def _fits_with_short_prompts(context: CheckContext) -> bool:
    job = context.job.with_values({"launch.max_prompt_tokens": 1})
    facts = replace(context.facts, text=Text())
    return all(gpus.spare_bytes >= 0 for gpus in budget_for(job, facts, context.placement).gpus)


def _float32_remark(budget: Budget, gpus: GpuBudget) -> str:
    usage = gpus.phases[gpus.peak_phase]
    matters = budget.trainer.load_dtype == "float32" and "policy_weights" in usage
    return "; the policy loads in float32" if matters else ""


def _math_kernel_remark(budget: Budget, gpus: GpuBudget) -> list[str]:
    if gpus.role is GpuRole.ENGINE or gpus.peak_phase not in budget.trainer.math_phases:
        return []
    return [
        "in float32 or on a GPU before Ampere, sdpa stores all its scores for a batch without padding; "
        f"torch {EFFICIENT_ATTENTION_SHARES_NO_KEYS.before} or later does not"
    ]


def _wrong_gpu_remark(context: CheckContext, gpus: GpuBudget) -> list[str]:
    if not (gpus.engine and gpus.engine.profiles_wrong_gpu):
        return []
    return [f"{context.job.stack.label('vllm')} measures GPU 0, not its own, so its weights come on top of its share"]


def _largest_parts(gpus: GpuBudget) -> str:
    parts = sorted(gpus.phases[gpus.peak_phase].items(), key=lambda part: -part[1])[:4]
    return "largest: " + ", ".join(f"{name.replace('_', ' ')} {gib(size)}" for name, size in parts)


@check
def last_attempt(context: CheckContext) -> Iterator[Finding]:
    job, overrun = context.job, context.facts.overrun
    if not (overrun and overrun.while_training and job.batch.micro_sequences >= overrun.micro_sequences):
        return
    if Dependency.SETTINGS in job.script.overrides:  # the trainer check will know the micro-batch
        return
    splits = micro_batch_splits(job)
    splits = [split for split in splits if not why_unsafe(job, job.changed(split), context.facts.model)]
    splits = [split for split in splits if job.changed(split).batch.micro_sequences < overrun.micro_sequences]
    # With no split left, the excess in the budget is what makes the planner look further; the CPU has no such budget.
    if splits or not context.placement.trainer_gpus:
        yield RAN_OUT_OF_MEMORY.found(
            f"the last attempt ran out of memory with a micro-batch of {overrun.micro_sequences}",
            keys=["per_device_train_batch_size"],
            correction=splits[0] if splits else None,
        )


@check
def limits_of_the_estimate(context: CheckContext) -> Iterator[Outcome]:
    facts = context.facts
    for model in (facts.model, *facts.reward_models):
        if model and model.estimate_reason and (context.job.engine or not facts.counted_memory):
            key = "model_name_or_path" if model is facts.model else "reward_model_name_or_path"
            yield ESTIMATED_MODEL.found(f"{model.name}'s memory is an estimate: {model.estimate_reason}", keys=[key])
    if context.job.value("use_transformers_continuous_batching") and not context.job.engine:
        yield Skipped("generation memory", "continuous batching sizes its cache by what is free")
    may_have_images = facts.text.has_uncounted_images or (
        facts.model and facts.model.has_vision and facts.text.data is None
    )
    if may_have_images and not facts.counted_memory:
        yield Skipped("image memory", "the memory that images take was not counted")


@check
def master_weights(context: CheckContext) -> Iterator[Finding]:
    budget = context.budget
    if budget and not budget.trainer.has_master_weights and not context.job.settings.use_peft:
        yield NO_MASTER_WEIGHTS.found(
            f"the optimizer updates {budget.trainer.load_dtype} weights directly, so very small updates round away",
            keys=["dtype"],
        )
