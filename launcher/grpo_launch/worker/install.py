"""The one place where the launcher attaches to a rank.

Every Python process of a run imports this module as it starts, so whatever is heavier waits for TRL to be imported.
"""

import os
from types import ModuleType

from grpo_launch.protocol import stacks
from grpo_launch.worker.hooks import Harmless, after_import


def install() -> None:
    after_import("trl", _attach)
    stacks.install()


def _attach(_trl: ModuleType) -> None:
    from pathlib import Path

    from grpo_launch.protocol.environment import ATTEMPT_VARIABLE, DOOR_REQUEST_NAME, INSPECT_VARIABLE, PATCHES_VARIABLE
    from grpo_launch.worker import door, heartbeat, inspection, resume
    from grpo_launch.worker.workarounds import WORKAROUNDS

    for name in filter(None, os.environ.get(PATCHES_VARIABLE, "").split(",")):
        with Harmless(f"the workaround {name}"):
            WORKAROUNDS[name]()
    with Harmless("the heartbeat"):
        heartbeat.start()
    resume.install()
    folder = Path(os.environ[ATTEMPT_VARIABLE])
    if (folder / DOOR_REQUEST_NAME).exists():
        door.install(folder)
    if ranks := os.environ.get(INSPECT_VARIABLE):
        inspection.install(int(ranks))
