"""Guarding the folder that a trainer really saves to, and noting in each checkpoint which run saved it."""

import functools
import json
import os
import time
from contextlib import AbstractContextManager
from dataclasses import asdict
from pathlib import Path
from typing import Any, BinaryIO, NoReturn
from unittest.mock import patch

from grpo_launch.errors import ExitStatus
from grpo_launch.facts.checkpoint import ORIGIN_NAME, Origin
from grpo_launch.findings import Finding
from grpo_launch.protocol.output_lock import LockedError, launch_root, take_lock
from grpo_launch.protocol.output_rules import OutputRules
from grpo_launch.worker.hooks import exit_at_once, harmless

_locks: dict[Path, BinaryIO | None] = {}  # held until the process ends, since the model is saved after train()
trainer_experiment: dict[str, Any] = {}  # filled in by the trainer check


def guard(attempt: Path, rules: OutputRules, arguments: Any, checkpoint: Any) -> None:
    """Ends a rank that saves, rather than let it overwrite another run. The others cannot train without it."""
    # Only the rank that saves waits for these: they bring much of the planner.
    from grpo_launch.checks.output_folder import folder_is_busy, folder_is_used, lies_in
    from grpo_launch.system.output_folder import weights_in

    folder = Path(arguments.output_dir)
    is_locked = folder.resolve() in _locks or str(folder.resolve()) == rules.locked_folder
    if arguments.process_index == 0 and not (is_locked or rules.may_share):
        root = launch_root(folder, beside=rules.lock_is_beside)
        try:
            _locks[folder.resolve()] = take_lock(root, rules.lock_wait_seconds)
        except LockedError as holder:
            _refuse(attempt, folder_is_busy(folder, str(holder)))
    may_overwrite = rules.may_overwrite or getattr(arguments, "overwrite_output_dir", False)
    if not may_overwrite and not (checkpoint and lies_in(Path(checkpoint), folder)):
        earlier = weights_in(folder, saved_before=rules.started_at, several_machines=arguments.save_on_each_node)
        for finding in folder_is_used(earlier):
            _refuse(attempt, finding)


def _refuse(attempt: Path, finding: Finding) -> NoReturn:
    with harmless("reporting the refusal"):
        from grpo_launch.run.trainer_check import report_refusal  # it brings the whole planner

        report_refusal(attempt, finding)
    exit_at_once(ExitStatus.REFUSED)


def noting_the_origin(trainer: Any, rules: OutputRules) -> AbstractContextManager[object]:
    save = trainer._save_checkpoint

    @functools.wraps(save)
    def note_and_save(*args: Any, **kwargs: Any) -> Any:
        with harmless("noting the checkpoint's origin"):  # first, so that a half-written one has it too
            if not getattr(trainer, "hp_search_backend", None):  # a search saves elsewhere
                _write_origin(trainer.args, trainer.state.global_step, rules)
        return save(*args, **kwargs)

    return patch.object(trainer, "_save_checkpoint", note_and_save)


def _write_origin(arguments: Any, step: int, rules: OutputRules) -> None:
    origin = Origin(
        saved_at=time.time(),
        ranks=arguments.world_size,
        on_each_node=arguments.save_on_each_node,
        slurm_job=os.environ.get("SLURM_JOB_ID"),
        recipe=rules.experiment,
        trainer=trainer_experiment or None,
    )
    folder = Path(arguments.output_dir, f"checkpoint-{step}")
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{ORIGIN_NAME}.{arguments.process_index}"  # several machines may save into one folder
    draft.write_text(json.dumps(asdict(origin), indent=2) + "\n", encoding="utf-8")
    draft.replace(folder / ORIGIN_NAME)
