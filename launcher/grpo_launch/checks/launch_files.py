"""The accelerate file, the launcher's flags and `launch:`, against each other."""

from collections.abc import Iterator

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.accelerate import FILE_KEYS, TYPE_FLAGS
from grpo_launch.config.deepspeed import INLINE_KEYS
from grpo_launch.config.flags import last_flag
from grpo_launch.config.launchers import ACCELERATE, Launcher
from grpo_launch.findings import Change, Rule, Severity, Skipped
from grpo_launch.spelling import near_miss

UNKNOWN_ACCELERATE_KEY = Rule(
    "unknown-accelerate-key",
    Severity.ERROR,
    cause="The accelerate file has a key that accelerate rejects or, inside deepspeed_config, silently passes over.",
    fix="Correct its spelling, or delete it.",
)
ACCELERATE_CONFLICT = Rule(
    "accelerate-conflict",
    Severity.ERROR,
    cause="The accelerate file names a DeepSpeed JSON and also sets something that belongs in it, which accelerate "
    "rejects in every rank.",
    fix="Delete those keys from the accelerate file, and set them in the JSON.",
)
STRATEGY_OVERRULED = Rule(
    "strategy-overruled",
    Severity.WARNING,
    cause="Two places choose how the model is sharded, and one silently loses. With --multi_gpu, for one, accelerate "
    "does not read the file's distributed_type.",
    fix="Choose the strategy in one place.",
)
LAUNCHER_FIXES_RANKS = Rule(
    "launcher-fixes-ranks",
    Severity.ERROR,
    cause="launch.num_processes differs from the number of ranks that the command itself starts.",
    fix="Change the command, or drop launch.num_processes.",
)

_DEEPSPEED_KEYS = (
    *INLINE_KEYS,
    *("zero3_init_flag", "deepspeed_config_file", "deepspeed_multinode_launcher", "deepspeed_hostfile"),
    *("deepspeed_exclusion_filter", "deepspeed_inclusion_filter", "deepspeed_moe_layer_cls_names"),
)
_FAMILIES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}


@check
def command_parts_not_read(context: CheckContext) -> Iterator[Outcome]:
    launcher_config = context.job.launcher_config
    yield from launcher_config.skipped
    layout = launcher_config.accelerate.get("parallelism_config")
    sizes = layout.items() if isinstance(layout, dict) else ()
    if any(str(name).endswith(("tp_size", "cp_size", "sp_size")) and size != 1 for name, size in sizes):
        yield Skipped("memory", "parallelism_config is passed on, but memory and batch are planned as data parallel")


@check
def accelerate_keys(context: CheckContext) -> Iterator[Outcome]:
    launcher_config = context.job.launcher_config
    for name in (name for name in launcher_config.accelerate if name not in FILE_KEYS):
        meant = near_miss(name, FILE_KEYS)
        help = f"Did you mean {meant}?" if meant else None
        if name in _DEEPSPEED_KEYS or name.startswith("fsdp_"):
            help = f"Indent it under {'deepspeed' if name in _DEEPSPEED_KEYS else 'fsdp'}_config."
        message = f"accelerate rejects the key {name} in its file"
        yield UNKNOWN_ACCELERATE_KEY.found(message, help=help, keys=[name], place=launcher_config.places.get(name))
    # Any other key there is legal and does nothing, so only a near miss of a real one is reported.
    for name in map(str, launcher_config.accelerate.get("deepspeed_config") or {}):
        if not ACCELERATE.knows(name) and (meant := near_miss(name, _DEEPSPEED_KEYS)):
            yield UNKNOWN_ACCELERATE_KEY.found(
                f"accelerate passes over deepspeed_config.{name} without a word",
                help=f"Did you mean {meant}?",
                keys=[name],
                place=launcher_config.places.get(name),
            )


@check
def accelerate_conflicts(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    file, sharding = job.launcher_config.accelerate, job.launcher_config.sharding
    inline = file.get("deepspeed_config") or {}
    # With launch.strategy, the files that run are put together here, and hold each setting once.
    if job.launch.strategy or not (sharding and sharding.deepspeed and inline.get("deepspeed_config_file")):
        return
    names = [name for name in INLINE_KEYS if name in inline]
    if file.get("mixed_precision") is not None and not last_flag(job.launcher_config.command.flags, "mixed_precision"):
        names.append("mixed_precision")
    if names:
        stage = sharding.deepspeed["zero_optimization"].get("stage")
        is_settled = inline.get("zero_stage", stage) == stage and sharding.strategy.is_deepspeed
        change = Change("the DeepSpeed JSON's values are used", {"launch.strategy": sharding.strategy.value})
        yield ACCELERATE_CONFLICT.found(
            f"accelerate rejects {', '.join(names)} beside deepspeed_config_file",
            keys=["launch.config_file", *names],
            place=job.launcher_config.places.get(names[0]),
            correction=change if is_settled else None,
        )


@check
def one_strategy(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    file, sharding = job.launcher_config.accelerate, job.launcher_config.sharding
    file_type = str(file.get("distributed_type"))
    if job.value("deepspeed") and job.value("fsdp") and not job.launch.strategy:
        yield STRATEGY_OVERRULED.found(
            "deepspeed: and fsdp: are both set, and fsdp: is dropped", keys=["fsdp", "deepspeed"]
        )
    if sharding is None or file_type not in _FAMILIES or job.sharding.strategy is not sharding.strategy:
        return
    loses = f"so the accelerate file's {_FAMILIES[file_type]} settings are not used and {sharding.strategy.value} runs"
    flag = last_flag(job.launcher_config.command.flags, *TYPE_FLAGS)
    if flag and TYPE_FLAGS[flag.name] != file_type:
        help = f"Drop {flag.argv[0]} to train with {_FAMILIES[file_type]}."
        yield STRATEGY_OVERRULED.found(
            f"{flag.argv[0]} is given, {loses}", help=help, keys=[flag.name], place=flag.place
        )
    elif key := next((key for key in ("deepspeed", "fsdp") if job.value(key)), None):
        stage = sharding.deepspeed_section("zero_optimization").get("stage")
        if key.upper() != file_type or (file.get("deepspeed_config") or {}).get("zero_stage", stage) != stage:
            yield STRATEGY_OVERRULED.found(f"the recipe sets {key}:, {loses}", keys=[key])


@check
def ranks_can_be_started(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    launcher, started = job.launcher, job.launcher_config.num_processes
    if launcher in (Launcher.PYTHON, Launcher.DEEPSPEED) and started not in (None, job.ranks):
        message = f"launch.num_processes is {job.ranks}, but this {launcher.value} command starts {started}"
        yield LAUNCHER_FIXES_RANKS.found(message, keys=["launch.num_processes"])
