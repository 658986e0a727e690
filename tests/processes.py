"""The processes that a test has started, known by a variable that only they inherit, wherever they have got to."""

from contextlib import suppress

import psutil


def processes_with(variable, value):
    found = []
    for pid in psutil.pids():  # not process_iter, whose cache is shared between threads and outlives a process
        with suppress(psutil.Error):
            if (process := psutil.Process(pid)).environ().get(variable) == value:
                found.append(process)
    return found


def kill_all(processes):
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
