"""Ending ranks that outlast their own launcher's request to stop.

When one rank crashes, torchrun sends the others TERM and then waits 30 s. A rank that ignores it, or is stuck in a
collective with the dead one, would hold its GPU all that time.
"""

import re
import signal
import time

from grpo_launch.protocol.stop import StopFiles
from grpo_launch.run.supervise.tree import Tree

_TIMEOUT_SECONDS = 4.0  # short, since without the dead rank the others cannot save anything

# torch.distributed.elastic.multiprocessing.api, and deepspeed.launcher.launch
_TOLD_TO_STOP = re.compile(r"Sending process (\d{1,9}) closing signal|Killing subprocess (\d{1,9})")


class Stragglers:
    def __init__(self) -> None:
        self.asked_at: float | None = None  # when a rank was last told to stop
        self._deadlines: dict[int, float] = {}

    def observe(self, output: str) -> None:
        for match in _TOLD_TO_STOP.finditer(output):
            self.asked_at = time.monotonic()
            self._deadlines.setdefault(int(match[1] or match[2]), self.asked_at + _TIMEOUT_SECONDS)

    def end_overdue(self, tree: Tree, stop_files: StopFiles) -> None:
        if self._deadlines and stop_files.withdraw():  # they took that TERM for a request to save
            tree.signal_members(list(self._deadlines), signal.SIGTERM)
        overdue = [pid for pid, deadline in self._deadlines.copy().items() if deadline < time.monotonic()]
        if overdue:
            tree.signal_members(overdue, signal.SIGKILL)
        for pid in overdue:
            del self._deadlines[pid]
