"""For `--inspect`: lets one process, with no GPU, build the config that many ranks on GPUs would."""

import functools
import json
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from grpo_launch.protocol.environment import CHECK_REQUEST_NAME
from grpo_launch.worker.hooks import after_import, warn


def install(folder: Path) -> None:
    ranks = json.loads((folder / CHECK_REQUEST_NAME).read_bytes())["ranks"]
    after_import("transformers.training_args", functools.partial(_stand_for, ranks))
    after_import("transformers.trainer", _forbid_training)


def stop() -> NoReturn:
    """Not by an exception: a script's `finally` might save or upload a model."""
    sys.stdout.flush()
    os._exit(0)


def _forbid_training(module: ModuleType) -> None:
    """A trainer that the trainer check does not know, or one that comes before it, must not train in a dry run."""

    def refuse(trainer: Any, *_args: Any, **_kwargs: Any) -> None:
        warn(f"{type(trainer).__name__} is about to train, and is not a trainer that is checked. A dry run stops here.")
        stop()

    module.Trainer.train = refuse


def _stand_for(ranks: int, module: ModuleType) -> None:
    arguments = module.TrainingArguments
    finish = arguments.__post_init__

    @functools.wraps(finish)
    def finish_without_devices(config: Any) -> None:
        # Each of these makes the config look for hardware, or join a process group.
        neutral = {"use_cpu": True, "tf32": None, "deepspeed": None, "ddp_backend": None, "fsdp": type(config).fsdp}
        written = {name: getattr(config, name) for name in neutral}
        vars(config).update(neutral)
        finish(config)
        vars(config).update(written)

    arguments.__post_init__ = finish_without_devices
    arguments.world_size = property(lambda _config: ranks)
