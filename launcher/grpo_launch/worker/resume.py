"""Making `Trainer.train` resume from the right checkpoint, with the batch and the rate that were planned."""

import math
import os
import sys
import time
from contextlib import AbstractContextManager, ExitStack, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Any
from unittest.mock import patch

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE, LAST, RESUME_VARIABLE
from grpo_launch.protocol.output_rules import read_output_rules
from grpo_launch.system.checkpoint_files import checkpoint_folders, last_complete, read_checkpoint, saved_at
from grpo_launch.system.output_folder import is_of_this_requeued_job, requeued_job
from grpo_launch.worker import output_folder
from grpo_launch.worker.hooks import harmless, is_rl_trainer, warn
from grpo_launch.worker.wrapping import Function, around_train

_IMPORTED_AT = time.time()  # a checkpoint saved since is of an earlier train() in this process


def install() -> None:
    around_train(_train_resuming)


def _train_resuming(
    train: Function, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    with ExitStack() as patches:
        if is_rl_trainer(trainer):
            with harmless("choosing the checkpoint to resume from"):
                resume_from_checkpoint = _checkpoint(trainer.args, resume_from_checkpoint)
                if resume_from_checkpoint:
                    patches.enter_context(_planned_state(trainer.args))
                    patches.enter_context(_planned_learning_rate(trainer))
                if trainer.args.save_total_limit and trainer.args.should_save:
                    patches.enter_context(_rotation_without(trainer, _half_written(trainer.args)))
            with harmless("guarding the output folder"):
                attempt = Path(os.environ[ATTEMPT_VARIABLE])
                if trainer.args.should_save and (rules := read_output_rules(attempt)):
                    output_folder.guard(attempt, rules, trainer.args, resume_from_checkpoint)
                    patches.enter_context(output_folder.noting_the_origin(trainer, rules))
        return train(trainer, resume_from_checkpoint, *args, **kwargs)


def _checkpoint(arguments: Any, passed: Any) -> Any:
    """What `train` should be given, where the script gave it `passed`."""
    ordered = os.environ.pop(RESUME_VARIABLE, None)  # it holds for the first training only
    if ordered and ordered != LAST:
        return ordered
    wanted = ordered or passed
    if not wanted and passed is None and str(arguments.resume_from_checkpoint).lower() not in ("none", "false", ""):
        wanted = arguments.resume_from_checkpoint
        _say(arguments, "the script does not pass resume_from_checkpoint on to train(), so grpo-launch does")
    if not wanted:
        return _saved_before_the_requeue(arguments) or passed

    output_dir, several_machines = Path(arguments.output_dir), arguments.save_on_each_node
    folders = checkpoint_folders(output_dir)
    if wanted != LAST and str(wanted).lower() != "true":
        # get_last_checkpoint takes the highest number, whole or not. Any other path is somebody's own choice.
        is_the_highest = folders and Path(wanted).resolve() == folders[0].resolve()
        is_named = str(wanted) == str(arguments.resume_from_checkpoint)
        if not is_the_highest or (is_named and read_checkpoint(folders[0], several_machines).defect is None):
            return str(wanted)
    checkpoint = last_complete(output_dir, several_machines=several_machines)
    for folder in takewhile(lambda folder: not checkpoint or folder != checkpoint.path, folders):
        reason = read_checkpoint(folder, several_machines).defect or "it is of an older run"
        _say(arguments, f"passing over {folder}: {reason}")
    if checkpoint is None:
        _say(arguments, f"{output_dir} holds no complete checkpoint to resume from")
    return checkpoint and str(checkpoint.path)


def _saved_before_the_requeue(arguments: Any) -> str | None:
    if not requeued_job():
        return None
    checkpoint = last_complete(Path(arguments.output_dir))
    if not (checkpoint and is_of_this_requeued_job(checkpoint) and saved_at(checkpoint) < _IMPORTED_AT):
        return None
    _say(arguments, f"Slurm has requeued this job, so it resumes from {checkpoint.path}")
    return str(checkpoint.path)


def _say(arguments: Any, message: str) -> None:
    if arguments.local_process_index == 0:
        warn(message)


def _half_written(arguments: Any) -> set[str]:
    folders = checkpoint_folders(Path(arguments.output_dir))
    return {folder.name for folder in folders if read_checkpoint(folder, arguments.save_on_each_node).defect}


def _rotation_without(trainer: Any, half_written: set[str]) -> AbstractContextManager[object]:
    """`save_total_limit` counts half-written checkpoints too, and would delete a complete one to keep them."""
    if not half_written:
        return nullcontext()
    # Where transformers 4 and 5 list what they may delete.
    places = ((trainer, "_sorted_checkpoints"), (sys.modules["transformers.trainer_utils"], "sort_checkpoints"))
    owner, name = next((owner, name) for owner, name in places if hasattr(owner, name))
    listed = getattr(owner, name)

    def complete_ones(*args: Any, **kwargs: Any) -> list[str]:
        paths = listed(*args, **kwargs)
        return [path for path in paths if Path(path).name not in half_written or not read_checkpoint(Path(path)).defect]

    return patch.object(owner, name, complete_ones)


def _planned_state(arguments: Any) -> AbstractContextManager[object]:
    """Trainer restores the checkpoint's intervals, and in transformers 4 and early 5 its micro-batch too.

    Beside the new accumulation steps of a split, that would enlarge every step and skip the wrong amount of data.
    """
    state_class = sys.modules["transformers.trainer"].TrainerState
    original = state_class.__dict__["load_from_json"]

    def load_from_json(cls: Any, json_path: str) -> Any:
        state = original.__func__(cls, json_path)
        if not arguments.auto_find_batch_size:
            state.train_batch_size = arguments.train_batch_size
        for name in ("logging_steps", "eval_steps", "save_steps"):
            if interval := getattr(arguments, name, None):  # below 1, a share of the run
                last_step = arguments.max_steps if arguments.max_steps > 0 else state.max_steps
                setattr(state, name, interval if interval >= 1 else math.ceil(last_step * interval))
        return state

    return patch.object(state_class, "load_from_json", classmethod(load_from_json))


def _planned_learning_rate(trainer: Any) -> AbstractContextManager[object]:
    """The saved scheduler brings the old run's rate with it. Only its position is wanted."""
    load = trainer._load_optimizer_and_scheduler

    def load_keeping_the_rate(checkpoint: Any) -> None:
        scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)  # inside accelerate's wrapper
        planned = list(getattr(scheduler, "base_lrs", ()))
        load(checkpoint)
        if not hasattr(scheduler, "lr_lambdas"):
            if planned != list(getattr(scheduler, "base_lrs", ())):
                _say(trainer.args, f"{type(scheduler).__name__} keeps the checkpoint's learning rate, not the new one")
            return
        with harmless("applying the learning rate"):
            rates = [rate * at(scheduler.last_epoch) for rate, at in zip(planned, scheduler.lr_lambdas, strict=True)]
            scheduler.base_lrs, scheduler._last_lr = planned, rates
            for group, initial_rate, rate in zip(scheduler.optimizer.param_groups, planned, rates, strict=True):
                group.update(initial_lr=initial_rate, lr=rate)

    return patch.object(trainer, "_load_optimizer_and_scheduler", load_keeping_the_rate)
