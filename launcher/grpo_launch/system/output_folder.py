"""What earlier runs have left for a job: the checkpoint that it resumes from, and the weights it would overwrite."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from math import inf
from pathlib import Path

from grpo_launch.config.fsdp import is_true
from grpo_launch.config.job import Job
from grpo_launch.facts.checkpoint import RESUME_KEY, Checkpoint, OutputFolder
from grpo_launch.protocol.output_lock import ROOT_NAME, launch_root, lock_holder
from grpo_launch.system.checkpoint_files import (
    checkpoint_folders,
    has_weights,
    last_complete,
    read_checkpoint,
    saved_at,
)

_MODEL_FILES = ("model*.safetensors", "pytorch_model*.bin", "adapter_model.*")


def known_output_dir(job: Job) -> Path | None:
    """None where only the script knows it."""
    output_dir = job.settings.output_dir
    return Path(output_dir) if output_dir and "output_dir" not in job.script.assigns else None


def checkpoint_to_resume(job: Job) -> Checkpoint | None:
    """A checkpoint that the recipe names is returned even if it is unusable, with its defect."""
    several_machines = job.num_machines > 1
    written = job.recipe.get(RESUME_KEY) if RESUME_KEY in job.keys else None
    if written and str(written).lower() not in ("true", "false", "none"):
        named = Path(str(written))
        last = last_complete(named.parent, several_machines=several_machines)  # which knows what was passed over
        return last if last and last.path == named else read_checkpoint(named, several_machines)
    output_dir = known_output_dir(job)
    wants_the_last = str(written).lower() == "true" or job.script.resumes_by_itself
    return last_complete(output_dir, several_machines=several_machines) if wants_the_last and output_dir else None


def may_overwrite(job: Job) -> bool:
    """`overwrite_output_dir` still says what the user wants on releases that have dropped it."""
    return bool(job.launch.overwrite) or is_true(job.written("overwrite_output_dir"))


def requeued_job() -> str | None:
    """This Slurm job's number, if it has been started before."""
    return os.environ.get("SLURM_JOB_ID") if os.environ.get("SLURM_RESTART_COUNT", "0") != "0" else None


def is_of_this_requeued_job(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.origin and checkpoint.origin.slurm_job and checkpoint.origin.slurm_job == requeued_job())


def output_folder_of(job: Job) -> OutputFolder | None:
    if (path := known_output_dir(job)) is None:
        return None
    folder = OutputFolder(path) if may_overwrite(job) else weights_in(path, several_machines=job.num_machines > 1)
    if requeued_job():  # its own lock may outlast a dead node, so the launch waits for it
        return folder
    return replace(folder, in_use_by=lock_holder(launch_root(path, beside=job.script.minds_its_output_folder)))


def weights_in(path: Path, *, saved_before: float = inf, several_machines: bool = False) -> OutputFolder:
    """Logs and other leftovers do not count, nor does what this Slurm job saved before it was requeued."""
    with suppress(OSError):  # a folder that cannot be read is another check's to report
        models = tuple(file for file in _models(path) if file.stat().st_mtime < saved_before)
        found = (read_checkpoint(each, several_machines) for each in checkpoint_folders(path) if has_weights(each))
        earlier = (each for each in found if saved_at(each) < saved_before and not is_of_this_requeued_job(each))
        return OutputFolder(path, models, tuple(earlier))
    return OutputFolder(path)


def _models(path: Path) -> Iterator[Path]:
    """Also in a folder such as `final/`, if it came after a launch into `path` and is not a run of its own."""
    first_launch = min((plan.stat().st_mtime for plan in path.glob(f"{ROOT_NAME}/*/plan.json")), default=None)
    for pattern in _MODEL_FILES:
        yield from filter(Path.is_file, sorted(path.glob(pattern)))
        if first_launch is None:
            continue
        for file in filter(Path.is_file, sorted(path.glob(f"*/{pattern}"))):
            is_apart = "checkpoint-" in file.parent.name or (file.parent / ROOT_NAME).exists()
            if not is_apart and file.stat().st_mtime >= first_launch:
                yield file
