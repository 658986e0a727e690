"""Making `Trainer.train` resume from the right checkpoint, with the batch that was planned."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_launch.protocol.environment import LAST, RESUME_VARIABLE
from grpo_launch.worker.hooks import Harmless, after_import, warn


def install() -> None:
    after_import("transformers.trainer", _wrap_train)


def _wrap_train(module: ModuleType) -> None:
    train = module.Trainer.train

    @functools.wraps(train)
    def train_resuming(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as patches:
            if _trains_by_grpo(trainer):
                with Harmless("choosing the checkpoint to resume from"):
                    resume_from_checkpoint = _checkpoint(trainer.args, resume_from_checkpoint)
                    if resume_from_checkpoint and not trainer.args.auto_find_batch_size:
                        patches.enter_context(_planned_micro_batch(module.TrainerState, trainer.args))
                    if trainer.args.save_total_limit and trainer.args.should_save:
                        patches.enter_context(_rotation_without(trainer, _half_written(trainer.args.output_dir)))
            return train(trainer, resume_from_checkpoint, *args, **kwargs)

    module.Trainer.train = train_resuming


def _trains_by_grpo(trainer: Any) -> bool:
    """A script may first warm up with another trainer, to which the checkpoint does not belong."""
    return hasattr(trainer.args, "num_generations")


def _checkpoint(arguments: Any, passed: Any) -> Any:
    """What `train` should be given, where the script gave it `passed`."""
    from grpo_launch.probe.checkpoint_files import checkpoint_folders, last_complete, read_checkpoint

    ordered = os.environ.pop(RESUME_VARIABLE, None)  # it holds for the first training only
    if ordered and ordered != LAST:
        return ordered
    wanted = ordered or passed
    if not wanted and passed is None and str(arguments.resume_from_checkpoint).lower() not in ("none", "false", ""):
        wanted = arguments.resume_from_checkpoint
        _say(arguments, "the script does not pass resume_from_checkpoint on to train(), so grpo-launch does")
    if not wanted:
        return passed

    output_dir = Path(arguments.output_dir)
    folders = checkpoint_folders(output_dir)
    if wanted != LAST and str(wanted).lower() != "true":
        # get_last_checkpoint takes the highest number, whole or not. Any other path is somebody's own choice.
        is_the_highest = folders and Path(wanted).resolve() == folders[0].resolve()
        if not is_the_highest or read_checkpoint(folders[0]).defect is None:
            return str(wanted)
    checkpoint = last_complete(output_dir)
    for folder in folders[: len(checkpoint.passed_over) if checkpoint else None]:
        _say(arguments, f"passing over {folder}: {read_checkpoint(folder).defect}")
    if checkpoint is None:
        _say(arguments, f"{output_dir} holds no complete checkpoint, so training starts from the beginning")
    return checkpoint and str(checkpoint.path)


def _say(arguments: Any, message: str) -> None:
    if arguments.local_process_index == 0:
        warn(message)


def _half_written(output_dir: str) -> set[str]:
    from grpo_launch.probe.checkpoint_files import checkpoint_folders, read_checkpoint

    return {folder.name for folder in checkpoint_folders(Path(output_dir)) if read_checkpoint(folder).defect}


@contextmanager
def _rotation_without(trainer: Any, half_written: set[str]) -> Iterator[None]:
    """`save_total_limit` counts half-written checkpoints too, and would delete a complete one to keep them."""
    from grpo_launch.probe.checkpoint_files import read_checkpoint

    if not half_written:
        yield
        return
    # Where transformers 4 and 5 list what they may delete.
    places = ((trainer, "_sorted_checkpoints"), (sys.modules["transformers.trainer_utils"], "sort_checkpoints"))
    owner, name = next((owner, name) for owner, name in places if hasattr(owner, name))
    listed = getattr(owner, name)

    def complete_ones(*args: Any, **kwargs: Any) -> list[str]:
        paths = listed(*args, **kwargs)
        return [path for path in paths if Path(path).name not in half_written or not read_checkpoint(Path(path)).defect]

    setattr(owner, name, complete_ones)
    try:
        yield
    finally:
        setattr(owner, name, listed)


@contextmanager
def _planned_micro_batch(state_class: Any, arguments: Any) -> Iterator[None]:
    """transformers 4 and early 5 restore the checkpoint's micro-batch but keep the new accumulation steps.

    After a split that would enlarge every step, and skip the wrong amount of data.
    """
    original = state_class.__dict__["load_from_json"]

    def load_from_json(cls: Any, json_path: str) -> Any:
        state = original.__func__(cls, json_path)
        state.train_batch_size = arguments.train_batch_size
        return state

    state_class.load_from_json = classmethod(load_from_json)
    try:
        yield
    finally:
        state_class.load_from_json = original
