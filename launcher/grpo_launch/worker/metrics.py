"""Passing each step's metrics on to the launcher, and ending a run whose weights are no longer finite.

Both happen between a step and its log, evaluation and checkpoint. The trainer collects its metrics at every step,
whatever it logs and however seldom, and only there is the step's gradient norm to be had.
"""

import math
import os
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE
from grpo_launch.protocol.metrics import SETTINGS, Begun, Diverged, Stepped, append, report_divergence
from grpo_launch.protocol.stop import EXIT_STATUS_VARIABLE
from grpo_launch.upstream.trl.metrics import NAMES
from grpo_launch.worker.hooks import harmless, is_rl_trainer
from grpo_launch.worker.weights import not_finite
from grpo_launch.worker.wrapping import Function, around_train, as_trainer_callback

_AFTER_A_STEP = "_maybe_log_save_evaluate"


def install() -> None:
    if EXIT_STATUS_VARIABLE in os.environ:
        around_train(_train_observed)


def _train_observed(train: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not (is_rl_trainer(trainer) and hasattr(trainer, _AFTER_A_STEP)):
        return train(trainer, *args, **kwargs)
    observer = as_trainer_callback(_Observer)(trainer)
    trainer.add_callback(observer)
    try:
        with patch.object(trainer, _AFTER_A_STEP, observer.after_a_step):
            return train(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(type(observer))


class _Observer:
    """A TrainerCallback."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._log_save_evaluate = trainer, getattr(trainer, _AFTER_A_STEP)
        self._attempt = Path(os.environ[ATTEMPT_VARIABLE])
        self._step = 0
        self._counts_read: dict[str, int] = {}
        self._reports = False
        self._never_finite: set[str] | None = None  # as an unused weight may be. None: the weights cannot be read

    def on_train_begin(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._step = state.global_step
        with harmless("watching the weights"):
            self._never_finite = not_finite(self._trainer.model)
        with harmless("reading the metrics"):
            settings = {name: getattr(args, name) for name in SETTINGS if hasattr(args, name)}
            if args.local_process_index == 0:  # each machine has a record, and the trainer gathers from all ranks
                append(self._attempt, Begun(state.global_step, time.time(), state.max_steps, settings))
            self._reports = True

    def after_a_step(self, loss: Any, grad_norm: Any, *args: Any, **kwargs: Any) -> Any:
        if (step := self._trainer.state.global_step) > self._step:  # it is called at the end of an epoch too
            self._step = step
            self._report(grad_norm=grad_norm, learning_rate=kwargs.get("learning_rate"))
            self._exit_if_diverged()
        result = self._log_save_evaluate(loss, grad_norm, *args, **kwargs)
        self._counts_read = {name: len(values) for name, values in self._collected().items()}  # logging clears them
        return result

    def _collected(self) -> dict[str, list[float]]:
        collected = getattr(self._trainer, "_metrics", {})
        return collected.get("train", collected)  # type: ignore[no-any-return]  # the first releases keep no others

    def _report(self, **of_the_step: Any) -> None:
        if not self._reports:
            return
        self._reports = False  # a failure is said once
        with harmless("reading the metrics"):
            args = self._trainer.args
            new = {name: values[self._counts_read.get(name, 0) :] for name, values in self._collected().items()}
            if len(new.get("reward", ())) == 1 and self._groups_were_alike():
                new[NAMES["alike_share"][0]] = [1.0]
            # On every rank, since reading a sharded norm may need them all.
            new |= {name: [float(value)] for name, value in of_the_step.items() if value is not None}
            completions = getattr(args, "generation_batch_size", args.per_device_train_batch_size * args.world_size)
            prompts = len(new.get("reward", ())) * max(completions // args.num_generations, 1)
            if args.local_process_index == 0:
                means = {name: _mean(values) for name, values in new.items() if values}
                append(self._attempt, Stepped(self._step, time.time(), prompts, means))
            self._reports = True

    def _groups_were_alike(self) -> bool:
        """In the last generation. TRL's own figure counts the rounding of a group's mean as a difference."""
        size = self._trainer.args.num_generations
        by_function = [list(each) for each in getattr(self._trainer, "_logs", {}).get("rewards", {}).values()]
        groups = [rewards[start : start + size] for rewards in by_function for start in range(0, len(rewards), size)]
        return bool(groups) and all(reward == group[0] for group in groups for reward in group)

    def _exit_if_diverged(self) -> None:
        """Before a checkpoint of these weights can take a good one's place. The gradient's norm would not do as the
        sign: fp16 and ZeRO may skip a step that overflows, and a finite gradient may still ruin the weights."""
        from accelerate.utils import gather_object

        names: set[str] = set()
        if (never_finite := self._never_finite) is not None:
            self._never_finite = None
            with harmless("watching the weights"):
                names, self._never_finite = not_finite(self._trainer.model) - never_finite, never_finite
        if of_any_rank := gather_object([min(names)] if names else []):
            with harmless("reporting the divergence"):
                report_divergence(self._attempt, Diverged(self._step, of_any_rank[0]))
            raise SystemExit(int(os.environ[EXIT_STATUS_VARIABLE]))


def _mean(values: list[float]) -> float:
    """As the trainer logs it: a reward may apply to only some batches."""
    numbers = [float(value) for value in values if value is not None and not math.isnan(value)]
    return sum(numbers) / len(numbers) if numbers else math.nan
