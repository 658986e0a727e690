"""What a script's source shows that no setting can fix: a trainer that is not known, and imports that fail."""

from collections.abc import Iterator
from functools import lru_cache

from grpo_launch.checks.registry import CheckContext, check
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.upstream.trainers import TRAINERS
from grpo_launch.upstream.trl.exports import nearest_release_with

_KNOWN = " and ".join(trainer.name for trainer in TRAINERS)

UNCHECKED_TRAINER = Rule(
    "unchecked-trainer",
    Severity.WARNING,
    cause=f"Only {_KNOWN} are planned. Another trainer's run is launched, watched and stopped, but its memory and "
    "settings are not checked.",
    fix="Nothing needs to change.",
)
IMPORT_FAILS = Rule(
    "import-fails",
    Severity.ERROR,
    cause="The script, or a module of its project, imports something that this release of TRL lacks. An import in a "
    "function, or under `try` or `if`, is not held against it.",
    fix="Install the release that the message names, or change the import.",
)


@check
def trainer_is_known(context: CheckContext) -> Iterator[Finding]:
    script = context.job.script
    if script.other_trainer:
        yield UNCHECKED_TRAINER.found(
            f"{script.target} builds {script.other_trainer}, so the run is supervised but not checked",
            help=f"Memory and settings are checked for {_KNOWN}.",
            keys=["launch.script"],
        )


@check
def imports_exist(context: CheckContext) -> Iterator[Finding]:
    stack, missing = context.job.stack, context.job.script.missing_imports
    if not missing:
        return
    nearest = _nearest(frozenset((each.module, each.name) for each in missing), stack.versions["trl"])
    first, *others = dict.fromkeys(
        f"{each.place} imports {f'{each.name} from ' if each.name else ''}{each.module}" for each in missing
    )
    yield IMPORT_FAILS.found(
        f"{first}, which {stack.label('trl')} does not have",
        help=f"Change the import, or pip install trl=={nearest}" if nearest else "Change the import.",
        keys=["launch.script"],
        notes=[f"likewise, {other}" for other in others],
        severity=None if "trl" in stack.stated else Severity.WARNING,
    )


_nearest = lru_cache(maxsize=16)(nearest_release_with)  # a check runs many times in one plan
