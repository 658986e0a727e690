"""No launch overwrites another run's weights."""

import os
from collections.abc import Iterator
from pathlib import Path

from grpo_launch.checks.registry import CheckContext, Outcome, check
from grpo_launch.facts.checkpoint import OutputFolder
from grpo_launch.findings import Dependency, Finding, Rule, Severity
from grpo_launch.units import plural

OUTPUT_DIR_USED = Rule(
    "output-dir-used",
    Severity.ERROR,
    cause="output_dir holds an earlier run's weights. A new run would overwrite its model and delete its checkpoints.",
    fix="Pass --resume to go on with that run, or choose another output_dir. `launch.overwrite: true` gives it up.",
    depends_on=(Dependency.SETTINGS,),
)
OUTPUT_DIR_BUSY = Rule(
    "output-dir-busy",
    Severity.ERROR,
    cause="Another launch is training into output_dir, and only one of the two models would survive.",
    fix="Choose another output_dir, or wait for that launch to end.",
    depends_on=(Dependency.SETTINGS,),
)

_MOST_NOTES = 5


@check
def output_folder_is_free(context: CheckContext) -> Iterator[Outcome]:
    folder, checkpoint = context.facts.output_folder, context.facts.checkpoint
    if folder is None:
        return
    if folder.in_use_by:
        yield folder_is_busy(folder.path, folder.in_use_by)
    # Whether such a script resumes is seen when it calls train(), and it is refused then if it does not.
    elif not (checkpoint and lies_in(checkpoint.path, folder.path)) and not _may_resume(context, folder):
        yield from folder_is_used(folder)


def _may_resume(context: CheckContext, folder: OutputFolder) -> bool:
    return context.job.script.may_resume and any(each.defect is None for each in folder.checkpoints)


def lies_in(checkpoint: Path, output_dir: Path) -> bool:
    return os.path.realpath(checkpoint.parent) == os.path.realpath(output_dir)


def folder_is_busy(path: Path, holder: str) -> Finding:
    return OUTPUT_DIR_BUSY.found(f"{path} is in use by {holder}", keys=["output_dir"])


def folder_is_used(folder: OutputFolder) -> Iterator[Finding]:
    held = [f"model ({folder.models[0].relative_to(folder.path)})"] if folder.models else []
    held += [plural(len(folder.checkpoints), "checkpoint")] if folder.checkpoints else []
    if not held:
        return
    defects = [f"{each.path.name} is incomplete: {each.defect}" for each in folder.checkpoints if each.defect]
    no_way_on = (
        "It has no complete checkpoint for --resume to go on from. Choose another output_dir, or give that run up with "
        "`launch.overwrite: true`."
    )
    yield OUTPUT_DIR_USED.found(
        f"{folder.path} holds an earlier run's {' and '.join(held)}, which this run would overwrite",
        help=no_way_on if len(defects) == len(folder.checkpoints) else None,
        keys=["output_dir"],
        notes=defects[:_MOST_NOTES],
    )
