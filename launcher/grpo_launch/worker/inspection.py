"""For `--inspect`: lets one process, with no GPU, build the config that many ranks on GPUs would."""

import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from grpo_launch.protocol.environment import CHECK_REQUEST_NAME
from grpo_launch.worker.hooks import after_import, exit_at_once, warn
from grpo_launch.worker.wrapping import Function, around, around_train


def install(folder: Path) -> None:
    ranks = json.loads((folder / CHECK_REQUEST_NAME).read_bytes())["ranks"]
    after_import("transformers.training_args", functools.partial(_stand_for, ranks))
    around_train(_refuse_to_train)


def _refuse_to_train(_train: Function, trainer: Any, *_args: Any, **_kwargs: Any) -> None:
    """A trainer that the trainer check does not know, or one that comes before it, must not train in a dry run."""
    warn(f"{type(trainer).__name__} is about to train, and is not a trainer that is checked. A dry run stops here.")
    exit_at_once(0)


def _stand_for(ranks: int, module: ModuleType) -> None:
    @around(module.TrainingArguments, "__post_init__")
    def _(finish: Function, config: Any) -> None:
        # Each of these makes the config look for hardware, or join a process group.
        neutral = {"use_cpu": True, "tf32": None, "deepspeed": None, "ddp_backend": None, "fsdp": type(config).fsdp}
        written = {name: getattr(config, name) for name in neutral}
        vars(config).update(neutral)
        finish(config)
        vars(config).update(written)

    module.TrainingArguments.world_size = property(lambda _config: ranks)
