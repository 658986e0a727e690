"""Refusing a run that would change no weight. It looks as `train()` begins, since a script may unfreeze until then."""

import functools
from pathlib import Path
from typing import Any

from grpo_launch.checks.trainable import NOTHING_TO_TRAIN
from grpo_launch.errors import ExitStatus
from grpo_launch.run.trainer_check import read_request, report_refusal
from grpo_launch.worker.hooks import harmless
from grpo_launch.worker.wrapping import Function, around_train


def install(folder: Path) -> None:
    around_train(functools.partial(_train_unless_frozen, folder))


def why_nothing_trains(trainer: Any) -> str | None:
    trainable = {id(each) for each in trainer.model.parameters() if each.requires_grad}
    if not trainable:
        adapters = getattr(trainer.model, "peft_config", {}).values()
        if any(adapter.inference_mode for adapter in adapters):
            return "every parameter is frozen: the adapter was loaded for inference, without is_trainable=True"
        return "every parameter of the model is frozen"
    groups = getattr(trainer.optimizer, "param_groups", None)  # None until the trainer makes its own
    is_the_scripts = groups and not trainer.state.global_step  # once DeepSpeed has trained, it holds flat copies
    if is_the_scripts and trainable.isdisjoint(id(each) for group in groups or () for each in group["params"]):
        return "the optimizer holds none of the model's trainable parameters"
    return None


def _train_unless_frozen(folder: Path, train: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    with harmless("looking for something to train"):
        reason = why_nothing_trains(trainer)
        if reason and NOTHING_TO_TRAIN.code not in read_request(folder).ignored_codes:
            # Every rank comes to the same answer, and the first to end takes the others with it.
            report_refusal(folder, NOTHING_TO_TRAIN.found(reason))
            raise SystemExit(ExitStatus.REFUSED.value)
    return train(trainer, *args, **kwargs)
