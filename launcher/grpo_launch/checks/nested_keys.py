"""The keys inside generation_kwargs, model_init_kwargs and lr_scheduler_kwargs, which are handed on unread."""

from collections.abc import Iterator

from grpo_launch.checks.config_rules import REJECTED_SETTINGS
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.engine import EngineMode
from grpo_launch.estimate.memory.training.loading import DTYPE_BYTES
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.spelling import near_miss
from grpo_launch.upstream import trl
from grpo_launch.upstream.compatibility import is_newer_than_tables
from grpo_launch.upstream.constraints import mapping_of
from grpo_launch.upstream.key import show
from grpo_launch.upstream.transformers import SCHEDULER_ARGUMENTS
from grpo_launch.upstream.vllm.sampling import VLLMS_NAME_FOR, sampling_arguments

GENERATION_ARGUMENT = Rule(
    "generation-argument",
    Severity.ERROR,
    cause="generation_kwargs goes to whichever generates, and vLLM and transformers name their arguments differently. "
    "vLLM stops at the first generation on a name that it lacks; transformers passes over one.",
    fix="Use the name that the message gives, or remove the key.",
    depends_on=(Dependency.SETTINGS, Dependency.ENGINE),
)
LOADING_ARGUMENT = Rule(
    "loading-argument",
    Severity.ERROR,
    cause="model_init_kwargs goes to from_pretrained, where this entry fails or is lost.",
    fix="Write what the message names.",
    depends_on=(Dependency.SETTINGS, Dependency.MODEL),
)

_LOADING = "model_init_kwargs"
# Any attribute of the model's config is allowed too, so only a near miss of one of these is reported.
_USUAL_LOADING_ARGUMENTS = (
    *("attn_implementation", "_attn_implementation", "device_map", "dtype", "torch_dtype"),
    *("revision", "code_revision", "trust_remote_code"),
)


@check
def generation_arguments(context: CheckContext) -> Iterator[Finding]:
    job, stack = context.job, context.job.stack
    written = mapping_of(job.value, "generation_kwargs")
    if not written:
        return
    if job.engine is None:
        for transformers_name, name in VLLMS_NAME_FOR.items():
            if name in written:
                yield GENERATION_ARGUMENT.found(
                    f"generation_kwargs.{name} is vLLM's, but transformers generates here and passes over it",
                    help=f"Its nearest argument is {transformers_name}.",
                    keys=[f"generation_kwargs.{name}"],
                    severity=Severity.WARNING,
                )
        return
    known = sampling_arguments(stack)
    # vLLM's own server takes more arguments, and passes over the rest. So may a release that is not known.
    is_lenient = job.engine.mode is EngineMode.SERVER and stack.has(trl.SERVER_IS_VLLMS_OWN)
    is_lenient = is_lenient or is_newer_than_tables("vllm", stack.versions["vllm"])
    for name in (str(name) for name in written if name not in known):
        meant = VLLMS_NAME_FOR.get(name) or near_miss(name, known)
        if meant or not is_lenient:
            yield GENERATION_ARGUMENT.found(
                f"generation_kwargs.{name} is not a sampling argument of {stack.label('vllm')}",
                help=f"Its nearest argument is {meant}." if meant else "Remove it.",
                keys=[f"generation_kwargs.{name}"],
                severity=Severity.WARNING if is_lenient else None,
            )


@check
def loading_arguments(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    written = mapping_of(job.value, _LOADING)
    is_read = any(job.stack.has(versions) for versions in trl.SCRIPT_READS_MODEL_INIT_KWARGS)
    if not written or (job.script.is_trls_own and not is_read):
        return  # reported as an ignored key
    for name, value in written.items():
        key = f"{_LOADING}.{name}"
        if name not in _USUAL_LOADING_ARGUMENTS and (meant := near_miss(str(name), _USUAL_LOADING_ARGUMENTS, 0.8)):
            message = f"{key} is not an argument of from_pretrained"
            yield LOADING_ARGUMENT.found(message, help=f"Did you mean {meant}?", keys=[key])
        elif name in ("dtype", "torch_dtype") and value not in (None, "auto", *DTYPE_BYTES):
            yield LOADING_ARGUMENT.found(
                f"{key} cannot be {show(value)}",
                help=f"Write auto, {', '.join(DTYPE_BYTES)}.",
                keys=[key],
                # Older releases take any name of torch's, and a script may put the object in the text's place.
                severity=None if job.script.is_trls_own and value not in ("half", "float") else Severity.WARNING,
            )
    if written.get("device_map") == "auto" and job.ranks > 1 and job.stack.has(trl.TRAINER_KEEPS_A_DEVICE_MAP):
        yield LOADING_ARGUMENT.found(
            f"with device_map: auto, each of the {job.ranks:,} ranks would spread its model over every GPU",
            help="Remove it: each rank gets a GPU of its own.",
            keys=[f"{_LOADING}.device_map"],
            suggestion=Change("each rank keeps to its GPU", removes=(f"{_LOADING}.device_map",)),
        )
    old = written.get("torch_dtype")
    is_overruled = job.script.is_trls_own and job.stack.has(trl.TRAINER_ALWAYS_PASSES_DTYPE)
    if old and is_overruled and "dtype" not in written and old != job.value("dtype"):
        yield LOADING_ARGUMENT.found(
            f"{_LOADING}.torch_dtype is lost: {job.stack.label('trl')} passes dtype: {job.value('dtype')}, which wins",
            help="Write dtype instead.",
            keys=[f"{_LOADING}.torch_dtype"],
            correction=Change(
                "this release's name for torch_dtype", {f"{_LOADING}.dtype": old}, (f"{_LOADING}.torch_dtype",)
            ),
        )


@check
def scheduler_arguments(context: CheckContext) -> Iterator[Finding]:
    job, key = context.job, "lr_scheduler_kwargs"
    scheduler = str(job.value("lr_scheduler_type"))
    known = SCHEDULER_ARGUMENTS.get(scheduler)
    if known is None or "scheduler" in job.sharding.deepspeed:  # DeepSpeed's own takes its place
        return
    for name in (name for name in mapping_of(job.value, key) if name not in (*known, "last_epoch")):
        owner = next((other for other, names in SCHEDULER_ARGUMENTS.items() if name in names), None)
        takes = f"It takes {', '.join(known) or 'no arguments'}."
        yield REJECTED_SETTINGS.found(
            f"the {scheduler} scheduler has no argument {name}",
            help=f"{takes} This one belongs to lr_scheduler_type: {owner}." if owner else takes,
            keys=[f"{key}.{name}", "lr_scheduler_type"],
        )
