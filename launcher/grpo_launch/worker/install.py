"""The first thing that the launcher does in each process of a run.

Every Python process of a run imports this module as it starts, so it imports the rest only where that is needed.
"""

import os
import sys
from types import ModuleType

from grpo_launch.protocol import stacks
from grpo_launch.worker.hooks import after_import

# As a program or as a module.
_RANK_LAUNCHERS = ("accelerate", "torchrun", "trl", "deepspeed", "ds")
_RANK_LAUNCHER_MODULES = ("accelerate.commands.", "torch.distributed.", "deepspeed.launcher.")


def install() -> None:
    if os.environ.get("GRPO_LAUNCH_SERVER"):
        from grpo_launch.worker.signals import ignore_in_server

        ignore_in_server()
        return
    if os.environ.get("GRPO_LAUNCH_STOP_POINT") == "rehearse":
        _rehearse()
        return
    if _starts_ranks():
        from grpo_launch.worker.signals import defer_in_launcher

        defer_in_launcher()
    after_import("trl", _attach)
    stacks.install()


def _rehearse() -> None:
    """A failure here ends the process: the script would otherwise train for real."""
    try:
        from grpo_launch.worker.attach import attach_to_a_rehearsal

        attach_to_a_rehearsal()
    except Exception:
        sys.excepthook(*sys.exc_info())
        os._exit(1)


def _starts_ranks() -> bool:
    program = next((argument for argument in sys.orig_argv[1:] if not argument.startswith("-")), "")
    return program.rpartition(os.sep)[2] in _RANK_LAUNCHERS or program.startswith(_RANK_LAUNCHER_MODULES)


def _attach(_trl: ModuleType) -> None:
    from grpo_launch.worker.attach import attach

    attach()
