"""A port for a test's own server or rendezvous."""

import atexit

from grpo_launch.run.locks import Locks

_CLAIMS = Locks()
atexit.register(_CLAIMS.release)


def free_port():
    """Claimed for as long as the tests run, so that no test or launch beside this one takes it."""
    return _CLAIMS.take_port()
