"""The variables through which the launcher reaches its ranks, so that the user's command stays as it was typed."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Final

ATTEMPT_VARIABLE = "GRPO_LAUNCH_ATTEMPT"
INTERVAL_VARIABLE = "GRPO_LAUNCH_HEARTBEAT_SECONDS"  # set only for processes that the watchdog watches
PATCHES_VARIABLE = "GRPO_LAUNCH_PATCHES"
STOP_POINT_VARIABLE = "GRPO_LAUNCH_STOP_POINT"  # unset in a real run, and otherwise one of these:
INSPECT = "inspect"
TRIAL = "trial"
REHEARSE = "rehearse"
RESUME_VARIABLE = "GRPO_LAUNCH_RESUME"  # a checkpoint's path, or LAST where only the script knows its output folder
LAST: Final = "last"
CHECK_REQUEST_NAME = "trainer-check-request.json"  # in the attempt's folder, if the trainer is to be checked
BOOTSTRAP_FOLDER = Path(__file__).parents[1] / "worker" / "bootstrap"


def with_bootstrap(pythonpath: str | None) -> str:
    # An empty entry would put the working directory on the path.
    return os.pathsep.join(filter(None, (str(BOOTSTRAP_FOLDER), pythonpath)))


def worker_environment(folder: Path, patches: Iterable[str], existing_pythonpath: str | None) -> dict[str, str]:
    """What to set for a command whose ranks report to `folder` and apply the workarounds named in `patches`."""
    return {
        "PYTHONPATH": with_bootstrap(existing_pythonpath),
        ATTEMPT_VARIABLE: str(folder.absolute()),  # a script may change directory
        PATCHES_VARIABLE: ",".join(patches),
    }
