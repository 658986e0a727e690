"""Values of the wrong type, and values that TRL's parser would read as something else."""

from collections.abc import Iterator, Mapping
from typing import Any

from grpo_launch.checks.hardware import requested_attention
from grpo_launch.checks.ignored_keys import script_ignores
from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.config.job import Job
from grpo_launch.findings import Change, Finding, Rule, Severity
from grpo_launch.spelling import closest, did_you_mean
from grpo_launch.upstream.hardware import ATTENTIONS
from grpo_launch.upstream.key import Key, show

BAD_VALUE = Rule(
    "bad-value",
    Severity.ERROR,
    cause="A value has the wrong type, or is not among the key's choices. TRL checks neither in a recipe, so the run "
    "fails later or takes another path.",
    fix="Write a value of the kind that the message names.",
)
MISREAD_VALUE = Rule(
    "misread-value",
    Severity.ERROR,
    cause="YAML or TRL's parser reads the value as something other than what was meant: `no` as false, `1e-7` inside a "
    "mapping as text, one name as a list of letters.",
    fix="The value is rewritten in the form that TRL reads correctly.",
)

_TORCHS_ALIASES = {"half": "float16", "float": "float32"}
_SHORT_FOR = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


@check
def declared_values(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if not job.script.takes_flags:
        return  # it has a parser of its own, so the types are not known
    for name, value in job.recipe.items():
        key = job.keys.get(name)
        if key is None:
            continue
        try:
            if key.is_misread(value):
                yield _misread(name, value, key.parse(value))
        except ValueError as error:
            yield _bad(job, key, value, error)


@check
def loading_names(context: CheckContext) -> Iterator[Finding]:
    """Names that any text passes for, until the model loads. A script of the user's may know more of them."""
    job = context.job
    if not job.script.is_trls_own:
        return
    if (meant := _TORCHS_ALIASES.get(job.value("dtype"))) and not script_ignores(job, "dtype"):
        yield BAD_VALUE.found(
            f"TRL takes no dtype {job.value('dtype')}",
            help=f"Write {meant}.",
            keys=["dtype"],
            correction=Change("TRL's name for the same dtype", {"dtype": meant}),
        )
    key, attention = requested_attention(job)
    is_a_hub_kernel = "/" in attention
    if attention and not (
        is_a_hub_kernel or attention.removeprefix("paged|") in ATTENTIONS or script_ignores(job, key)
    ):
        yield BAD_VALUE.found(
            f"transformers has no attention named {show(attention)}",
            help=did_you_mean(attention, ATTENTIONS, f"Write one of {', '.join(ATTENTIONS)}, or a kernel on the Hub."),
            keys=[key],
        )


@check
def environment(context: CheckContext) -> Iterator[Finding]:
    recipe = context.job.recipe
    env = recipe.get("env", {})
    # No value is ever shown: any of them may be a token.
    if env is None:
        drop = Change("TRL rejects an empty env", removes=("env",))
        yield MISREAD_VALUE.found("env is empty", help="Remove it.", keys=["env"], correction=drop)
    elif not isinstance(env, Mapping):
        yield BAD_VALUE.found("env is not a mapping", help="Write each variable as `NAME: value`.", keys=["env"])
    else:
        for name, value in env.items():
            if not isinstance(name, str) or not name or not set(name).isdisjoint("=\0"):
                yield BAD_VALUE.found(
                    "env has a name that no variable can have", help="Write `NAME: value`.", keys=["env"]
                )
            elif value is None or isinstance(value, Mapping | list) or "\0" in str(value):
                yield BAD_VALUE.found(
                    f"env.{name} must be one piece of text or a number",
                    help='Put its value in quotes; "" is the empty one.',
                    keys=[f"env.{name}"],
                )


def _misread(name: str, value: Any, meant: Any) -> Finding:
    subject = name
    if isinstance(value, Mapping) and isinstance(meant, Mapping):
        inner = next(inner for inner in value if value[inner] != meant[inner])
        subject, shown, wanted = f"{name}.{inner}", value[inner], meant[inner]
    else:
        shown, wanted = value, meant
    return MISREAD_VALUE.found(
        f"{subject} would reach the trainer as {_described(shown)}, not as {_described(wanted)}",
        help=f"Write {show(wanted)}.",
        keys=[name],
        correction=Change("the form that TRL reads as it was meant", {name: meant}),
    )


def _described(value: Any) -> str:
    return f"the text {show(value)}" if isinstance(value, str) else show(value)


def _bad(job: Job, key: Key, value: Any, error: ValueError) -> Finding:
    message = f"{key.name}: {error}"
    if key.name == "warmup_steps" and isinstance(value, float) and 0 < value < 1 and "warmup_ratio" in job.keys:
        return BAD_VALUE.found(
            f"warmup_steps takes no ratio on {job.stack.label('transformers')}",
            help="Write warmup_ratio instead.",
            keys=[key.name],
            correction=Change("this release's name for a ratio", {"warmup_ratio": value}, removes=(key.name,)),
        )
    if value is None and not key.required:
        unset = Change("it had no value", removes=(key.name,))
        advice = f"Give it one, or remove it to take the default, {show(key.default)}."
        return BAD_VALUE.found(message, help=advice, keys=[key.name], suggestion=unset)
    spelling = str(value).lower().removeprefix("torch.")[:80]
    if guess := closest(_SHORT_FOR.get(spelling, spelling), key.choices, likeness=0.75):
        suggestion = Change(f"the choice nearest to {show(value)}", {key.name: guess})
        return BAD_VALUE.found(message, help=f"Did you mean {guess}?", keys=[key.name], suggestion=suggestion)
    advice = "Correct it." if key.required else f"Correct it, or remove it to take the default, {show(key.default)}."
    return BAD_VALUE.found(message, help=advice, keys=[key.name], notes=[key.help] if key.help else [])
