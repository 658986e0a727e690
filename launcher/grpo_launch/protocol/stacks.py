"""Answering the watchdog's call for a stack, from a process's first moment on: it may hang before it imports TRL."""

import faulthandler
import os
import signal
from contextlib import suppress

# Ignored by default, so it cannot kill a process that has no handler yet, or none any more.
STACK_SIGNAL = signal.SIGURG
ANSWER_VARIABLE = "GRPO_LAUNCH_STACK_FILE"
ANSWER_NAME = ".stack"  # in the attempt's folder. One file serves all, as they are asked one at a time


def install() -> None:
    # faulthandler writes from the signal handler itself, so it works while the GIL is held or a thread is in C.
    if path := os.environ.get(ANSWER_VARIABLE):
        with suppress(OSError):  # a reward's sandbox may not write there
            answer = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            faulthandler.register(STACK_SIGNAL, answer, all_threads=True)
