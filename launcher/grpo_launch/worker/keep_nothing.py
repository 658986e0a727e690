"""Keeping a trainer from saving, reporting or pushing, in an attempt that is thrown away."""

import sys
from pathlib import Path
from typing import Any

_QUIET = {
    "report_to": [],
    "push_to_hub": False,
    "log_completions_hub_repo": None,
    "enable_jit_checkpoint": False,
    "eval_on_start": False,
}


def forbid_saving(trainer_class: Any) -> None:
    for name in ("save_model", "save_state", "_save_checkpoint", "push_to_hub"):
        setattr(trainer_class, name, lambda *_args, **_kwargs: None)


def silence(config: Any, output_dir: Path) -> None:
    wandb = sys.modules.get("wandb")
    if wandb and "wandb" in config.report_to and wandb.run is None:  # a reward may log to the trainer's run
        wandb.init(mode="disabled")
    vars(config).update({key: value for key, value in _QUIET.items() if hasattr(config, key)})
    config.output_dir = str(output_dir)


def remove_trackers(trainer: Any) -> None:
    for callback in list(trainer.callback_handler.callbacks):
        if type(callback).__module__.startswith("transformers.integrations"):
            trainer.remove_callback(callback)
