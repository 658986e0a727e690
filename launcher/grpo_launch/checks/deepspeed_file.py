"""The DeepSpeed JSON against the recipe. Source: transformers' integrations/deepspeed.py, accelerate's plugin."""

from collections.abc import Iterator
from typing import Any

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.bad_setting import BAD_LAUNCH_SETTING
from grpo_launch.config.deepspeed import INLINE_KEYS, batch_values
from grpo_launch.config.dotted import leaves, value_at
from grpo_launch.config.job import Job
from grpo_launch.config.sharding import AUTO, Strategy
from grpo_launch.estimate.memory.training.loading import has_reference_model
from grpo_launch.findings import Change, Dependency, Finding, Place, Rule, Severity, Skipped, Workaround
from grpo_launch.spelling import near_miss
from grpo_launch.upstream import trl
from grpo_launch.upstream.key import show
from grpo_launch.upstream.transformers import DEEPSPEED_PRECISION_IS_THE_LAUNCHERS

DEEPSPEED_DISAGREES = Rule(
    "deepspeed-disagrees",
    Severity.ERROR,
    cause="The DeepSpeed settings fix a value that the recipe sets differently. transformers stops on that, but only "
    "after the model and vLLM have loaded.",
    fix='Write "auto" for it in the DeepSpeed settings, or make the two agree.',
    depends_on=(Dependency.SETTINGS,),
)
WEIGHTS_NOT_SAVED = Rule(
    "zero3-saves-no-weights",
    Severity.WARNING,
    cause="ZeRO-3 saves only its own shards unless it is told to gather the weights, so no loadable model results.",
    fix="Set zero3_save_16bit_model: true in the accelerate file, or stage3_gather_16bit_weights_on_model_save in the "
    "DeepSpeed JSON. Shards that are already saved convert with zero_to_fp32.py.",
)
PRECISION_SET_TOO_LATE = Rule(
    "deepspeed-precision-too-late",
    Severity.WARNING,
    cause="transformers 4.57 gives DeepSpeed the launcher's precision, not the config's, and then stops on the "
    "difference. The launcher cannot know a precision that the script chooses.",
    fix="A workaround passes the config's precision on in time. Naming --mixed_precision makes it unnecessary.",
)
FROZEN_MODEL_OPTIMIZER = Rule(
    "frozen-model-optimizer",
    Severity.ERROR,
    cause="This release of TRL starts the reference and reward models with the policy's DeepSpeed JSON. Its optimizer "
    "and scheduler are then built for a model that is never trained, which crashes or wastes memory.",
    fix="Delete optimizer and scheduler from the DeepSpeed JSON, so that the recipe's are used; or upgrade TRL.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
MISSPELT_ZERO_KEY = Rule(
    "misspelt-deepspeed-key",
    Severity.ERROR,
    cause="zero_optimization holds a misspelt key. DeepSpeed rejects it, but only once the model has loaded.",
    fix="Correct its spelling.",
)

# DeepSpeed's runtime/zero/config.py. Releases add to these, so only a near miss of one is reported.
_ZERO_KEYS = frozenset(
    """allgather_bucket_size allgather_partitions allgather_sequential contiguous_gradients cpu_offload
    cpu_offload_param cpu_offload_use_pin_memory elastic_checkpoint gather_16bit_weights_on_model_save
    ignore_unused_parameters load_from_fp32_weights max_live_parameters max_reuse_distance memory_efficient_linear
    model_persistence_threshold module_granularity_threshold offload_optimizer offload_param overlap_comm
    param_persistence_threshold prefetch_bucket_size reduce_bucket_size reduce_scatter round_robin_gradients stage
    stage3_allgather_sequential stage3_gather_16bit_weights_on_model_save stage3_gather_fp16_weights_on_model_save
    stage3_max_live_parameters stage3_max_reuse_distance stage3_model_persistence_threshold
    stage3_module_granularity_threshold stage3_param_persistence_threshold stage3_prefetch_bucket_size sub_group_size
    zero_hpz_partition_size zero_quantized_gradients zero_quantized_nontrainable_weights
    zero_quantized_weights""".split()  # noqa: SIM905
)
_ACCUMULATION = "gradient_accumulation_steps"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_BATCH_KEYS = {
    _MICRO_BATCH: ("per_device_train_batch_size",),
    _ACCUMULATION: (_ACCUMULATION,),
    "train_batch_size": ("per_device_train_batch_size", _ACCUMULATION),
}
_SAME_AS = {
    "gradient_clipping": "max_grad_norm",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
}
_FILLED_IN = {
    *_BATCH_KEYS,
    *_SAME_AS,
    *(dotted_key for dotted_key, _ in INLINE_KEYS.values()),
    *("bf16.enabled", "fp16.enabled", "amp.enabled", "amp.opt_level", "optimizer.params.betas"),
    *(f"scheduler.params.{name}" for name in ("warmup_min_lr", "warmup_num_steps", "total_num_steps")),
    "zero_optimization.reduce_bucket_size",
    "zero_optimization.stage3_prefetch_bucket_size",
    "zero_optimization.stage3_param_persistence_threshold",
}
_DERIVED = {"train_batch_size": "batch over all ranks and accumulation", "optimizer.params.betas": "pair of Adam betas"}


@check
def deepspeed_values(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    if not job.sharding.deepspeed or job.settings.use_cpu:
        return
    for dotted_key, expected, keys in _what_the_recipe_sets(job):
        literal = value_at(job.sharding.deepspeed, dotted_key)
        if expected is None or literal in (None, AUTO, expected):
            continue
        source = _DERIVED.get(dotted_key, keys[0])
        yield DEEPSPEED_DISAGREES.found(
            f"DeepSpeed's {dotted_key} is {show(literal)}, but the recipe's {source} is {show(expected)}",
            keys=keys,
            place=place_in_json(job, dotted_key),
            # `accelerate config` writes an accumulation of 1 into every file, so that one states no intent.
            correction=follow_the_recipe(dotted_key) if (dotted_key, literal) == (_ACCUMULATION, 1) else None,
            suggestion=follow_the_recipe(dotted_key),
        )
    yield from _missing_accumulation(job)
    yield from _precision_of_the_launcher(job)


@check
def deepspeed_can_be_filled_in(context: CheckContext) -> Iterator[Finding]:
    job, config = context.job, context.job.sharding.deepspeed
    if not config or job.settings.use_cpu:
        return
    for dotted_key, value in leaves(config):
        if value == AUTO and dotted_key not in _FILLED_IN:
            yield BAD_LAUNCH_SETTING.found(
                f'nothing fills in the "auto" of DeepSpeed\'s {dotted_key}, and accelerate stops on it',
                help="Give it a value, or delete it.",
                keys=[dotted_key],
                place=place_in_json(job, dotted_key),
            )
    if not config.keys() & {_MICRO_BATCH, "train_batch_size"}:
        yield DEEPSPEED_DISAGREES.found(
            f"the DeepSpeed JSON has neither {_MICRO_BATCH} nor train_batch_size, and DeepSpeed needs one",
            help=f'Add "{_MICRO_BATCH}": "auto" to it.',
            keys=["per_device_train_batch_size"],
            correction=follow_the_recipe(_MICRO_BATCH),
        )


@check
def precision_chosen_in_code(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    is_unknown = Dependency.SETTINGS in job.script.overrides and job.launcher_config.mixed_precision in (None, "no")
    is_left_open = value_at(job.sharding.deepspeed, "bf16.enabled") in (None, AUTO)
    is_the_launchers = job.sharding.deepspeed and not job.value("deepspeed")
    if is_unknown and is_left_open and is_the_launchers and job.stack.has(DEEPSPEED_PRECISION_IS_THE_LAUNCHERS):
        yield PRECISION_SET_TOO_LATE.found(
            f"on {job.stack.label('transformers')}, DeepSpeed would not learn of a precision that the script chooses",
            keys=["launch.strategy"],
            workaround=Workaround("the config's precision is passed on as it is built", patch="early-precision"),
        )


@check
def deepspeed_stage(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    zero = job.sharding.deepspeed_section("zero_optimization")
    if job.sharding.deepspeed and job.sharding.strategy is Strategy.DDP:
        yield Skipped("memory", "DeepSpeed at stage 0 is budgeted as plain data parallel, without its master weights")
    for name in map(str, zero):
        if name not in _ZERO_KEYS and (meant := near_miss(name, _ZERO_KEYS)):
            place = place_in_json(job, f"zero_optimization.{name}")
            message = f"DeepSpeed has no zero_optimization.{name}"
            yield MISSPELT_ZERO_KEY.found(message, help=f"Did you mean {meant}?", keys=[name], place=place)
    gathers = any(value is True for name, value in zero.items() if str(name).endswith("weights_on_model_save"))
    if job.sharding.strategy is Strategy.ZERO3 and not gathers and not job.settings.use_cpu:
        yield WEIGHTS_NOT_SAVED.found(
            "ZeRO-3 is not told to gather the weights when it saves, so output_dir will hold shards and no model",
            place=place_in_json(job, "zero_optimization.stage"),
        )


@check
def frozen_models_get_no_optimizer(context: CheckContext) -> Iterator[Finding]:
    job, config = context.job, context.job.sharding.deepspeed
    if not value_at(config, "optimizer.type") or not job.stack.has(trl.FROZEN_MODELS_GET_THE_OPTIMIZER):
        return
    has_reward_model = job.value("reward_model_name_or_path") and not job.stack.has(trl.REWARD_MODEL_IS_LEFT_SHARDED)
    if not (has_reward_model or has_reference_model(job)):
        return
    model, key = ("reward", "reward_model_name_or_path") if has_reward_model else ("reference", "beta")
    steps = (value_at(config, f"scheduler.params.{name}") for name in ("warmup_num_steps", "total_num_steps"))
    crash = None
    if AUTO in steps:
        crash = 'stop on the scheduler\'s "auto" steps, which are not filled in yet'
    elif job.sharding.offload != "none" and job.sharding.strategy is not Strategy.ZERO3:
        crash = "stop, as that optimizer is the CPU's and the model is on the GPU"
    yield FROZEN_MODEL_OPTIMIZER.found(
        f"{job.stack.label('trl')} would build DeepSpeed's optimizer for the {model} model too, and "
        + (crash or "take more memory than this plan shows"),
        keys=[key, "deepspeed" if job.value("deepspeed") else "launch.config_file"],
        place=place_in_json(job, "optimizer.type"),
        severity=None if crash else Severity.WARNING,
    )


def _what_the_recipe_sets(job: Job) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    settings = job.settings
    batch = batch_values(settings.per_device_train_batch_size, settings.gradient_accumulation_steps, job.ranks)
    for name, value in batch.items():
        yield name, value, _BATCH_KEYS[name]
    for dotted_key, name in _SAME_AS.items():
        yield dotted_key, job.value(name), (name,)
    betas = ("adam_beta1", "adam_beta2")
    if all(name in job.keys for name in betas):
        yield "optimizer.params.betas", [job.value(name) for name in betas], betas
    for name in ("bf16", "fp16"):
        if name in job.keys:
            yield f"{name}.enabled", getattr(settings, name) or bool(job.value(f"{name}_full_eval")), (name,)


def _missing_accumulation(job: Job) -> Iterator[Finding]:
    steps = job.settings.gradient_accumulation_steps
    if _ACCUMULATION not in job.sharding.deepspeed and steps != 1:
        change = follow_the_recipe(_ACCUMULATION)
        yield DEEPSPEED_DISAGREES.found(
            f"the DeepSpeed JSON has no {_ACCUMULATION}, so accelerate gives it 1, but the recipe's is {steps}",
            help=f'Add "{_ACCUMULATION}": "auto" to the DeepSpeed JSON.',
            keys=[_ACCUMULATION],
            correction=change,
        )


def _precision_of_the_launcher(job: Job) -> Iterator[Finding]:
    """accelerate writes its mixed_precision into the JSON, where it then counts as a literal."""
    precision = job.launcher_config.mixed_precision
    is_left_open = value_at(job.sharding.deepspeed, f"{precision}.enabled") in (None, AUTO)
    if precision not in ("bf16", "fp16") or precision not in job.keys or job.value("deepspeed") or not is_left_open:
        return
    if not (job.settings.bf16 or job.settings.fp16 or job.value(f"{precision}_full_eval")):
        change = Change(f"as accelerate's mixed_precision: {precision} says", {precision: True})
        is_written = precision in job.recipe
        yield DEEPSPEED_DISAGREES.found(
            f"accelerate's mixed_precision turns {precision} on in DeepSpeed, but the recipe's {precision} is false",
            help=f"Set {precision}: true in the recipe, or mixed_precision: 'no' for accelerate.",
            keys=[precision],
            place=job.launcher_config.places.get("mixed_precision"),
            correction=None if is_written else change,
            suggestion=change if is_written else None,
        )


def follow_the_recipe(dotted_key: str) -> Change:
    return Change(f"DeepSpeed takes {dotted_key} from the recipe", {f"launch.deepspeed.{dotted_key}": AUTO})


def place_in_json(job: Job, dotted_key: str) -> Place | None:
    return job.places.get(f"launch.deepspeed.{dotted_key}") or job.launcher_config.places.get(f"deepspeed.{dotted_key}")
