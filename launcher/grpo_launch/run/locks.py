"""Keeping launches on one machine off each other's GPUs, ports and servers.

A GPU looks idle, and a port free, until a run has imported its libraries. A lock covers that time. It is a name in
Linux's abstract socket namespace: only one process can hold it, whoever the user is, it needs no file, and the kernel
drops it when its last holder dies.
"""

import errno
import hashlib
import socket
from collections.abc import Iterable
from contextlib import suppress
from typing import BinaryIO

from grpo_launch.errors import InputError
from grpo_launch.facts.machine import Gpu
from grpo_launch.system.ports import is_free

# Other programs know nothing of locks. So these avoid what torch, TRL and vLLM take by default (8000, 12345, 12355,
# 23456, 29500, 51216), and the ports that the kernel gives to outgoing connections (from 32768).
_PORTS = range(24100, 29000)


class Locks:
    def __init__(self) -> None:
        self._held: list[socket.socket | BinaryIO] = []
        self._ports: set[int] = set()  # where locks are not allowed, a launch's own ports must still differ

    def __enter__(self) -> "Locks":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    @property
    def descriptors(self) -> list[int]:
        return [lock.fileno() for lock in self._held]

    def release(self) -> None:
        self._ports.clear()
        while self._held:
            self._held.pop().close()

    def hold(self, lock: BinaryIO) -> None:
        """Keeps a locked file open for as long as the locks last."""
        self._held.append(lock)

    def take_gpus(self, gpus: Iterable[Gpu]) -> Gpu | None:
        """Lock them all, or release everything and return the one that another launch holds."""
        for gpu in sorted(set(gpus), key=lambda gpu: gpu.index):  # in one order, so that one of two rivals wins
            if not self._take(_gpu_name(gpu)):
                self.release()
                return gpu
        return None

    def take_port(self) -> int:
        for port in _PORTS:
            # The lock comes first, since trying a port binds it for a moment.
            if port not in self._ports and self._take(f"port/{port}") and is_free(port):
                self._ports.add(port)
                return port
        raise InputError("no TCP port can be opened on this machine", help="The ranks of a run meet over TCP.")

    def take_server(self, url: str) -> bool:
        """Two trainers on one vLLM server would overwrite each other's weights."""
        address = url.replace("//localhost", "//127.0.0.1")
        return self._take(f"server/{hashlib.sha256(address.encode()).hexdigest()}")  # a name has at most 107 bytes

    def _take(self, name: str) -> bool:
        lock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        try:
            lock.bind(_address(name))
        except OSError as error:
            lock.close()
            return error.errno != errno.EADDRINUSE  # a sandbox that allows no locks must not prevent the run
        self._held.append(lock)
        return True


def locked_by_others(gpus: Iterable[Gpu]) -> frozenset[int]:
    """The indices of the GPUs that are locked. Looking locks nothing."""
    locked = set()
    for gpu in gpus:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as caller, suppress(OSError):
            caller.connect(_address(_gpu_name(gpu)))
            locked.add(gpu.index)
    return frozenset(locked)


def _gpu_name(gpu: Gpu) -> str:
    return f"gpu/{gpu.uuid or gpu.index}"  # two containers may each call a different GPU 0


def _address(name: str) -> str:
    return f"\0grpo-launch/{name}"
