"""The accelerate file, the launcher's flags and `launch:`, against each other and against this machine."""

from collections.abc import Iterator

from grpo_launch.checks.registry import Outcome, Situation, check
from grpo_launch.findings import Change, Kind, Severity, Skipped, Workaround
from grpo_launch.recipe.accelerate import FILE_KEYS, TYPE_FLAGS
from grpo_launch.recipe.deepspeed import BAD_LAUNCH_SETTING, INLINE_KEYS
from grpo_launch.recipe.engine import EngineMode
from grpo_launch.recipe.flags import last_flag
from grpo_launch.recipe.job import Job
from grpo_launch.recipe.launchers import ACCELERATE, Launcher
from grpo_launch.recipe.server import named_server_port
from grpo_launch.recipe.sharding import Strategy
from grpo_launch.recipe.text import DUPLICATE_KEY
from grpo_launch.recipe.yaml_file import TYPOGRAPHIC_QUOTES
from grpo_launch.spelling import near_miss
from grpo_launch.stack import launching

__all__ = ["BAD_LAUNCH_SETTING", "DUPLICATE_KEY", "TYPOGRAPHIC_QUOTES"]  # the readers', listed with these

UNKNOWN_ACCELERATE_KEY = Kind(
    "unknown-accelerate-key",
    Severity.ERROR,
    cause="The accelerate file has a key that accelerate rejects or, inside deepspeed_config, silently passes over.",
    fix="Correct its spelling, or delete it.",
)
ACCELERATE_CONFLICT = Kind(
    "accelerate-conflict",
    Severity.ERROR,
    cause="The accelerate file names a DeepSpeed JSON and also sets something that belongs in it, which accelerate "
    "rejects in every rank.",
    fix="Delete those keys from the accelerate file, and set them in the JSON.",
)
STRATEGY_OVERRULED = Kind(
    "strategy-overruled",
    Severity.WARNING,
    cause="Two places choose how the model is sharded, and one silently loses. With --multi_gpu, for one, accelerate "
    "does not read the file's distributed_type.",
    fix="Choose the strategy in one place.",
)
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
LAUNCHER_FIXES_RANKS = Kind(
    "launcher-fixes-ranks",
    Severity.ERROR,
    cause="launch.num_processes differs from the number of ranks that the command itself starts.",
    fix="Change the command, or drop launch.num_processes.",
)
PORT_IN_USE = Kind(
    "port-in-use",
    Severity.ERROR,
    cause="Something already listens on a port that the run was told to use; often an earlier run that is still alive.",
    fix="End that process, or name no port: a free one is then taken.",
)
SERVER_ARGUMENT_UNSUPPORTED = Kind(
    "server-argument-unsupported",
    Severity.WARNING,
    cause="launch.server holds an argument that this release's server cannot be given. The budget counts on it, but "
    "the server starts without it.",
    fix="Drop it, or use trl 1.11 or later, where the server is vLLM's own and takes all of its arguments.",
)

_DEEPSPEED_KEYS = (
    *INLINE_KEYS,
    *("zero3_init_flag", "deepspeed_config_file", "deepspeed_multinode_launcher", "deepspeed_hostfile"),
    *("deepspeed_exclusion_filter", "deepspeed_inclusion_filter", "deepspeed_moe_layer_cls_names"),
)
_FAMILIES = {"DEEPSPEED": "DeepSpeed", "FSDP": "FSDP"}
_LEAST_STRATEGY_FOR = {"optimizer": Strategy.ZERO2, "all": Strategy.ZERO3}


@check
def command_parts_not_read(situation: Situation) -> Iterator[Outcome]:
    inherited = situation.job.inherited
    yield from inherited.skipped
    layout = inherited.accelerate.get("parallelism_config")
    sizes = layout.items() if isinstance(layout, dict) else ()
    if any(str(name).endswith(("tp_size", "cp_size", "sp_size")) and size != 1 for name, size in sizes):
        yield Skipped("memory", "parallelism_config is passed on, but memory and batch are planned as data parallel")


@check
def accelerate_keys(situation: Situation) -> Iterator[Outcome]:
    inherited = situation.job.inherited
    for name in (name for name in inherited.accelerate if name not in FILE_KEYS):
        meant = near_miss(name, FILE_KEYS)
        help = f"Did you mean {meant}?" if meant else None
        if name in _DEEPSPEED_KEYS or name.startswith("fsdp_"):
            help = f"Indent it under {'deepspeed' if name in _DEEPSPEED_KEYS else 'fsdp'}_config."
        message = f"accelerate rejects the key {name} in its file"
        yield UNKNOWN_ACCELERATE_KEY.found(message, help=help, keys=[name], place=inherited.places.get(name))
    # Any other key there is legal and does nothing, so only a near miss of a real one is reported.
    for name in map(str, inherited.accelerate.get("deepspeed_config") or {}):
        if not ACCELERATE.knows(name) and (meant := near_miss(name, _DEEPSPEED_KEYS)):
            yield UNKNOWN_ACCELERATE_KEY.found(
                f"accelerate passes over deepspeed_config.{name} without a word",
                help=f"Did you mean {meant}?",
                keys=[name],
                place=inherited.places.get(name),
            )


