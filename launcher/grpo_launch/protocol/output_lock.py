"""Keeping two launches out of one output folder, also from different machines. A lock ends with its last holder."""

import fcntl
import os
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

# Trainer's push_to_hub leaves out `_*`, and its search for checkpoints looks only at `checkpoint-*`.
ROOT_NAME = "_launch"
_POLL_SECONDS = 0.1


class LockedError(Exception):
    """Its text names the holder."""


def launch_root(output_dir: Path, *, beside: bool) -> Path:
    """Where our own files go. `beside` is for a script that lists or empties its output folder."""
    return Path(f"{output_dir.resolve()}{ROOT_NAME}") if beside else output_dir.absolute() / ROOT_NAME


def take_lock(root: Path, wait_seconds: float) -> BinaryIO | None:
    """Raises LockedError. None where no lock can be had, as on Lustre without `flock`: that must not prevent a run."""
    deadline = time.monotonic() + wait_seconds
    try:
        root.mkdir(parents=True, exist_ok=True)
        file = (root / ".lock").open("ab", buffering=0)
    except OSError:
        return None
    while True:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if isinstance(error, BlockingIOError) and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
                continue
            file.close()
            if isinstance(error, BlockingIOError):
                raise LockedError(lock_holder(root) or "another launch") from None
            return None
        with suppress(OSError):
            file.truncate(0)
            file.write(f"process {os.getpid()} on {socket.gethostname()}".encode())
        return file


def was_locked(root: Path) -> bool:
    """Whether anyone has ever got this lock, which shows that the file system has locks."""
    with suppress(OSError):
        return (root / ".lock").stat().st_size > 0
    return False


def lock_holder(root: Path) -> str | None:
    """Looking writes nothing, and holds the lock for only a moment."""
    with suppress(OSError), (root / ".lock").open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return file.read(200).decode(errors="replace") or "another launch"
    return None
