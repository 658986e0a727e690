"""Keys that the script does not declare, or that it needs and is not given."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.config.flags import last_flag
from grpo_launch.config.job import Job
from grpo_launch.config.launch import Launch
from grpo_launch.findings import Change, Dependency, Finding, Rule, Severity, Skipped
from grpo_launch.spelling import closest
from grpo_launch.upstream import trl
from grpo_launch.upstream.faults import is_a_bad_guess
from grpo_launch.upstream.keys import Absence, absence_of, keys_for
from grpo_launch.upstream.trl.settings import DROPPABLE, NEVER_READ, other_spellings

UNKNOWN_KEY = Rule(
    "unknown-key",
    Severity.ERROR,
    cause="The script declares no such key on this release. TRL's own script drops it without a word, and trains with "
    "the default of whatever was meant.",
    fix="Correct its spelling, remove it, or install a release that has it.",
)
RENAMED_KEY = Rule(
    "renamed-key",
    Severity.ERROR,
    cause="This release knows the setting by another name, so the value that was written would be lost.",
    fix="The value is carried over to the name that the release reads.",
)
DEAD_KEY = Rule(
    "dead-key",
    Severity.ERROR,
    cause="This release has no such key, and its loss does not change what is learned. Most scripts stop on it.",
    fix="The key is dropped.",
)
MISSING_KEY = Rule(
    "missing-key",
    Severity.ERROR,
    cause="The script cannot start without this key.",
    fix="Add it to the recipe.",
    depends_on=(Dependency.SETTINGS,),
)

_NOT_THE_SCRIPTS = ("launch", "env")
_MOST_GUESSES = 50  # a file that is no recipe at all may have thousands of keys, and a guess takes a millisecond
_LONGEST_GUESSED_NAME = 80


@check
def undeclared_keys(context: CheckContext) -> Iterator[Outcome]:
    job = context.job
    names = [name for name in job.recipe if name not in job.keys and name not in _NOT_THE_SCRIPTS]
    unchecked = []
    for count, name in enumerate(names):
        absence = absence_of(name, job.stack)
        if absence and is_a_bad_guess(job.stack, absence.package):
            yield Skipped(UNKNOWN_KEY.code, f"{name} {absence}; name your release of {absence.package} in --stack")
        elif finding := _judged(job, str(name), job.recipe[name], absence, may_guess=count < _MOST_GUESSES):
            yield finding
        else:
            unchecked.append(str(name))
    if unchecked:
        reason = (
            f"not every key that the script accepts could be learned, so nothing is known of {', '.join(unchecked)}"
        )
        yield Skipped(UNKNOWN_KEY.code, reason)


@check
def required_keys(context: CheckContext) -> Iterator[Finding]:
    job = context.job
    needed = [name for name, key in job.keys.items() if key.required and name not in job.recipe]
    if Dependency.MODEL not in job.script.overrides and not job.recipe.get("model_name_or_path"):
        needed.append("model_name_or_path")
    for name in dict.fromkeys(needed) if job.script.takes_flags else ():
        key = job.keys.get(name)
        yield MISSING_KEY.found(f"{name} is not set", keys=[name], notes=[key.help] if key and key.help else [])


def _judged(job: Job, name: str, value: Any, absence: Absence | None, *, may_guess: bool) -> Finding | None:
    script = job.script
    if not script.takes_flags:
        return None  # it has a parser of its own
    guess = _meant_key(name, frozenset(job.keys)) if may_guess and not absence else None
    if script.keys_are_complete or (script.is_trls_own and (absence or guess)):
        return (
            _renamed(job, name, value, absence)
            or _dead(job, name, value, absence)
            or _unknown(job, name, absence, guess)
        )
    if not (absence or guess):
        return None
    sign = f"{name} {absence}" if absence else f"{name} looks like a slip for {guess}"
    return UNKNOWN_KEY.found(
        f"{sign}, but the script may declare it where its source could not be followed",
        help="Check that the script reads it.",
        keys=[name],
        severity=Severity.WARNING,
    )


def _renamed(job: Job, name: str, value: Any, absence: Absence | None) -> Finding | None:
    successor = next((other for other in other_spellings(name) if other in job.keys), None)
    if successor is None or (name == "warmup_ratio" and not _is_below_one(value)):
        return None
    if value is None or job.recipe.get(successor):
        change = Change(f"{successor} is what this release reads", removes=(name,))
    else:
        change = Change(f"this release's name for {name}", {successor: value}, removes=(name,))
    return RENAMED_KEY.found(
        f"{_absent(name, absence)}, so its value would be lost",
        help=f"Write {successor} instead.",
        keys=[name],
        correction=change,
    )


def _dead(job: Job, name: str, value: Any, absence: Absence | None) -> Finding | None:
    reason = DROPPABLE.get(name) if name not in keys_for(job.stack) else None
    asks_for_nothing = absence is not None and not value and not absence.key.default
    if asks_for_nothing or value in NEVER_READ.get(name, ()):
        reason = "it asks for what happens anyway"
    elif name == "vllm_mode" and value == "server" and job.stack.has(trl.ENGINE_IS_ALWAYS_A_SERVER):
        reason = "vLLM is always a server on this release"
    if reason is None:
        return None
    return DEAD_KEY.found(
        _absent(name, absence), help=f"Remove it: {reason}.", keys=[name], correction=Change(reason, removes=(name,))
    )


def _unknown(job: Job, name: str, absence: Absence | None, guess: str | None) -> Finding:
    if name in Launch.model_fields:
        guess = f"launch.{name}"
    if absence:
        bound = ">=" if absence.is_newer else "<"
        advice = f"Remove it, or install a release that has it: pip install '{absence.package}{bound}{absence.release}'"
    elif name in keys_for(job.stack):
        advice, guess = f"Remove it, or have the script parse TRL's {keys_for(job.stack)[name].owner}.", None
    elif guess:
        advice = f"Did you mean {guess}?"
    elif job.launcher_config.command.target and last_flag(job.launcher_config.command.arguments, name):
        advice = "Remove it. If it is meant for grpo-launch or the launcher, write it before the script."
    else:
        advice = "Remove it, or name the script that declares it in launch.script."
    if guess and job.written(guess) is None:
        suggestion = Change(f"{name} was probably meant as {guess}", {guess: job.recipe.get(name)}, removes=(name,))
    else:
        suggestion = Change("nothing reads it", removes=(name,))
    is_safe_to_try = name in job.recipe and not (guess or "").startswith("launch.")  # launch: is validated on reading
    reader = f"TRL's {job.stack.trainer.name} script" if job.script.is_trls_own else job.script.target
    return UNKNOWN_KEY.found(
        _absent(name, absence) if absence else f"{name} is not a key of {reader} on {job.stack.label('trl')}",
        help=advice,
        keys=[name],
        suggestion=suggestion if is_safe_to_try else None,
    )


def _absent(name: str, absence: Absence | None) -> str:
    return f"{name} {absence}" if absence else f"the script declares no {name}"


def _is_below_one(value: Any) -> bool:
    """warmup_steps takes a ratio too, but reads 1.0 as one step."""
    try:
        return float(value or 0) < 1
    except (TypeError, ValueError, OverflowError):
        return True  # carried over, to be reported as a bad value


@lru_cache(maxsize=256)
def _meant_key(name: str, declared: frozenset[str]) -> str | None:
    if len(name) > _LONGEST_GUESSED_NAME:
        return None
    spelling = name.lower().strip("-").replace("-", "_")
    candidates = sorted(declared.union(_NOT_THE_SCRIPTS))
    # A name with a word left out, such as `model_name` or `lr_scheduler`.
    words = set(spelling.split("_"))
    fuller = sorted((one for one in candidates if len(words) > 1 and words <= set(one.split("_"))), key=len)
    return closest(spelling, candidates, likeness=0.8) or next(iter(fuller), None)
