"""The exit status of the rank that failed first, which its own launcher only prints.

accelerate and torchrun exit 1 whatever that status was, and DeepSpeed's launcher turns SIGKILL into 247.
"""

import re
import signal

from grpo_launch.config.launchers import Launcher
from grpo_launch.errors import SIGNAL_BASE

# Python's convention: a negative number is the signal that ended the process.
_REPORTED = re.compile(
    r"failed \(exitcode: (-?\d{1,3})\) local_rank"  # torch.distributed.elastic.multiprocessing.api
    r"|\] exits with return code = (-?\d{1,3})"  # deepspeed.launcher.launch
    r"|\]' returned non-zero exit status (\d{1,3})\.$"  # accelerate's CalledProcessError, for a lone process
    r"|\]' died with <Signals\.\w{1,12}: (\d{1,2})>\.$",
    re.MULTILINE,
)
_SIGNAL_GROUP = 4


class RankStatus:
    def __init__(self, launcher: Launcher) -> None:
        self._has_a_launcher = launcher not in (Launcher.PYTHON, Launcher.OPAQUE)
        self._reported: int | None = None

    def observe(self, output: str) -> None:
        for match in _REPORTED.finditer(output) if self._has_a_launcher else ():
            code = int(match[match.lastindex or 0])
            self._reported = SIGNAL_BASE + abs(code) if code < 0 or match.lastindex == _SIGNAL_GROUP else code

    def instead_of(self, launchers_status: int) -> int:
        """Ask once all output has been observed: the last report counts, as ranks may have been restarted."""
        was_killed_itself = _signal_in(launchers_status) is not None
        return launchers_status if was_killed_itself else self._reported or launchers_status


def exit_line(role: str, status: int) -> str:
    """The line that ends a failed command's log, as a process that is killed says nothing itself."""
    number = _signal_in(status)
    cause = f", that of Signal {number.value} ({number.name})" if number else ""  # as torchrun puts it
    return f"grpo-launch: the {role} ended with status {status}{cause}\n"


def _signal_in(status: int) -> signal.Signals | None:
    return next((number for number in signal.Signals if number == status - SIGNAL_BASE), None)
