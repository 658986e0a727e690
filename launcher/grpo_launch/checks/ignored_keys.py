"""Keys that are parsed without complaint, and then have no effect."""

from collections.abc import Iterator, Mapping

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import loading_of
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.upstream import trl
from grpo_launch.upstream.constraints import mapping_of
from grpo_launch.upstream.trl import settings

IGNORED_KEY = Rule(
    "ignored-key",
    Severity.WARNING,
    cause="The key is accepted, but this release or this script never uses it.",
    fix="Where another key has the same effect, the value is carried over to it. Otherwise remove the key, or upgrade.",
    depends_on=(Dependency.SETTINGS,),
)

# The keys that each switch turns on, and what happens without it.
_SWITCHES = {
    "use_peft": ("lora_", "every weight would be trained"),
    "use_vllm": ("vllm_", "transformers would generate, several times more slowly"),
}
_PROVES_NOTHING = (None, False, "main", "auto")  # the run is the same whether or not these are passed on


def script_ignores(job: Job, name: str) -> bool:
    """Whether a key of ModelConfig's never reaches the model."""
    if job.script.is_trls_own:
        return name in settings.SCRIPT_IGNORES and job.stack.has(settings.SCRIPT_IGNORES[name])
    return name in job.script.ignores


@check
def ignored_by_the_script(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    for name in job.recipe:
        if not script_ignores(job, name) or job.value(name) in _PROVES_NOTHING:
            continue
        if not job.script.is_trls_own:
            if Dependency.MODEL not in job.script.overrides and not _is_in_model_init_kwargs(job, name):
                yield IGNORED_KEY.found(
                    f"{job.script.target} parses {name}, but does not seem to use it",
                    help="ModelConfig's keys do nothing by themselves: the script must hand them on.",
                    keys=[name],
                )
        elif not _is_in_model_init_kwargs(job, name):
            correction = _through_model_init_kwargs(job, name)
            model, loses_dtype = context.facts.model, name.endswith("dtype") and not correction
            fixed_in = settings.SCRIPT_IGNORES[name].of(job.stack.trainer).before
            yield IGNORED_KEY.found(
                f"TRL's script ignores {name} on {job.stack.label('trl')}",
                help="Set it in model_init_kwargs."
                if correction
                else f"Use trl {fixed_in} or later, or your own script.",
                keys=[name],
                notes=[f"the model is loaded in {loading_of(job, model).dtype}"] if model and loses_dtype else [],
                severity=Severity.ERROR if name == "model_revision" else None,  # another model would be trained
                correction=correction,
            )


@check
def model_init_kwargs(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    written = job.value("model_init_kwargs")
    if not job.script.is_trls_own or not isinstance(written, Mapping):
        return
    if job.stack.has(trl.SCRIPT_BUILDS_THE_MODEL):
        yield IGNORED_KEY.found(
            f"on {job.stack.label('trl')} the script loads the model itself, so the trainer rejects model_init_kwargs",
            help=f"Remove it, or use trl {trl.SCRIPT_BUILDS_THE_MODEL.before} or later.",
            keys=["model_init_kwargs"],
            severity=Severity.ERROR,
            suggestion=Change("the trainer rejects it", removes=("model_init_kwargs",)),
        )
    elif written and job.stack.has(trl.SCRIPT_OVERWRITES_MODEL_INIT_KWARGS):
        keys = {
            "torch_dtype": "dtype",
            "dtype": "dtype",
            "attn_implementation": "attn_implementation",
            "revision": "model_revision",
        }
        moved = {keys[name]: value for name, value in written.items() if name in keys}
        kept = {name: value for name, value in written.items() if name not in keys}
        if moved:
            sets, removes = ({**moved, "model_init_kwargs": kept}, ()) if kept else (moved, ("model_init_kwargs",))
            yield IGNORED_KEY.found(
                f"TRL's script overwrites model_init_kwargs on {job.stack.label('trl')}",
                help=f"Set {' and '.join(moved)} at the top level.",
                keys=["model_init_kwargs"],
                severity=Severity.ERROR if any(job.value(name) != value for name, value in moved.items()) else None,
                correction=Change("the script reads these at the top level", sets, removes),
            )
        for name in kept:
            yield IGNORED_KEY.found(
                f"model_init_kwargs.{name} is lost: TRL's script overwrites the mapping on {job.stack.label('trl')}",
                help=f"Use trl {trl.SCRIPT_OVERWRITES_MODEL_INIT_KWARGS.before} or later, or your own script.",
                keys=[f"model_init_kwargs.{name}"],
            )


@check
def ignored_by_the_trainer(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if Dependency.ENGINE in job.script.overrides:
        return  # a trainer of its own may read any of them
    for name, versions in settings.TRAINER_IGNORES.items():
        if _is_set(job, name) and job.stack.has(versions):
            reason = settings.DROPPABLE.get(name)
            yield IGNORED_KEY.found(
                f"{name} has no effect on {job.stack.label('trl')}",
                help=f"Remove it: {reason}." if reason else f"Use trl {versions.before} or later.",
                keys=[name],
                correction=Change(reason, removes=(name,)) if reason else None,
            )
    if job.engine_mode is EngineMode.SERVER:
        unread = {
            name: argument
            for name, argument in settings.SERVER_ARGUMENTS.items()
            if _is_set(job, name) and job.value(name) != (job.launch.server or {}).get(argument)
        }
        if unread:
            yield IGNORED_KEY.found(
                f"vLLM runs as a server, which is not given {' or '.join(unread)}",
                help=f"The server is set up by {', '.join(f'launch.server.{one}' for one in unread.values())}.",
                keys=unread,
            )


@check
def switches_left_unset(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not job.script.is_trls_own:  # a script may throw the switch itself
        return
    for switch, (prefix, effect) in _SWITCHES.items():
        names = [name for name in job.recipe if str(name).startswith(prefix) and _is_set(job, name)]
        if names and switch not in job.recipe:
            yield IGNORED_KEY.found(
                f"{names[0]} has no effect without {switch}, so {effect}",
                help=f"Set {switch}: true, or {switch}: false if that is meant.",
                keys=[*names, switch],
            )


@check
def server_that_never_starts(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if job.launch.server and job.engine and job.engine.mode is not EngineMode.SERVER:
        yield IGNORED_KEY.found(
            "launch.server has no effect, as vLLM runs inside the trainer",
            help="Set vllm_mode: server, or remove it." if "vllm_mode" in job.keys else "Remove it.",
            keys=["launch.server", "vllm_mode"],
        )


@check
def checkpointing_written_twice(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    old, new = settings.CHECKPOINTING_KEYS
    if old in job.recipe and job.value(new) not in (None, job.value(old)):
        yield IGNORED_KEY.found(f"{old} and {new} disagree, and {new} wins", help="Keep one of them.", keys=[old, new])


def _is_set(job: Job, name: str) -> bool:
    """Written, and to something other than upstream's default. A script that declares the key anew has a use for it."""
    key = job.keys.get(name)
    return (
        name in job.recipe
        and key is not None
        and key.owner in (job.stack.trainer.config_name, "ModelConfig")
        and job.value(name) != key.default
    )


def _loading_argument(job: Job, name: str) -> str | None:
    argument = settings.LOADING_ARGUMENTS.get(name)
    return "torch_dtype" if argument == "dtype" and job.stack.has(trl.LOADING_ARGUMENT_IS_TORCH_DTYPE) else argument


def _is_in_model_init_kwargs(job: Job, name: str) -> bool:
    spellings = ("dtype", "torch_dtype") if name.endswith("dtype") else (_loading_argument(job, name),)
    is_read = not job.script.is_trls_own or job.stack.has(trl.SCRIPT_PASSES_ONLY_MODEL_INIT_KWARGS)
    return is_read and any(spelling in mapping_of(job.value, "model_init_kwargs") for spelling in spellings)


def _through_model_init_kwargs(job: Job, name: str) -> Change | None:
    argument = _loading_argument(job, name)
    if argument is None or not job.stack.has(trl.SCRIPT_PASSES_ONLY_MODEL_INIT_KWARGS):
        return None
    arguments = {**mapping_of(job.value, "model_init_kwargs"), argument: job.value(name)}
    return Change(f"the only way that {name} reaches the model on this release", {"model_init_kwargs": arguments})
