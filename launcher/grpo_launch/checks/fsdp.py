"""FSDP's settings against the model, and the releases on which it fails."""

import re
from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.bad_setting import BAD_LAUNCH_SETTING
from grpo_launch.config.fsdp import is_true
from grpo_launch.config.sharding import LOADS_ON_RANK_ZERO, Strategy
from grpo_launch.estimate.memory.training.loading import has_reference_model
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream.accelerate import wraps_by_layer
from grpo_launch.upstream.transformers import ONLY_RANK_ZERO_LOADS

FSDP_UNSUPPORTED = Rule(
    "fsdp-unsupported",
    Severity.ERROR,
    cause="Under FSDP, this release of TRL cannot generate, send vLLM the weights, or wrap the reference model; or "
    "the optimizer cannot step.",
    fix="Where TRL is at fault, ZeRO-3 is used instead. It shards the same states.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
EMPTY_FROZEN_MODEL = Rule(
    "fsdp-empty-frozen-model",
    Severity.ERROR,
    cause="With fsdp_cpu_ram_efficient_loading, older releases of transformers load weights on rank 0 alone, and FSDP2 "
    "broadcasts only the policy's. Reference and reward models stay empty elsewhere, and the run saves NaN.",
    fix="Every rank loads the weights.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def fsdp_works(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    strategy = job.sharding.strategy
    if strategy is Strategy.FSDP2 and job.value("optim") == "adafactor":
        # Not corrected: ZeRO flattens the weights, so Adafactor would no longer factor them.
        yield FSDP_UNSUPPORTED.found(
            "transformers' Adafactor keeps plain tensors, which cannot be added to the sharded gradients of FSDP2",
            help="Use launch.strategy: ddp, or another optim.",
            keys=["optim", "launch.strategy"],
        )


@check
def fsdp_settings(context: CheckContext) -> Iterator[Finding]:
    job, model, fsdp = context.job, context.facts.model, context.job.sharding.fsdp
    if is_true(fsdp.get(key := "fsdp_activation_checkpointing")) and job.settings.gradient_checkpointing:
        ours = "activation_checkpointing" if job.value("activation_checkpointing") else "gradient_checkpointing"
        both = {name: False for name in (ours, "gradient_checkpointing") if name == ours or name in job.recipe}
        yield REJECTED_SETTINGS.found(
            f"transformers rejects {ours} beside {key}",
            help=f"Set {ours}: false.",
            keys=[ours, key],
            place=job.launcher_config.places.get(key),
            correction=Change("FSDP checkpoints the activations itself", both),
        )
    family = model.architecture.removesuffix("ForCausalLM") if model and "auto_map" not in model.config else ""
    if not model or family in ("", model.architecture) or not wraps_by_layer(fsdp):
        return
    for name in re.findall(r"\w+DecoderLayer", str(fsdp.get(key := "fsdp_transformer_layer_cls_to_wrap"))):
        if not name.lower().startswith(family.lower()):
            yield BAD_LAUNCH_SETTING.found(
                f"FSDP is to wrap {name}, but the model is a {model.architecture}",
                help=f"Delete {key}: the model names its own layers.",
                keys=[key, "model_name_or_path"],
                place=job.launcher_config.places.get(key),
            )


@check
def frozen_models_are_loaded(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.sharding.strategy is not Strategy.FSDP2 or job.ranks_per_machine == 1:
        return
    # accelerate's launcher turns it on by default, and transformers' own `fsdp` key does not.
    by_default = job.launcher_config.accelerate.get("distributed_type") == "FSDP"
    if not (is_true(job.sharding.fsdp.get(LOADS_ON_RANK_ZERO, by_default)) and job.stack.has(ONLY_RANK_ZERO_LOADS)):
        return
    has_reward_model = job.value("reward_model_name_or_path") or context.facts.reward_models
    if has_reward_model or has_reference_model(job):
        model, key = ("reward", "reward_model_name_or_path") if has_reward_model else ("reference", "beta")
        everywhere = Change(f"every rank loads the {model} model", {f"launch.fsdp.{LOADS_ON_RANK_ZERO}": False})
        yield EMPTY_FROZEN_MODEL.found(
            f"with {LOADS_ON_RANK_ZERO}, {job.stack.label('transformers')} leaves the {model} model empty on ranks "
            "above 0",
            help=f"Set {LOADS_ON_RANK_ZERO}: false, or use transformers {ONLY_RANK_ZERO_LOADS.before} or later.",
            keys=[LOADS_ON_RANK_ZERO, key],
            place=job.launcher_config.places.get(LOADS_ON_RANK_ZERO),
            correction=None if job.launcher_config.launcher_is_fixed else everywhere,
        )
