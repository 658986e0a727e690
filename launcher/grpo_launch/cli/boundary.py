"""The one place where exceptions become messages and exit statuses."""

import atexit
import gc
import os
import signal
import sys
from collections.abc import Sequence

from grpo_launch.cli import subcommands
from grpo_launch.cli.arguments import parse_arguments, wants_json
from grpo_launch.errors import SIGNAL_BASE, ExitStatus, LaunchError

_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main(argv: Sequence[str] | None = None) -> int:
    _collect_garbage_seldom()
    argv = sys.argv[1:] if argv is None else argv
    try:
        try:
            status = subcommands.run(parse_arguments(argv))
        except LaunchError as error:
            status = _report(error, as_json=wants_json(argv))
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


def _report(error: LaunchError, *, as_json: bool) -> int:
    from grpo_launch.planner.plan import Verdict
    from grpo_launch.report.json import dumps, failure_json
    from grpo_launch.report.terminal import print_findings

    print_findings([error.finding], sys.stderr)
    if as_json:
        verdict = Verdict.REFUSED if error.exit_status is ExitStatus.REFUSED else Verdict.INVALID
        print(dumps(failure_json(verdict, error.finding)))
    return error.exit_status
