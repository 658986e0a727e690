"""Save and stop: how the launcher asks the ranks to end after this step, and how they answer.

It goes through files in the attempt's folder, since accelerate and torchrun answer a signal by ending their ranks.
"""

import json
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

SAVE_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
SERVER_STOP_SIGNAL = signal.SIGRTMIN  # stands for TERM, which our vLLM server ignores
SERVER_VARIABLE = "GRPO_LAUNCH_SERVER"  # set for that server's processes
EXIT_STATUS_VARIABLE = "GRPO_LAUNCH_STOP_STATUS"  # a stopped rank's. Unset: the ranks cannot be asked to stop
NO_SIGNAL = 0


@dataclass(frozen=True)
class Stopped:
    step: int
    checkpoint: str | None  # None: the run saves none
    signal: int  # the one that asked, on any machine


class StopFiles:
    def __init__(self, attempt: Path) -> None:
        # From the start of training until the run is to end at once. While it exists, SAVE_SIGNALS end no process.
        self.training = attempt / ".training"
        self._request = attempt / ".stop-request"
        self._stopped = attempt / ".stopped"

    def begin_training(self, *, saves: bool) -> None:
        self.training.write_text(json.dumps(saves))

    def saves_checkpoints(self) -> bool:
        return _read(self.training) is True

    def request(self, number: int = NO_SIGNAL) -> None:
        self._request.write_text(json.dumps(number))

    def requested(self) -> int | None:
        """The signal behind the request, if there is a request."""
        number = _read(self._request)
        return number if isinstance(number, int) else None

    def withdraw(self) -> bool:
        """Give signals their usual effect again. False if they had it."""
        was_training = self.training.exists()
        for path in (self.training, self._request):
            with suppress(OSError):
                path.unlink()
        return was_training

    def answer(self, stopped: Stopped) -> None:
        self._stopped.write_text(json.dumps(asdict(stopped)))

    def stopped(self) -> Stopped | None:
        fields = _read(self._stopped)
        return Stopped(**fields) if isinstance(fields, dict) else None


def _read(path: Path) -> object:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None
