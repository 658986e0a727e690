"""Saying who is stuck, and where, once the watchdog has found a hang."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from grpo_launch.findings import Finding, Kind, Severity
from grpo_launch.run.folders import write_atomically
from grpo_launch.run.tree import Tree
from grpo_launch.secrets import redact
from grpo_launch.worker.beat import STACK_SIGNAL, Beat, of_ranks, stack_path

HANG = Kind(
    "hang",
    Severity.WARNING,
    cause="The run has made no progress for launch.hang_timeout.",
    fix="Look at the saved stacks. If the run is only slow, raise launch.hang_timeout.",
)

_DUMP_SECONDS = 2.0
_COLLECTIVE = re.compile(r"torch/distributed/|deepspeed/comm/|accelerate/utils/operations|nn/parallel/distributed")
_FRAMES_THAT_WAIT = 6  # how near the top of the stack a collective must be


def diagnose(folder: Path, trees: Sequence[Tree], beats: Mapping[int, Beat], seconds: float) -> Finding:
    """Saves every rank's stack in `folder`."""
    stopped = stopped_processes(trees)
    alive = {process.pid for tree in trees for process in tree.processes()}
    # Ranks may have ended or been restarted. In a container of their own, none has an id that we know.
    ranks = of_ranks({pid: beat for pid, beat in beats.items() if pid in alive} or dict(beats))
    notes = [f"{_name(beat)}: {_position(beat)}, at{_innermost(beat)}" for beat in _one_of_each(ranks)]
    path = next(path for number in range(1, 10**6) if not (path := folder / f"stacks-{number}.txt").exists())
    with suppress(OSError):
        write_atomically(path, redact(_stacks(folder, trees, ranks, stopped)))
        notes.append(f"every rank's stack is in {path}")
    return HANG.found(f"no progress for {seconds:,.0f} s: {culprit(ranks, stopped)}", notes=notes)


def culprit(ranks: Sequence[Beat], stopped: Mapping[int, str]) -> str:
    """`stopped` names the processes that a signal or a debugger holds, by id."""
    if held := [beat for beat in ranks if beat.pid in stopped]:
        return f"{_are(held)} stopped by a signal, {_position(held[0])}"
    if stopped:
        return f"{', '.join(stopped.values())} {'is' if len(stopped) == 1 else 'are'} stopped by a signal"
    if not ranks:
        return "the run is stuck in its start, before any rank has imported TRL"
    # The others wait in a collective, or have gone further and wait there.
    suspects = [beat for beat in ranks if not _waits_for_others(beat)] or ranks
    least = min(beat.phases_entered for beat in suspects)
    behind = [beat for beat in suspects if beat.phases_entered == least]
    if len(behind) == len(ranks) > 1:
        return f"every rank on this machine is stuck {_position(behind[0])}"
    return f"{_are(behind)} stuck {_position(behind[0])}"


def _waits_for_others(beat: Beat) -> bool:
    return any(_COLLECTIVE.search(line) for line in beat.stack.splitlines()[:_FRAMES_THAT_WAIT])


def _one_of_each(ranks: Sequence[Beat]) -> list[Beat]:
    return list({(beat.phase, _innermost(beat)): beat for beat in reversed(ranks)}.values())[::-1]


def _name(beat: Beat) -> str:
    return f"rank {beat.rank or 0}"


def _are(ranks: Sequence[Beat]) -> str:
    return f"{', '.join(map(_name, ranks))} {'is' if len(ranks) == 1 else 'are'}"


def _position(beat: Beat) -> str:
    return f"in phase {beat.phase}, after {beat.step:,} optimizer step{'' if beat.step == 1 else 's'}"


def _innermost(beat: Beat) -> str:
    return beat.stack.partition("\n")[0].removeprefix("  File") or " an unknown place"


def stopped_processes(trees: Sequence[Tree]) -> dict[int, str]:
    import psutil

    stopped = {}
    for process in (process for tree in trees for process in tree.processes()):
        with suppress(psutil.Error):
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                rank = process.environ().get("RANK")
                stopped[process.pid] = f"{f'rank {rank}' if rank else process.name()} (process {process.pid})"
    return stopped


def _stacks(folder: Path, trees: Sequence[Tree], ranks: Sequence[Beat], stopped: Mapping[int, str]) -> str:
    asked = [beat.pid for beat in ranks if beat.pid not in stopped]
    for pid in asked:
        with suppress(OSError):
            stack_path(folder, pid).write_bytes(b"")
    for tree in trees:
        tree.signal_members(asked, STACK_SIGNAL)

    deadline = time.monotonic() + _DUMP_SECONDS
    dumps: dict[int, str] = {}
    while time.monotonic() < deadline:
        time.sleep(0.1)
        before, dumps = dumps, {pid: _read(stack_path(folder, pid)) for pid in asked}
        if dumps == before and all(dumps.values()):
            break
    sections = (
        f"{_name(beat)} (process {beat.pid}), {_position(beat)}\n"
        + (dumps.get(beat.pid) or f"It cannot answer. Its main thread was last seen here:\n{beat.stack}\n")
        for beat in ranks
    )
    return "\n".join(sections) or "No rank has imported TRL, so none can tell its stack.\n"


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
