"""A vLLM server that the launcher starts, against what this release can be given."""

from collections.abc import Iterator

from grpo_launch.checks.hardware import runs_v0_engine
from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.bad_setting import BAD_LAUNCH_SETTING
from grpo_launch.config.engine import EngineArguments, EngineMode
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.spelling import near_miss
from grpo_launch.upstream import trl, vllm

_VLLMS_OWN = f"trl {trl.SERVER_IS_VLLMS_OWN.since} or later, where the server is vLLM's own"

SERVER_ARGUMENT_UNSUPPORTED = Rule(
    "server-argument-unsupported",
    Severity.WARNING,
    cause="launch.server holds an argument that this release's server cannot be given. The budget counts on it, but "
    "the server starts without it.",
    fix=f"Drop it, or use {_VLLMS_OWN} and takes all of its arguments.",
)
SERVER_REPLICAS_UNSUPPORTED = Rule(
    "server-replicas-unsupported",
    Severity.ERROR,
    cause="TRL's own server starts its replicas in a way that vLLM allows only for mixtures of experts, and that "
    "puts them all on one GPU under its V0 engine.",
    fix=f"Use tensor parallelism instead, or {_VLLMS_OWN}.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL, Dependency.ENGINE),
)

# vLLM takes hundreds more, some of them only a word away, so only a typo of a letter or two is reported.
_COMMON_ARGUMENTS = frozenset({*EngineArguments.model_fields, *trl.OWN_SERVER_ARGUMENTS})
_TYPO_LIKENESS = 0.9


@check
def server_arguments(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    if not starts_a_server(context):
        return
    takes_all = job.stack.has(trl.SERVER_IS_VLLMS_OWN)
    trls_spellings = {vllms: trls for trls, vllms in trl.VLLM_SPELLINGS.items()}
    for name, value in (job.launch.server or {}).items():
        versions = trl.OWN_SERVER_ARGUMENTS.get(trls_spellings.get(name, name))
        key = f"launch.server.{name}"
        if name == "model" or (name == "host" and value not in ("127.0.0.1", "localhost")):
            message = f"{key} is not used: the server loads the trainer's model and listens on loopback only"
            yield SERVER_ARGUMENT_UNSUPPORTED.found(message, help="Drop it, or start a server yourself.", keys=[key])
        elif name not in _COMMON_ARGUMENTS and (meant := near_miss(name, _COMMON_ARGUMENTS, _TYPO_LIKENESS)):
            yield BAD_LAUNCH_SETTING.found(f"vLLM has no argument {name}", help=f"Did you mean {meant}?", keys=[key])
        elif not (takes_all or name in ("host", "port") or value is None or (versions and job.stack.has(versions))):
            message = f"the server of {job.stack.label('trl')} cannot be given {name}"
            yield SERVER_ARGUMENT_UNSUPPORTED.found(message, keys=[key])


@check
def server_replicas(context: CheckContext) -> Iterator[Finding]:
    job, model, key = context.job, context.facts.model, "launch.server.data_parallel_size"
    if not job.engine or job.engine.arguments.data_parallel_size == 1 or job.stack.has(trl.SERVER_IS_VLLMS_OWN):
        return
    if runs_v0_engine(context):
        fault = "would put every replica on the same GPU, as only its V1 engine spreads them"
    elif model and not model.experts and job.stack.has(vllm.REPLICAS_NEED_EXPERTS):
        fault = "rejects a data_parallel_size above 1 for a dense model"
    else:
        return
    yield SERVER_REPLICAS_UNSUPPORTED.found(
        f"under the server of {job.stack.label('trl')}, {job.stack.label('vllm')} {fault}",
        keys=[key],
        severity=None if "vllm" in job.stack.stated else Severity.WARNING,
        suggestion=Change("one replica", removes=(key,)),
    )


def starts_a_server(context: CheckContext) -> bool:
    engine = context.job.engine
    return engine is not None and engine.mode is EngineMode.SERVER and bool(context.placement.engine_gpus)
