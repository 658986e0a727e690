"""Values of the right type that TRL or transformers rejects all the same, alone or together."""

from collections.abc import Iterator, Mapping

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.checks.safety import unlisted_choice
from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.training.loading import uses_liger_loss
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity
from grpo_launch.spelling import did_you_mean
from grpo_launch.upstream.compatibility import is_newer_than_tables
from grpo_launch.upstream.constraints import Constraint
from grpo_launch.upstream.key import show
from grpo_launch.upstream.keys import classes_for
from grpo_launch.upstream.ranges import RANGES, is_out_of_range
from grpo_launch.upstream.trl.settings import CONSTRAINTS

OUT_OF_RANGE = Rule(
    "out-of-range",
    Severity.ERROR,
    cause="A number lies outside what the trainer, the optimizer or vLLM can work with.",
    fix="Write a number in the range that the message names.",
    depends_on=(Dependency.SETTINGS,),
)
REJECTED_SETTINGS = Rule(
    "rejected-settings",
    Severity.ERROR,
    cause="This release of TRL or transformers raises an error on these settings, some only once the model has loaded.",
    fix="The message names the keys, and what to write instead.",
    depends_on=(Dependency.SETTINGS,),
)


@check
def ranges(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    for name in job.recipe:
        allowed = RANGES.get(name)
        if allowed is None or name not in job.keys or (allowed.only_with and not job.value(allowed.only_with)):
            continue
        try:
            value = job.keys[name].parse(job.recipe[name])
        except ValueError:
            continue  # reported as a bad value
        if is_out_of_range(name, value):
            yield OUT_OF_RANGE.found(
                f"{name} is {show(value)}, but must be {allowed}", help="Write a number in that range.", keys=[name]
            )


@check
def choices_made_in_code(context: CheckContext) -> Iterator[Finding]:
    """The config takes any text for these, and the trainer raises once it has generated. A recipe's are bad values."""
    job = context.job
    may_know_more = (
        job.script.has_own_loss or uses_liger_loss(job) or is_newer_than_tables("trl", job.stack.versions["trl"])
    )
    if not job.script.has_built_its_trainer or may_know_more:
        return
    for name in job.recipe:
        is_read = job.settings.use_vllm or not name.startswith("vllm_")
        if (
            is_read
            and (written := unlisted_choice(job, name))
            and job.keys[name].owner == job.stack.trainer.config_name
        ):
            choices = job.keys[name].choices
            yield REJECTED_SETTINGS.found(
                f"{job.stack.label('trl')} has no {name} {show(written)}",
                help=did_you_mean(written, choices, f"Write one of {', '.join(choices)}."),
                keys=[name],
                severity=Severity.WARNING if Dependency.DATA in job.script.overrides else None,
            )


@check
def rules(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    for rule in CONSTRAINTS:
        if (
            rule.keys[0] in job.recipe
            and rule.keys[0] in job.keys
            and job.stack.has(rule.versions)
            and _breaks(job, rule)
        ):
            suggestion = Change("TRL rejects it as written", rule.suggests) if rule.suggests else None
            yield REJECTED_SETTINGS.found(rule.message, help=rule.help, keys=rule.keys, suggestion=suggestion)


@check
def dataset_mixture(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    if (
        "datasets" not in job.recipe
        or "datasets" not in job.keys
        or job.keys["datasets"].owner != "DatasetMixtureConfig"
    ):
        return
    fields = classes_for(job.stack).get("DatasetConfig", {})
    for number, entry in enumerate(job.value("datasets") or [], start=1):
        if not isinstance(entry, Mapping) or "path" not in entry:
            problem = "has no path"
        elif unknown := [str(name) for name in entry if name not in fields]:
            problem = f"has the unknown key {unknown[0]}"
        else:
            continue
        advice = f"On {job.stack.label('trl')} an entry is a mapping of {', '.join(fields)}."
        yield REJECTED_SETTINGS.found(f"entry {number} of datasets {problem}", help=advice, keys=["datasets"])


def _breaks(job: Job, rule: Constraint) -> bool:
    # A rule speaks of upstream's keys with upstream's types, which a script's own dataclass may have replaced.
    try:
        return bool(rule.is_broken(job.value))
    except (TypeError, AttributeError):
        if job.script.is_trls_own:
            raise
        return False
