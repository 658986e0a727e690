"""A port for a test's own server or rendezvous."""

import atexit

from grpo_launch.run.locks import Locks

_LOCKS = Locks()
atexit.register(_LOCKS.release)


def free_port():
    """Locked for as long as the tests run, so that no test or launch beside this one takes it."""
    return _LOCKS.take_port()
