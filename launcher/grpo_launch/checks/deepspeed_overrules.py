"""What DeepSpeed puts in the place of the recipe's settings and the model's precision, without a word."""

from collections.abc import Iterator

from grpo_launch.checks.deepspeed_file import follow_the_recipe, place_in_json
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.safety import clipping_by_default, optimizer_name
from grpo_launch.config.dotted import value_at
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import is_mixed_precision
from grpo_launch.findings import Dependency, Finding, Rule, Severity, Workaround
from grpo_launch.upstream import deepspeed, optimizers
from grpo_launch.upstream.safe_corrections import DEEPSPEED_ADAM

DEEPSPEED_OVERRULES = Rule(
    "deepspeed-overrules",
    Severity.ERROR,
    cause="DeepSpeed clips as its JSON says, and an optimizer or scheduler there replaces the recipe's. Nothing tells "
    "of the difference. It is a warning where the recipe only has a default.",
    fix='A value that the JSON lacks is added as "auto". Delete an optimizer or scheduler from one of the two files.',
    depends_on=(Dependency.SETTINGS,),
)
ROPE_LOSES_PRECISION = Rule(
    "rope-loses-precision",
    Severity.WARNING,
    cause="Older releases of DeepSpeed cast the frequencies of rotary embeddings to 16 bits with the weights. The "
    "trainer then sees other positions than vLLM and the saved model do.",
    fix="A workaround keeps them in float32, as later releases do.",
)


@check
def overruled_settings(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.sharding.deepspeed and not job.settings.use_cpu:
        yield from _clipping(job)
        yield from _optimizer(job)
        yield from _scheduler(job)


@check
def rope_precision(context: CheckContext) -> Iterator[Finding]:
    job, versions = context.job, deepspeed.DEEPSPEED_CASTS_BUFFERS
    is_cast = is_mixed_precision(job) or Dependency.SETTINGS in job.script.overrides
    if job.sharding.deepspeed and is_cast and job.stack.has(versions) and not job.settings.use_cpu:
        yield ROPE_LOSES_PRECISION.found(
            f"{job.stack.label('deepspeed')} would round the frequencies of rotary embeddings to 16 bits",
            help=f"deepspeed {versions.before} and later need no workaround.",
            keys=["launch.strategy"],
            workaround=Workaround("RoPE's inv_freq stays in float32", patch="float32-rope"),
        )


def _clipping(job: Job) -> Iterator[Finding]:
    norm, wanted = clipping_by_default(job), job.value("max_grad_norm")
    if wanted is None or norm in (None, wanted):
        return
    is_written = _is_written(job, "max_grad_norm")
    yield DEEPSPEED_OVERRULES.found(
        f"the DeepSpeed JSON has no gradient_clipping, so {job.stack.label('deepspeed')} "
        f"{f'clips at {norm:g}' if norm else 'never clips'}, although max_grad_norm is {wanted:g}",
        help='Add "gradient_clipping": "auto" to the DeepSpeed JSON.',
        keys=["max_grad_norm"],
        severity=None if is_written else Severity.WARNING,
        correction=follow_the_recipe("gradient_clipping") if is_written else None,
    )


def _optimizer(job: Job) -> Iterator[Finding]:
    config = job.sharding.deepspeed
    if not (kind := value_at(config, "optimizer.type")):
        return
    is_adam = optimizer_name(job) in DEEPSPEED_ADAM
    if _is_written(job, "optim") and not (is_adam and job.value("optim") in optimizers.FLOAT32_ADAMW):
        optim = job.value("optim")
        yield DEEPSPEED_OVERRULES.found(
            f"the DeepSpeed JSON's optimizer, {kind}, replaces the recipe's {optim}",
            help="Delete optimizer from the DeepSpeed JSON, or optim from the recipe.",
            keys=["optim"],
            place=place_in_json(job, "optimizer.type"),
            severity=Severity.WARNING if is_adam and optim in optimizers.ADAMW_VARIANTS else None,
        )
    is_l2 = optimizer_name(job) == "deepspeed adam" and value_at(config, "optimizer.params.adam_w_mode") is False
    if is_l2 and _is_written(job, "weight_decay") and job.value("weight_decay"):
        yield DEEPSPEED_OVERRULES.found(
            "the DeepSpeed JSON turns adam_w_mode off, so weight_decay is an L2 penalty, and not AdamW's decay",
            help="Delete adam_w_mode from the DeepSpeed JSON, unless you mean plain Adam.",
            keys=["weight_decay"],
            place=place_in_json(job, "optimizer.params.adam_w_mode"),
            severity=None if _is_written(job, "optim") else Severity.WARNING,
        )
    yield from _left_out(job, "optimizer", "lr", "learning_rate")
    yield from _left_out(job, "optimizer", "weight_decay", "weight_decay")
    if is_adam:
        yield from _left_out(job, "optimizer", "eps", "adam_epsilon")
        yield from _left_out(job, "optimizer", "betas", "adam_beta1", "adam_beta2")


def _scheduler(job: Job) -> Iterator[Finding]:
    kind, key = value_at(job.sharding.deepspeed, "scheduler.type"), "lr_scheduler_type"
    if kind and _is_written(job, key) and job.value(key) not in deepspeed.DEEPSPEED_SCHEDULERS.get(str(kind), ()):
        yield DEEPSPEED_OVERRULES.found(
            f"the DeepSpeed JSON's scheduler, {kind}, replaces the recipe's {job.value(key)}",
            help=f"Delete scheduler from the DeepSpeed JSON, or {key} from the recipe.",
            keys=[key],
            place=place_in_json(job, "scheduler.type"),
        )
    if (name := deepspeed.SCHEDULERS_OWN_RATES.get(str(kind))) and _is_written(job, "learning_rate"):
        rate, wanted = value_at(job.sharding.deepspeed, f"scheduler.params.{name}"), job.value("learning_rate")
        if rate != wanted:
            yield DEEPSPEED_OVERRULES.found(
                f"the DeepSpeed JSON's scheduler, {kind}, follows its {name}, and not the learning_rate of {wanted:g}",
                help=f"Give {name} the same value, or delete learning_rate from the recipe.",
                keys=["learning_rate"],
                place=place_in_json(job, "scheduler.type"),
            )
    if (versions := deepspeed.SCHEDULERS_WITH_A_DEFAULT_RATE.get(str(kind))) and job.stack.has(versions):
        yield from _left_out(job, "scheduler", "warmup_max_lr", "learning_rate")
    if str(kind) in deepspeed.DEEPSPEED_SCHEDULERS:
        yield from _left_out(job, "scheduler", "warmup_num_steps", "warmup_steps", "warmup_ratio")


def _left_out(job: Job, section: str, name: str, *keys: str) -> Iterator[Finding]:
    """A parameter that the JSON lacks, and for which the recipe has written one of `keys`."""
    written = [key for key in keys if _is_written(job, key) and (job.value(key) or key == "learning_rate")]
    if written and value_at(job.sharding.deepspeed, dotted_key := f"{section}.params.{name}") is None:
        yield DEEPSPEED_OVERRULES.found(
            f"the DeepSpeed JSON's {section} has no {name}, so it takes its own default instead of {written[0]}",
            help=f'Add "{name}": "auto" to its params.',
            keys=written,
            correction=follow_the_recipe(dotted_key),
        )


def _is_written(job: Job, key: str) -> bool:
    return key in job.recipe and key in job.keys
