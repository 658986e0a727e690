"""What a verdict rests on."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum

from grpo_launch.config.job import Job
from grpo_launch.estimate.memory.budget import Budget
from grpo_launch.estimate.memory.conversations import results_are_unbounded
from grpo_launch.facts import Facts
from grpo_launch.facts.trial import Trial
from grpo_launch.findings import Finding, Severity

_INSPECT = "The script is checked when it builds its trainer, or now with `--rehearse` or `--dry-run --inspect`."
_ONLY_A_RUN = "Only a run will show."


class Basis(str, Enum):
    ASSUMED = "assumed"  # rests on a guess, such as a prompt length
    ESTIMATED = "estimated"  # worked out from what was read or stated
    REHEARSED = "rehearsed"  # and the script took two steps on hollow tensors
    MEASURED = "measured"  # by a trial of this job on this hardware and these releases


@dataclass(frozen=True)
class Assumption:
    """A guess that a verdict rests on."""

    message: str
    help: str  # how to settle it


def assumptions_about_the_job(job: Job, facts: Facts, budget: Budget | None) -> Iterator[Assumption]:
    script = job.script
    if script.other_trainer:
        yield Assumption(f"its {script.other_trainer} fits and works", _ONLY_A_RUN)
    elif script.has_built_its_trainer:
        for sign in dict.fromkeys(script.overrides.values()):
            yield Assumption(f"the run is like TRL's own, although {sign}", _ONLY_A_RUN)
    elif script.may_differ_from_its_recipe and not facts.rehearsal:
        yield Assumption("the script trains as TRL's own would with these settings", _INSPECT)
    if budget is None:
        if not script.may_differ_from_its_recipe:
            yield Assumption("the model fits, although it could not be read", "Plan where its config.json can be read.")
        return
    largest_row_was_counted = facts.counted_memory and facts.text.has_images and not job.engine
    if budget.lengths.prompt_is_assumed and not largest_row_was_counted:
        is_unobserved = script.rollouts.has_environment and not facts.text.tool_use.observed_rows
        can_be_inspected = is_unobserved or not (script.is_trls_own or script.has_built_its_trainer)
        yield Assumption(
            f"no prompt is longer than {budget.lengths.prompt_tokens:,} tokens",
            "State the longest in launch.max_prompt_tokens"
            + (", or measure it with `--dry-run --inspect`." if can_be_inspected else "."),
        )
    if results_are_unbounded(job) and not job.engine:
        yield Assumption("no tool's result is longer than max_completion_length", "This release of TRL sets no limit.")
    if not facts.counted_memory:
        yield from _beyond_the_formulas(job, facts)


def _beyond_the_formulas(job: Job, facts: Facts) -> Iterator[Assumption]:
    if facts.text.has_uncounted_images and job.launch.reserve_gib is None:
        yield Assumption(
            "encoding the images takes no memory", "Count it with `--rehearse`, or state it in launch.reserve_gib."
        )
    for model in (facts.model, *facts.reward_models):
        if model and model.estimate_reason:
            yield Assumption(
                f"{model.name} is built like the architectures whose tensors are known", "`--rehearse` counts them."
            )


def limits_of_a_rehearsal(facts: Facts) -> Iterator[Assumption]:
    if facts.rehearsal and not facts.rehearsal.is_complete:
        yield Assumption("what the rehearsal did not reach works", "See what was not rehearsed, and why.")


def limits_of_a_trial(trial: Trial) -> Iterator[Assumption]:
    return (Assumption(limit, _ONLY_A_RUN) for limit in trial.limits)


def overruled_errors(findings: Iterable[Finding], ignored_codes: Collection[str]) -> Iterator[Assumption]:
    errors = (each.code for each in findings if each.rule.severity is Severity.ERROR and each.code in ignored_codes)
    for code in dict.fromkeys(errors):
        yield Assumption(f"{code} does not apply, as `--ignore` says", _ONLY_A_RUN)
