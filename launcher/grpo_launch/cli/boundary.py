"""The one place where exceptions become messages and exit statuses."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

from grpo_launch.cli.arguments import parse_arguments, wants_json
from grpo_launch.errors import SIGNAL_BASE, LaunchError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    _collect_garbage_seldom()
    argv = sys.argv[1:] if argv is None else argv
    try:
        from grpo_launch.cli import subcommands  # most of a plan's time, so Ctrl-C and the collector are seen to first

        try:
            status = subcommands.run(parse_arguments(argv))
        except LaunchError as error:
            status = subcommands.report_error(error, as_json=wants_json(argv))
        sys.stdout.flush()
    except KeyboardInterrupt:
        return SIGNAL_BASE + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python complains again as it exits
        return SIGNAL_BASE + signal.SIGPIPE
    return int(status)


def _collect_garbage_seldom() -> None:
    """A plan's objects are mostly modules and classes, which never die. Searching them took a tenth of its time."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # spares the last search, as Python exits
