"""Save and stop, inside a rank: after each step the ranks agree whether any of them has been asked to."""

import os
from pathlib import Path
from typing import Any, NoReturn

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE
from grpo_launch.protocol.stop import EXIT_STATUS_VARIABLE, StopFiles, Stopped
from grpo_launch.worker import signals
from grpo_launch.worker.hooks import harmless, is_rl_trainer
from grpo_launch.worker.wrapping import Function, around_on_import, around_train, as_trainer_callback


def install() -> None:
    if EXIT_STATUS_VARIABLE in os.environ:
        around_train(_train_until_stopped)
        around_on_import("torch.utils.data._utils.signal_handling", "_set_worker_signal_handlers", _start_data_loader)


def _start_data_loader(set_handlers: Function) -> None:
    set_handlers()
    signals.defer_in_data_loader()


def _train_until_stopped(train: Function, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    if not is_rl_trainer(trainer):
        return train(trainer, *args, **kwargs)
    callback_class = as_trainer_callback(_SaveAndStop)
    trainer.add_callback(callback_class())  # last, so that it sees what the others have decided
    try:
        return train(trainer, *args, **kwargs)
    finally:
        trainer.remove_callback(callback_class)


class _SaveAndStop:
    """A TrainerCallback. It exits rather than let `train` return, after which a script publishes its final model."""

    def __init__(self) -> None:
        self._files = StopFiles(Path(os.environ[ATTEMPT_VARIABLE]))

    def on_train_begin(self, args: Any, *_: Any, **__: Any) -> None:
        with harmless("preparing to save on a signal"):
            signals.defer_in_rank()
            self._files.begin_training(saves=args.save_strategy != "no")

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if (number := self._agreed_signal(control)) is None:
            return
        if args.save_strategy == "no" and not control.should_save:
            self._exit(Stopped(state.global_step, None, number))
        control.should_save, control.should_evaluate = True, False

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.save_strategy != "no" and self._agreed_signal(control) is not None:
            control.should_save = True

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Agreeing is a barrier too, so every rank's part of the checkpoint is written before any rank exits.
        if (number := self._agreed_signal(control)) is not None:
            checkpoint = Path(args.output_dir, f"checkpoint-{state.global_step}").absolute()
            self._exit(Stopped(state.global_step, str(checkpoint), number))

    def _agreed_signal(self, control: Any) -> int | None:
        """None if training goes on, or is ending by itself."""
        from accelerate.utils import gather_object

        votes = gather_object([(self._files.requested(), control.should_training_stop)])
        if any(is_ending for _, is_ending in votes):
            return None
        return max((number for number, _ in votes if number is not None), default=None)

    def _exit(self, stopped: Stopped) -> NoReturn:
        with harmless("reporting the stop"):
            self._files.answer(stopped)
        signals.call_own_handler(stopped.signal)
        raise SystemExit(int(os.environ[EXIT_STATUS_VARIABLE]))