@check
def accelerate_conflicts(situation: Situation) -> Iterator[Outcome]:
    job = situation.job
    file, sharding = job.inherited.accelerate, job.inherited.sharding
    inline = file.get("deepspeed_config") or {}
    # With launch.strategy, the files that run are put together here, and hold each setting once.
    if job.launch.strategy or not (sharding and sharding.deepspeed and inline.get("deepspeed_config_file")):
        return
    names = [name for name in INLINE_KEYS if name in inline]
    if file.get("mixed_precision") is not None and not last_flag(job.inherited.command.flags, "mixed_precision"):
        names.append("mixed_precision")
    if names:
        stage = sharding.deepspeed["zero_optimization"].get("stage")
        is_settled = inline.get("zero_stage", stage) == stage and sharding.strategy.is_deepspeed
        change = Change("the DeepSpeed JSON's values are used", {"launch.strategy": sharding.strategy.value})
        yield ACCELERATE_CONFLICT.found(
            f"accelerate rejects {', '.join(names)} beside deepspeed_config_file",
            keys=["launch.config_file", *names],
            place=job.inherited.places.get(names[0]),
            correction=change if is_settled else None,
        )


@check
def one_strategy(situation: Situation) -> Iterator[Outcome]:
    job = situation.job
    file, sharding = job.inherited.accelerate, job.inherited.sharding
    file_type = str(file.get("distributed_type"))
    if job.value("deepspeed") and job.value("fsdp") and not job.launch.strategy:
        yield STRATEGY_OVERRULED.found(
            "deepspeed: and fsdp: are both set, and fsdp: is dropped", keys=["fsdp", "deepspeed"]
        )
    if sharding is None or file_type not in _FAMILIES or job.sharding.strategy is not sharding.strategy:
        return
    loses = f"so the accelerate file's {_FAMILIES[file_type]} settings are not used and {sharding.strategy.value} runs"
    flag = last_flag(job.inherited.command.flags, *TYPE_FLAGS)
    if flag and TYPE_FLAGS[flag.name] != file_type:
        help = f"Drop {flag.words[0]} to train with {_FAMILIES[file_type]}."
        yield STRATEGY_OVERRULED.found(
            f"{flag.words[0]} is given, {loses}", help=help, keys=[flag.name], place=flag.place
        )
    elif key := next((key for key in ("deepspeed", "fsdp") if job.value(key)), None):
        stage = sharding.deepspeed.get("zero_optimization", {}).get("stage")
        if key.upper() != file_type or (file.get("deepspeed_config") or {}).get("zero_stage", stage) != stage:
            yield STRATEGY_OVERRULED.found(f"the recipe sets {key}:, {loses}", keys=[key])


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
def ranks_can_be_started(situation: Situation) -> Iterator[Outcome]:
    job = situation.job
    launcher, started = job.inherited.command.launcher, job.inherited.num_processes
    if launcher in (Launcher.PYTHON, Launcher.DEEPSPEED) and started not in (None, job.ranks):
        message = f"launch.num_processes is {job.ranks}, but this {launcher.value} command starts {started}"
        yield LAUNCHER_FIXES_RANKS.found(message, keys=["launch.num_processes"])


@check
def ports_are_free(situation: Situation) -> Iterator[Outcome]:
    job = situation.job
    named = list(_named_ports(situation))
    listening = situation.facts.machine.host.listening_ports
    if named and listening is None:
        yield Skipped(PORT_IN_USE.code, "the machine's ports are not known")
    for key, port in named:
        if port not in (listening or ()):
            continue
        message = f"port {port} ({key}) is already in use"
        place = job.inherited.places.get(key)
        if key == "main_process_port" and job.num_machines == 1:  # no other machine needs to know it
            workaround = Workaround("a free port is taken instead")
            yield PORT_IN_USE.found(message, keys=[key], place=place, severity=Severity.WARNING, workaround=workaround)
        else:
            yield PORT_IN_USE.found(message, keys=[key], place=place)


@check
def server_arguments(situation: Situation) -> Iterator[Outcome]:
    job = situation.job
    if not _starts_a_server(situation):
        return
    takes_all = job.stack.has(launching.SERVER_IS_VLLMS_OWN)
    trls_spellings = {vllms: trls for trls, vllms in launching.VLLM_SPELLINGS.items()}
    for name, value in (job.launch.server or {}).items():
        span = launching.TRL_SERVER_ARGUMENTS.get(trls_spellings.get(name, name))
        key = f"launch.server.{name}"
        if name == "model" or (name == "host" and value not in ("127.0.0.1", "localhost")):
            message = f"{key} is not used: the server loads the trainer's model and listens on loopback only"
            yield SERVER_ARGUMENT_UNSUPPORTED.found(message, help="Drop it, or start a server yourself.", keys=[key])
        elif not (takes_all or name in ("host", "port") or value is None or (span and job.stack.has(span))):
            message = f"the server of {job.stack.label('trl')} cannot be given {name}"
            yield SERVER_ARGUMENT_UNSUPPORTED.found(message, keys=[key])


def _starts_a_server(situation: Situation) -> bool:
    engine = situation.job.engine
    return engine is not None and engine.mode is EngineMode.SERVER and bool(situation.placement.engine_gpus)


def _named_ports(situation: Situation) -> Iterator[tuple[str, int]]:
    job = situation.job
    if job.inherited.port and _hosts_the_rendezvous(job):
        names = ("main_process_port", "rdzv_endpoint", "master_port")
        yield next((name for name in names if name in job.inherited.places), names[0]), job.inherited.port
    if _starts_a_server(situation):
        if named := named_server_port(job):
            yield named
        if "vllm_group_port" in job.recipe and (port := job.value("vllm_group_port")):
            yield "vllm_group_port", port


def _hosts_the_rendezvous(job: Job) -> bool:
    flag = last_flag(job.inherited.command.flags, "rdzv_backend")
    backend = flag.value if flag else job.inherited.accelerate.get("rdzv_backend")
    if job.num_machines > 1 and backend not in (None, "static"):  # there the first to come hosts it, and others join
        return False
    return job.inherited.machine_rank == 0
