"""The strategy against the release, the precision and the other models of the run."""

from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.checkpointing import checkpointing_of
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import Strategy
from grpo_launch.estimate.memory.training.loading import loading_of, uses_peft
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import faults, trl

SHARDING_ON_CPU = Rule(
    "sharding-on-cpu",
    Severity.ERROR,
    cause="use_cpu turns DeepSpeed and FSDP off without a word, so every rank holds the whole model.",
    fix="Set launch.strategy: ddp, or drop use_cpu.",
)
OFFLOAD_UNSUPPORTED = Rule(
    "offload-unsupported",
    Severity.ERROR,
    cause="launch.offload asks for something that the strategy cannot do.",
    fix="`optimizer` needs zero1, zero2 or zero3. `all` needs zero3 or fsdp2.",
)
FLOAT16_GRADIENTS = Rule(
    "float16-gradients",
    Severity.ERROR,
    cause="fp16 scales the loss, and torch refuses to unscale gradients that are float16 themselves. The run ends at "
    "its first optimizer step.",
    fix="ZeRO-2 is used, which keeps float32 master weights. Loading in float32 works too.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.LORA),
)
DEEPSPEED_NO_SYNC = Rule(
    "deepspeed-no-sync",
    Severity.ERROR,
    cause="This transformers accumulates gradients under no_sync, which DeepSpeed forbids when they are sharded.",
    fix="Upgrade transformers.",
    depends_on=(Dependency.SETTINGS,),
)
IDLE_VISION_TOWER = Rule(
    "idle-vision-tower",
    Severity.ERROR,
    cause="Prompts without images leave the vision tower without gradients. Plain data parallel waits for them, and "
    "stops in the second step.",
    fix="DDP is told to look for unused parameters, with the kind of checkpointing that allows it.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.DATA),
)

_LEAST_STRATEGY_FOR = {"optimizer": Strategy.ZERO2, "all": Strategy.ZERO3}


@check
def strategy_can_run(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    strategy, offload = job.sharding.strategy, job.launch.offload
    if job.settings.use_cpu and not job.sharding.is_plain_ddp:
        yield SHARDING_ON_CPU.found(
            f"use_cpu turns {'FSDP' if strategy.is_fsdp else 'DeepSpeed'} off, so {strategy.value} would not run",
            keys=["use_cpu", "launch.strategy"],
            correction=Change("what runs under use_cpu in any case", {"launch.strategy": "ddp"}),
        )
    elif offload and offload not in strategy.offloads:
        able = _LEAST_STRATEGY_FOR[offload].value
        change = Change(f"the least sharding that can offload {offload}", {"launch.strategy": able})
        if job.settings.use_cpu:
            change = Change("under use_cpu everything is in host RAM", removes=("launch.offload",))
        message = f"launch.offload is {offload}, which {strategy.value} cannot do"
        yield OFFLOAD_UNSUPPORTED.found(message, keys=["launch.offload", "launch.strategy"], correction=change)


@check
def best_model_can_be_loaded(context: CheckContext) -> Iterator[Finding]:
    job, keys = context.job, ("save_only_model", "load_best_model_at_end")
    if not job.sharding.is_plain_ddp and all(map(job.value, keys)):
        yield REJECTED_SETTINGS.found(
            f"under DeepSpeed and FSDP, transformers rejects {' beside '.join(keys)}", help="Keep one.", keys=keys
        )


@check
def float16_gradients(context: CheckContext) -> Iterator[Finding]:
    job, model = context.job, context.facts.model
    has_master_weights = not job.sharding.is_plain_ddp or uses_peft(job)
    if not (model and job.settings.fp16) or has_master_weights or job.settings.use_cpu:
        return
    if loading_of(job, model).dtype == "float16":
        yield FLOAT16_GRADIENTS.found(
            "fp16 needs float32 weights to train, but the model loads in float16",
            help="Load the model in float32, or use launch.strategy: zero2.",
            keys=["fp16", "dtype"],
            correction=switch_to(job, Strategy.ZERO2, "it keeps float32 master weights"),
        )


@check
def deepspeed_no_sync(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    shards_gradients = job.sharding.strategy in (Strategy.ZERO2, Strategy.ZERO3)
    # Whoever has this transformers is unlikely to have the newest accelerate, which is what is assumed.
    ranges = [
        versions
        for versions in faults.NO_SYNC_ASSERTS
        if versions.package != "accelerate" or "accelerate" in job.stack.stated
    ]
    if shards_gradients and job.batch.accumulation_steps > 1 and job.stack.has(*ranges):
        yield DEEPSPEED_NO_SYNC.found(
            f"{job.stack.label('transformers')} accumulates under no_sync, which "
            f"{job.stack.label('deepspeed')} rejects from ZeRO stage 2",
            help=f"pip install transformers=={faults.NO_SYNC_ASSERTS[1].before}",
            keys=["gradient_accumulation_steps", "launch.strategy"],
            severity=None if {"transformers", "deepspeed"} <= job.stack.stated else Severity.WARNING,
        )


@check
def idle_vision_tower(context: CheckContext) -> Iterator[Finding]:
    job, model, text = context.job, context.facts.model, context.facts.text
    is_ddp = job.ranks > 1 and job.sharding.is_plain_ddp
    is_text_only = text.data and text.data.train and not text.has_images
    # A script of the user's may freeze the tower, and adapters may not reach it.
    trains_the_tower = model and model.has_vision and job.script.is_trls_own and not uses_peft(job)
    if not (is_ddp and is_text_only and trains_the_tower and job.stack.has(trl.SCRIPT_LOADS_THE_VISION_TOWER)):
        return
    key, checkpointing = "ddp_find_unused_parameters", checkpointing_of(job)
    looks = job.value(key)
    if looks is None:
        looks = checkpointing is None or job.stack.has(trl.TRAINER_FINDS_UNUSED_PARAMETERS)
    is_reentrant = checkpointing is not None and checkpointing.is_reentrant
    if looks and not is_reentrant:
        return
    sets = {key: True, **(checkpointing.flipped if checkpointing and is_reentrant else {})}
    yield IDLE_VISION_TOWER.found(
        "no prompt has an image, so plain data parallel would wait for gradients that the vision tower never gets",
        help=f"Set {key}: true{' and use_reentrant: false' * is_reentrant}.",
        keys=[key, "launch.strategy"],
        correction=Change("DDP passes over the idle vision tower", sets),
    )


def switch_to(job: Job, strategy: Strategy, reason: str) -> Change | None:
    return None if job.launcher_config.launcher_is_fixed else Change(reason, {"launch.strategy": strategy.value})
