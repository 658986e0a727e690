"""The one place where the launcher attaches to a rank.

Every Python process of a run imports this module as it starts, so whatever is heavier waits for TRL to be imported.
"""

import os
import sys
from types import ModuleType

from grpo_launch.protocol import stacks
from grpo_launch.worker.hooks import Harmless, after_import

# As a program or as a module.
_RANK_LAUNCHERS = ("accelerate", "torchrun", "trl", "deepspeed", "ds")
_RANK_LAUNCHER_MODULES = ("accelerate.commands.", "torch.distributed.", "deepspeed.launcher.")


def install() -> None:
    if os.environ.get("GRPO_LAUNCH_SERVER"):
        from grpo_launch.worker.signals import ignore_in_server

        ignore_in_server()
        return
    if _starts_ranks():
        from grpo_launch.worker.signals import defer_in_launcher

        defer_in_launcher()
    after_import("trl", _attach)
    stacks.install()


def _starts_ranks() -> bool:
    program = next((word for word in sys.orig_argv[1:] if not word.startswith("-")), "")
    return program.rpartition(os.sep)[2] in _RANK_LAUNCHERS or program.startswith(_RANK_LAUNCHER_MODULES)


def _attach(_trl: ModuleType) -> None:
    from pathlib import Path

    from grpo_launch.protocol.environment import (
        ATTEMPT_VARIABLE,
        CHECK_REQUEST_NAME,
        INSPECT_VARIABLE,
        PATCHES_VARIABLE,
    )
    from grpo_launch.worker import heartbeat, inspection, resume, stopping, trainer_check
    from grpo_launch.worker.workarounds import WORKAROUNDS

    for name in filter(None, os.environ.get(PATCHES_VARIABLE, "").split(",")):
        with Harmless(f"the workaround {name}"):
            WORKAROUNDS[name]()
    with Harmless("the heartbeat"):
        heartbeat.start()
    resume.install()
    stopping.install()
    folder = Path(os.environ[ATTEMPT_VARIABLE])
    if (folder / CHECK_REQUEST_NAME).exists():
        trainer_check.install(folder)
    if ranks := os.environ.get(INSPECT_VARIABLE):
        inspection.install(int(ranks))
