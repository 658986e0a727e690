"""For `--inspect`: lets one process, with no GPU, build the config that many ranks on GPUs would."""

import functools
from types import ModuleType
from typing import Any

from grpo_launch.worker.hooks import after_import

INSPECT_VARIABLE = "GRPO_LAUNCH_INSPECT_RANKS"


def install(ranks: int) -> None:
    after_import("transformers.training_args", functools.partial(_stand_for, ranks))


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
