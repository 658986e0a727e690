"""For `--trial`: the script's trainer takes two real steps in its worst case, and the process then ends."""

import functools
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from grpo_launch.worker import keep_nothing
from grpo_launch.worker.hooks import after_import, is_rl_trainer, warn
from grpo_launch.worker.trial import worst_case
from grpo_launch.worker.trial.steps import Steps


def install(folder: Path) -> None:
    after_import("transformers.trainer", functools.partial(_attach, folder))


def _attach(folder: Path, module: ModuleType) -> None:
    construct, train = module.Trainer.__init__, module.Trainer.train
    keep_nothing.forbid_saving(module.Trainer)

    @functools.wraps(construct)
    def construct_quietly(trainer: Any, model: Any = None, args: Any = None, *others: Any, **kwargs: Any) -> None:
        if args is not None:
            keep_nothing.silence(args, folder / "output")
            worst_case.lengthen_vllms_completions(args)
        construct(trainer, model, args, *others, **kwargs)

    @functools.wraps(train)
    def try_training(trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> NoReturn:
        if not is_rl_trainer(trainer):
            warn(f"{type(trainer).__name__} is about to train, and generates no completions. A trial stops here.")
            _exit(0)
        try:
            keep_nothing.remove_trackers(trainer)
            steps = type("TrialSteps", (Steps, module.TrainerCallback), {})(trainer, folder)
            trainer.add_callback(steps)
            train(trainer, None, *args, **kwargs)
            steps.finish()
        except BaseException:
            traceback.print_exc()
            _exit(1)
        _exit(0)

    module.Trainer.__init__, module.Trainer.train = construct_quietly, try_training


def _exit(status: int) -> NoReturn:
    """Not by an exception: a script's `finally` might save or upload a model."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
