"""TCP ports on this machine. Nothing here listens beyond loopback, or connects anywhere."""

import socket
from contextlib import suppress
from pathlib import Path

LOOPBACK = "127.0.0.1"
_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_LISTEN = "0A"


def is_free(port: int) -> bool:
    """Whether a server could listen there. torch's listens on every interface, so a listener on any is in its way."""
    return 0 < port < 2**16 and _can_bind(port) and port not in (listening_ports() or ())


def listening_ports() -> frozenset[int] | None:
    """None where the kernel does not tell."""
    tables = []
    for path in _SOCKET_TABLES:
        with suppress(OSError):
            tables.append(path.read_text().splitlines()[1:])
    rows = (line.split() for table in tables for line in table)
    return frozenset(int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == _LISTEN) if tables else None


def _can_bind(port: int) -> bool:
    with socket.socket() as probe:
        # As servers do: the connections of a run that has just ended linger, and are in nobody's way.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((LOOPBACK, port))
        except OSError:
            return False
        return True
