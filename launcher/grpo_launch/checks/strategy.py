"""The strategy against the release, the precision and the other models of the run."""

import re
from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.registry import Outcome, Situation, check
from grpo_launch.findings import Change, Finding, Kind, Premise, Severity
from grpo_launch.memory.training.loading import has_reference_model, loading_of, uses_peft
from grpo_launch.recipe.bad_setting import BAD_LAUNCH_SETTING
from grpo_launch.recipe.checkpointing import checkpointing_of
from grpo_launch.recipe.fsdp import is_true
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.sharding import Strategy
from grpo_launch.stack import faults
from grpo_launch.stack.releases import Span

SHARDING_ON_CPU = Kind(
    "sharding-on-cpu",
    Severity.ERROR,
    cause="use_cpu turns DeepSpeed and FSDP off without a word, so every rank holds the whole model.",
    fix="Set launch.strategy: ddp, or drop use_cpu.",
)
OFFLOAD_UNSUPPORTED = Kind(
    "offload-unsupported",
    Severity.ERROR,
    cause="launch.offload asks for something that the strategy cannot do.",
    fix="`optimizer` needs zero1, zero2 or zero3. `all` needs zero3 or fsdp2.",
)
FSDP_UNSUPPORTED = Kind(
    "fsdp-unsupported",
    Severity.ERROR,
    cause="Under FSDP, this release of TRL cannot generate, send vLLM the weights, or wrap the reference model; or "
    "the optimizer cannot step.",
    fix="Where TRL is at fault, ZeRO-3 is used instead. It shards the same states.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
SHARDED_REWARD_MODEL = Kind(
    "sharded-reward-model",
    Severity.ERROR,
    cause="ZeRO-3 shards a reward model as it loads, and this release of TRL gives it no engine to gather it.",
    fix="Use ZeRO-2, or a later TRL.",
    premises=(Premise.SETTINGS, Premise.ENGINE),
)
FLOAT16_GRADIENTS = Kind(
    "float16-gradients",
    Severity.ERROR,
    cause="fp16 scales the loss, and torch refuses to unscale gradients that are float16 themselves. The run ends at "
    "its first optimizer step.",
    fix="ZeRO-2 is used, which keeps float32 master weights. Loading in float32 works too.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.LORA),
)
DEEPSPEED_NO_SYNC = Kind(
    "deepspeed-no-sync",
    Severity.ERROR,
    cause="This transformers accumulates gradients under no_sync, which DeepSpeed forbids when they are sharded.",
    fix="Upgrade transformers.",
    premises=(Premise.SETTINGS,),
)
SCHEDULER_LOSES_A_GROUP = Kind(
    "scheduler-loses-a-group",
    Severity.ERROR,
    cause="With adapters, the optimizer's group without weight decay is empty. DeepSpeed removes it after this "
    "transformers has built the scheduler, and this torch stops on the difference at the first step.",
    fix="FSDP2 is used instead. transformers 5.1 or later works too, and so does a torch before 2.10.",
    premises=(Premise.SETTINGS, Premise.LORA),
)
IDLE_VISION_TOWER = Kind(
    "idle-vision-tower",
    Severity.ERROR,
    cause="Prompts without images leave the vision tower without gradients. Plain data parallel waits for them, and "
    "stops in the second step.",
    fix="DDP is told to look for unused parameters, with the kind of checkpointing that allows it.",
    premises=(Premise.SETTINGS, Premise.MODEL, Premise.DATA),
)

_BY_LAYER = "TRANSFORMER_BASED_WRAP"
_LEAST_STRATEGY_FOR = {"optimizer": Strategy.ZERO2, "all": Strategy.ZERO3}


@check
def strategy_can_run(situation: Situation) -> Iterator[Outcome]:
    job = situation.job
    strategy, offload = job.sharding.strategy, job.launch.offload
    if job.settings.use_cpu and (job.sharding.deepspeed or strategy.is_fsdp):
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
def fsdp_works(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    strategy = job.sharding.strategy
    if not strategy.is_fsdp:
        return
    faults_here = [(span, what) for span, what in _fsdp_hazards(job) if job.stack.has(span)]
    if faults_here:
        span, what = faults_here[-1]
        yield FSDP_UNSUPPORTED.found(
            f"under {strategy.value.upper()}, {job.stack.label('trl')} cannot {what}",
            help=f"Use launch.strategy: zero3, or trl {span.before} or later.",
            keys=["launch.strategy", "use_vllm"] if job.engine else ["launch.strategy"],
            correction=_switch(job, Strategy.ZERO3, "it shards the same states, and works on this release"),
        )
    if strategy is Strategy.FSDP2 and job.value("optim") == "adafactor":
        # Not corrected: ZeRO flattens the weights, so Adafactor would no longer factor them.
        yield FSDP_UNSUPPORTED.found(
            "transformers' Adafactor keeps plain tensors, which cannot be added to the sharded gradients of FSDP2",
            help="Use launch.strategy: ddp, or another optim.",
            keys=["optim", "launch.strategy"],
        )


@check
def fsdp_settings(situation: Situation) -> Iterator[Finding]:
    job, model, fsdp = situation.job, situation.facts.model, situation.job.sharding.fsdp
    if is_true(fsdp.get(key := "fsdp_activation_checkpointing")) and job.settings.gradient_checkpointing:
        ours = "activation_checkpointing" if job.value("activation_checkpointing") else "gradient_checkpointing"
        both = {name: False for name in (ours, "gradient_checkpointing") if name == ours or name in job.recipe}
        yield REJECTED_SETTINGS.found(
            f"transformers rejects {ours} beside {key}",
            help=f"Set {ours}: false.",
            keys=[ours, key],
            place=job.inherited.places.get(key),
            correction=Change("FSDP checkpoints the activations itself", both),
        )
    family = model.architecture.removesuffix("ForCausalLM") if model and "auto_map" not in model.config else ""
    if not model or family in ("", model.architecture) or str(fsdp.get("fsdp_auto_wrap_policy")).upper() != _BY_LAYER:
        return
    for name in re.findall(r"\w+DecoderLayer", str(fsdp.get(key := "fsdp_transformer_layer_cls_to_wrap"))):
        if not name.lower().startswith(family.lower()):
            yield BAD_LAUNCH_SETTING.found(
                f"FSDP is to wrap {name}, but the model is a {model.architecture}",
                help=f"Delete {key}: the model names its own layers.",
                keys=[key, "model_name_or_path"],
                place=job.inherited.places.get(key),
            )


@check
def best_model_can_be_loaded(situation: Situation) -> Iterator[Finding]:
    job, keys = situation.job, ("save_only_model", "load_best_model_at_end")
    if (job.sharding.deepspeed or job.sharding.strategy.is_fsdp) and all(map(job.value, keys)):
        yield REJECTED_SETTINGS.found(
            f"under DeepSpeed and FSDP, transformers rejects {' beside '.join(keys)}", help="Keep one.", keys=keys
        )


@check
def sharded_reward_model(situation: Situation) -> Iterator[Finding]:
    job, span = situation.job, faults.REWARD_MODEL_IS_LEFT_SHARDED
    if job.sharding.strategy is Strategy.ZERO3 and job.value("reward_model_name_or_path") and job.stack.has(span):
        yield SHARDED_REWARD_MODEL.found(
            f"under ZeRO-3, {job.stack.label('trl')} would call the reward model with its weights still sharded",
            help=f"Use launch.strategy: zero2, or trl {span.before} or later.",
            keys=["reward_model_name_or_path", "launch.strategy"],
            correction=_switch(job, Strategy.ZERO2, "it leaves the reward model whole"),
        )


@check
def float16_gradients(situation: Situation) -> Iterator[Finding]:
    job, model = situation.job, situation.facts.model
    has_master_weights = job.sharding.deepspeed or job.sharding.strategy.is_fsdp or uses_peft(job)
    if not (model and job.settings.fp16) or has_master_weights or job.settings.use_cpu:
        return
    if loading_of(job, model).dtype == "float16":
        yield FLOAT16_GRADIENTS.found(
            "fp16 needs float32 weights to train, but the model loads in float16",
            help="Load the model in float32, or use launch.strategy: zero2.",
            keys=["fp16", "dtype"],
            correction=_switch(job, Strategy.ZERO2, "it keeps float32 master weights"),
        )


@check
def deepspeed_no_sync(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    shards_gradients = job.sharding.strategy in (Strategy.ZERO2, Strategy.ZERO3)
    # Whoever has this transformers is unlikely to have the newest accelerate, which is what is assumed.
    spans = [
        span for span in faults.NO_SYNC_ASSERTS if span.package != "accelerate" or "accelerate" in job.stack.stated
    ]
    if shards_gradients and job.batch.accumulation_steps > 1 and job.stack.has(*spans):
        yield DEEPSPEED_NO_SYNC.found(
            f"{job.stack.label('transformers')} accumulates under no_sync, which "
            f"{job.stack.label('deepspeed')} rejects from ZeRO stage 2",
            help=f"pip install transformers=={faults.NO_SYNC_ASSERTS[1].before}",
            keys=["gradient_accumulation_steps", "launch.strategy"],
            severity=None if {"transformers", "deepspeed"} <= job.stack.stated else Severity.WARNING,
        )


@check
def scheduler_keeps_its_groups(situation: Situation) -> Iterator[Finding]:
    job, config = situation.job, situation.job.sharding.deepspeed
    # With either section, or with offload, the scheduler never sees the optimizer that DeepSpeed trims.
    shares_the_optimizer = config and not config.keys() & {"optimizer", "scheduler"} and job.sharding.offload == "none"
    trains_only_adapters = uses_peft(job) and not job.value("lora_modules_to_save")
    if not (shares_the_optimizer and trains_only_adapters and job.stack.has(*faults.SCHEDULER_COUNTS_GROUPS_EARLY)):
        return
    if job.stack.stated.isdisjoint({"torch", "vllm"}):  # vLLM pins torch; without either, any torch may be meant
        return
    is_certain = {"torch", "transformers"} <= job.stack.stated and job.script.is_trls_own
    to_fsdp2 = _switch(job, Strategy.FSDP2, "it leaves the optimizer's groups alone") if is_certain else None
    if to_fsdp2 and any(job.stack.has(span) for span, _ in _fsdp_hazards(job.changed(to_fsdp2))):
        to_fsdp2 = None
    yield SCHEDULER_LOSES_A_GROUP.found(
        f"with adapters under DeepSpeed, the scheduler of {job.stack.label('transformers')} fails on "
        f"{job.stack.label('torch')}",
        help="Use launch.strategy: fsdp2 or ddp, or transformers 5.1 or later.",
        keys=["use_peft", "launch.strategy"],
        severity=None if is_certain else Severity.WARNING,
        correction=to_fsdp2,
    )


@check
def idle_vision_tower(situation: Situation) -> Iterator[Finding]:
    job, model, text = situation.job, situation.facts.model, situation.facts.text
    is_ddp = job.ranks > 1 and job.sharding.is_plain_ddp
    is_text_only = text.data and text.data.train and not text.has_images
    # A script of the user's may freeze the tower, and adapters may not reach it.
    trains_the_tower = model and model.has_vision and job.script.is_trls_own and not uses_peft(job)
    if not (is_ddp and is_text_only and trains_the_tower and job.stack.has(faults.SCRIPT_LOADS_THE_VISION_TOWER)):
        return
    key, checkpointing = "ddp_find_unused_parameters", checkpointing_of(job)
    looks = job.value(key)
    if looks is None:
        looks = checkpointing is None or job.stack.has(faults.TRAINER_FINDS_UNUSED_PARAMETERS)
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


def _fsdp_hazards(job: Job) -> Iterator[tuple[Span, str]]:
    """What the job asks of FSDP, each with the releases that fail at it, in the order in which they were mended."""
    if job.sharding.strategy is Strategy.FSDP1:
        yield faults.FSDP_IS_NEVER_GATHERED, "send vLLM the weights" if job.engine else "gather the weights to generate"
        return
    if job.engine:
        yield faults.VLLM_SYNC_LACKS_FSDP2, "send vLLM the weights"
        if uses_peft(job):
            yield faults.FSDP2_SYNC_KEEPS_ADAPTER_NAMES, "send vLLM the weights of a model with adapters"
    if has_reference_model(job):
        yield faults.REFERENCE_IS_WRAPPED_AS_FSDP1, "wrap the reference model that a beta above 0 needs"


def _switch(job: Job, strategy: Strategy, reason: str) -> Change | None:
    return None if job.inherited.launcher_is_fixed else Change(reason, {"launch.strategy": strategy.value})
