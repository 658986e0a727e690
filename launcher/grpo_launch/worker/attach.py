"""What the launcher attaches to a process once it has imported TRL."""

import os
from pathlib import Path

from grpo_launch.protocol.environment import (
    ATTEMPT_VARIABLE,
    CHECK_REQUEST_NAME,
    INSPECT,
    PATCHES_VARIABLE,
    STOP_POINT_VARIABLE,
)
from grpo_launch.worker import heartbeat, inspection, metrics, resume, stopping
from grpo_launch.worker.hooks import Harmless
from grpo_launch.worker.workarounds import WORKAROUNDS


def attach() -> None:
    for name in filter(None, os.environ.get(PATCHES_VARIABLE, "").split(",")):
        with Harmless(f"the workaround {name}"):
            WORKAROUNDS[name]()
    with Harmless("the heartbeat"):
        heartbeat.start()
    resume.install()
    stopping.install()
    if STOP_POINT_VARIABLE not in os.environ:
        metrics.install()
    folder = Path(os.environ[ATTEMPT_VARIABLE])
    if os.environ.get(STOP_POINT_VARIABLE) == INSPECT:
        inspection.install(folder)
    if (folder / CHECK_REQUEST_NAME).exists():
        from grpo_launch.worker.trainer_check import hook  # it brings the whole planner

        hook.install(folder)
