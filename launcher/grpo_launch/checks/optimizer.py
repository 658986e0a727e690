"""Settings under which the update is not the one that the recipe names."""

from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.safety import loss_name, optimizer_name
from grpo_launch.config.sharding import Strategy, is_offloaded
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import optimizers
from grpo_launch.upstream.safe_corrections import NEED_MATRICES, TOKEN_NORMALISED_LOSSES
from grpo_launch.upstream.trl import LIGER_COUNTS_THE_STEPS_TOKENS

OFFLOAD_REPLACES_OPTIMIZER = Rule(
    "offload-replaces-optimizer",
    Severity.ERROR,
    cause="To offload an optimizer that DeepSpeed has no CPU version of, accelerate swaps it for Adam with coupled "
    "weight decay. It is a warning where that is the same rule, as for a quantized AdamW without weight decay, or "
    "where a script's optimizer is not known.",
    fix="Set launch.offload: none, or optim: adamw_torch.",
    depends_on=(Dependency.SETTINGS,),
)
FLATTENED_OPTIMIZER = Rule(
    "flattened-optimizer",
    Severity.ERROR,
    cause="ZeRO and FSDP1 hand the optimizer flat partitions. Adafactor, GaLore and APOLLO work on matrices, and so "
    "compute another update or fail.",
    fix="Use launch.strategy: ddp, or another optim.",
    depends_on=(Dependency.SETTINGS,),
)
DEPENDS_ON_MICRO_BATCH = Rule(
    "depends-on-micro-batch",
    Severity.WARNING,
    cause="LOMO steps in every backward pass, and under older releases of TRL Liger normalises dapo, cispo and vespo "
    "by each micro-batch. Accumulating then differs from one large batch.",
    fix="Set gradient_accumulation_steps: 1, or use another optimizer or loss.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def offloaded_optimizer(context: CheckContext) -> Iterator[Finding]:
    job, config = context.job, context.job.sharding.deepspeed
    is_swapped = is_offloaded(config, "optimizer") and config.get("zero_force_ds_cpu_optimizer", True)
    if not is_swapped or "optimizer" in config or job.settings.use_cpu:
        return
    if (name := optimizer_name(job)) in optimizers.HAVE_A_CPU_VERSION:
        return
    if job.script.own_optimizer not in (None, *optimizers.NAMES_OF_TORCHS_CLASSES.values()):
        yield OFFLOAD_REPLACES_OPTIMIZER.found(
            f"with offload, accelerate replaces the optimizer {name} by one of DeepSpeed's, which computes another "
            "update unless it is a 32-bit Adam, AdamW, Adagrad or Lion",
            help='Set launch.offload: none, or "zero_force_ds_cpu_optimizer": false in the DeepSpeed JSON.',
            keys=["launch.offload"],
            severity=Severity.WARNING,
        )
        return
    is_the_same_rule = name in optimizers.ADAMW_VARIANTS and not job.value("weight_decay")
    can_stay = not (is_the_same_rule or job.launcher_config.launcher_is_fixed)
    yield OFFLOAD_REPLACES_OPTIMIZER.found(
        f"with offload, accelerate replaces {name} by DeepSpeed's 32-bit Adam"
        + ("" if is_the_same_rule else ", which computes another update"),
        keys=["optim", "launch.offload"],
        severity=Severity.WARNING if is_the_same_rule else None,
        correction=Change(f"the optimizer stays {name}", {"launch.offload": "none"}) if can_stay else None,
    )


@check
def flattened_optimizer(context: CheckContext) -> Iterator[Finding]:
    job, strategy = context.job, context.job.sharding.strategy
    is_flat = (strategy.is_deepspeed or strategy is Strategy.FSDP1) and not job.settings.use_cpu
    if is_flat and (name := optimizer_name(job)) in NEED_MATRICES:
        yield FLATTENED_OPTIMIZER.found(
            f"{strategy.value} hands {name} flat partitions instead of matrices, so it computes another update",
            keys=["optim", "launch.strategy"],
        )


@check
def accumulation(context: CheckContext) -> Iterator[Finding]:
    job, key = context.job, "gradient_accumulation_steps"
    if (steps := job.batch.accumulation_steps) == 1:
        return
    name = optimizer_name(job)
    if name.endswith("_layerwise"):
        message = f"transformers rejects {name} beside {key}: {steps}"
        yield REJECTED_SETTINGS.found(message, help=f"Set {key}: 1, or drop _layerwise.", keys=["optim", key])
    if name in optimizers.STEP_IN_EVERY_BACKWARD_PASS:
        message = f"{name} updates the weights after each micro-batch, not once in {steps}"
        yield DEPENDS_ON_MICRO_BATCH.found(message, keys=["optim", key])
    loss = job.settings.loss_type
    is_ligers = loss in TOKEN_NORMALISED_LOSSES and loss_name(job) == f"liger {loss}"
    if is_ligers and not job.stack.has(LIGER_COUNTS_THE_STEPS_TOKENS):
        yield DEPENDS_ON_MICRO_BATCH.found(
            f"on {job.stack.label('trl')}, Liger normalises {loss} by each micro-batch's tokens instead of the step's",
            help=f"Use trl {LIGER_COUNTS_THE_STEPS_TOKENS.since} or later, or do without Liger.",
            keys=["use_liger_loss" if job.value("use_liger_loss") else "use_liger_kernel", "loss_type", key],
        )
