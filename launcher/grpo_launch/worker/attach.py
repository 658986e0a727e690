"""What the launcher attaches to a process once it has imported TRL."""

import json
import os
from pathlib import Path

from grpo_launch.protocol.environment import (
    ATTEMPT_VARIABLE,
    CHECK_REQUEST_NAME,
    INSPECT,
    PATCHES_VARIABLE,
    REHEARSE,
    STOP_POINT_VARIABLE,
    TRIAL,
)
from grpo_launch.protocol.rehearsal import REQUEST_NAME, Request
from grpo_launch.worker import heartbeat, inspection, metrics, resume, rollout_count, stopping, trial
from grpo_launch.worker.hooks import after_import, harmless
from grpo_launch.worker.workarounds import WORKAROUNDS


def attach() -> None:
    _apply_workarounds()
    with harmless("the heartbeat"):
        heartbeat.start()
    if STOP_POINT_VARIABLE not in os.environ:
        metrics.install()
    folder = Path(os.environ[ATTEMPT_VARIABLE])
    if os.environ.get(STOP_POINT_VARIABLE) == TRIAL:
        trial.install(folder)
    else:
        resume.install()
        stopping.install()
    rollout_count.install()
    if os.environ.get(STOP_POINT_VARIABLE) == INSPECT:
        inspection.install(folder)
    if (folder / CHECK_REQUEST_NAME).exists():
        from grpo_launch.worker import nothing_to_train
        from grpo_launch.worker.trainer_check import hook  # it brings the whole planner

        hook.install(folder, os.environ.get(STOP_POINT_VARIABLE))
        nothing_to_train.install(folder)


def attach_to_a_rehearsal() -> None:
    """Before the script's first line. Nothing is saved, resumed or stopped, so none of that is attached."""
    from grpo_launch.worker import rehearsal
    from grpo_launch.worker.trainer_check import hook

    os.environ[STOP_POINT_VARIABLE] = INSPECT  # for the processes that it starts, which then cannot train either
    folder = Path(os.environ[ATTEMPT_VARIABLE])
    request = Request(**json.loads((folder / REQUEST_NAME).read_bytes()))
    rehearsal.install(folder, request)
    after_import("trl", lambda _: _apply_workarounds())
    rollout_count.install()
    if request.checks_trainer:
        hook.install(folder, REHEARSE)


def _apply_workarounds() -> None:
    for name in filter(None, os.environ.get(PATCHES_VARIABLE, "").split(",")):
        with harmless(f"the workaround {name}"):
            WORKAROUNDS[name]()
