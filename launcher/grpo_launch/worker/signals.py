"""Surviving TERM, USR1 and USR2 until the step is saved: Slurm sends them to every process of a job at once.

Processes that the script starts keep the usual effect, or it could no longer end a reward's sandbox.
"""

import os
import signal
import threading
from contextlib import suppress
from pathlib import Path
from types import FrameType
from typing import Any

from grpo_launch.protocol.environment import ATTEMPT_VARIABLE
from grpo_launch.protocol.stop import SAVE_SIGNALS, SERVER_STOP_SIGNAL, StopFiles

_set_handler = signal.signal
_own_handlers: dict[int, Any] = {}  # what this process would do about each signal without us


def defer_in_rank() -> None:
    if _own_handlers or threading.current_thread() is not threading.main_thread():
        return
    _replace_handlers(_request_stop)
    # Blocked across the fork, since Python forgets a signal that reaches the child before its own handler is back.
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, SAVE_SIGNALS),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, SAVE_SIGNALS),
        after_in_child=_restore_handlers,
    )


def defer_in_launcher() -> None:
    """For accelerate, torchrun and DeepSpeed's launcher."""
    _replace_handlers(_request_stop)
    _intercept_later_handlers()


def defer_in_data_loader() -> None:
    """A worker's rank ends it with TERM too, so the sender decides, as it does in torch's own handler."""
    signal.pthread_sigmask(signal.SIG_BLOCK, SAVE_SIGNALS)

    def listen() -> None:
        while signal.sigwaitinfo(SAVE_SIGNALS).si_pid != os.getppid() and _stop_files().training.exists():
            pass
        os._exit(0)

    threading.Thread(target=listen, name="grpo-launch", daemon=True).start()


def ignore_in_server() -> None:
    """No handler can defer them there: asyncio hears of a signal whichever handler Python calls."""
    _replace_handlers(signal.SIG_IGN)
    _intercept_later_handlers()
    _set_handler(SERVER_STOP_SIGNAL, lambda *_: _deliver(signal.SIGTERM))


def call_own_handler(number: int) -> None:
    if callable(handler := _own_handlers.get(number)):
        handler(number, None)


def _replace_handlers(handler: Any) -> None:
    for number in SAVE_SIGNALS:
        # None is a handler that was installed in C, and could not be put back.
        if (own := signal.getsignal(number)) is not None and (own is not signal.SIG_IGN or handler is own):
            _own_handlers[number] = signal.SIG_DFL if own is signal.SIG_IGN else own
            _set_handler(number, handler)


def _intercept_later_handlers() -> None:
    def set_handler(number: Any, handler: Any) -> Any:
        if number not in _own_handlers:
            return _set_handler(number, handler)
        previous, _own_handlers[number] = _own_handlers[number], handler
        return previous

    signal.signal = set_handler  # type: ignore[assignment]


def _restore_handlers() -> None:
    for number, handler in _own_handlers.items():
        if signal.getsignal(number) is _request_stop:
            _set_handler(number, handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, SAVE_SIGNALS)


def _stop_files() -> StopFiles:
    return StopFiles(Path(os.environ[ATTEMPT_VARIABLE]))


def _request_stop(number: int, _frame: FrameType | None) -> None:
    files = _stop_files()
    with suppress(OSError):
        if files.training.exists():
            files.request(number)
            return
    _deliver(number)


def _deliver(number: int) -> None:
    _set_handler(number, _own_handlers.pop(number, signal.getsignal(number)))
    signal.raise_signal(number)
