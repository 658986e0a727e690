"""A port for a test's own server or rendezvous."""

import socket

from grpo_launch.probe.ports import LOOPBACK


def free_port():
    with socket.socket() as probe:
        probe.bind((LOOPBACK, 0))
        return probe.getsockname()[1]
