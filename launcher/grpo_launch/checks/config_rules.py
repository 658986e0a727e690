"""Values of the right type that TRL or transformers rejects all the same, alone or together."""

from collections.abc import Iterator, Mapping

from grpo_launch.checks.registry import Situation, check
from grpo_launch.findings import Change, Finding, Kind, Premise, Severity
from grpo_launch.recipe.job import Job
from grpo_launch.stack.key import show
from grpo_launch.stack.keys import classes_for
from grpo_launch.stack.ranges import RANGES, is_out_of_range
from grpo_launch.stack.rules import RULES, Rule

OUT_OF_RANGE = Kind(
    "out-of-range",
    Severity.ERROR,
    cause="A number lies outside what the trainer, the optimizer or vLLM can work with.",
    fix="Write a number in the range that the message names.",
    premises=(Premise.SETTINGS,),
)
REJECTED_SETTINGS = Kind(
    "rejected-settings",
    Severity.ERROR,
    cause="This release of TRL or transformers raises an error on these settings, some only once the model has loaded.",
    fix="The message names the keys, and what to write instead.",
    premises=(Premise.SETTINGS,),
)


@check
def ranges(situation: Situation) -> Iterator[Finding]:
    job = situation.job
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
def rules(situation: Situation) -> Iterator[Finding]:
    job = situation.job
    for rule in RULES:
        if rule.keys[0] in job.recipe and rule.keys[0] in job.keys and job.stack.has(rule.span) and _breaks(job, rule):
            suggestion = Change("TRL rejects it as written", rule.suggests) if rule.suggests else None
            yield REJECTED_SETTINGS.found(rule.message, help=rule.help, keys=rule.keys, suggestion=suggestion)


@check
def dataset_mixture(situation: Situation) -> Iterator[Finding]:
    job = situation.job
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


def _breaks(job: Job, rule: Rule) -> bool:
    # A rule speaks of upstream's keys with upstream's types, which a script's own dataclass may have replaced.
    try:
        return bool(rule.is_broken(job.value))
    except (TypeError, AttributeError):
        if job.script.is_trls_own:
            raise
        return False
