"""For `--trial`: the script's trainer takes two real steps in its worst case, and the process then ends."""

import functools
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from grpo_launch.worker import keep_nothing
from grpo_launch.worker.hooks import after_import, exit_at_once, is_rl_trainer, warn
from grpo_launch.worker.trial import worst_case
from grpo_launch.worker.trial.steps import Steps
from grpo_launch.worker.wrapping import Function, around, as_trainer_callback


def install(folder: Path) -> None:
    after_import("transformers.trainer", functools.partial(_attach, folder))


def _attach(folder: Path, module: ModuleType) -> None:
    keep_nothing.forbid_saving(module.Trainer)

    @around(module.Trainer, "__init__")
    def _(construct: Function, trainer: Any, model: Any = None, args: Any = None, *others: Any, **kwargs: Any) -> None:
        if args is not None:
            keep_nothing.silence(args, folder / "output")
            worst_case.lengthen_vllms_completions(args)
        construct(trainer, model, args, *others, **kwargs)

    @around(module.Trainer, "train")
    def _(train: Function, trainer: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> NoReturn:
        if not is_rl_trainer(trainer):
            warn(f"{type(trainer).__name__} is about to train, and generates no completions. A trial stops here.")
            exit_at_once(0)
        try:
            keep_nothing.remove_trackers(trainer)
            steps = as_trainer_callback(Steps)(trainer, folder)
            trainer.add_callback(steps)
            train(trainer, None, *args, **kwargs)
            steps.finish()
        except BaseException:
            traceback.print_exc()
            exit_at_once(1)
        exit_at_once(0)
