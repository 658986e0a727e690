"""Saying who is stuck, and where, once the watchdog has found a hang."""

import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil

from grpo_launch.disk import write_atomically
from grpo_launch.findings import Finding, Rule, Severity
from grpo_launch.protocol.heartbeat import Heartbeat, of_ranks
from grpo_launch.protocol.stacks import ANSWER_NAME, STACK_SIGNAL
from grpo_launch.run.supervise.tree import Tree
from grpo_launch.secrets import redact
from grpo_launch.units import plural

HANG = Rule(
    "hang",
    Severity.WARNING,
    cause="The run has made no progress for launch.hang_timeout.",
    fix="Look at the saved stacks. If the run is only slow, raise launch.hang_timeout.",
)

_DUMP_SECONDS = 2.0  # for each rank that does not answer
_LAUNCHER = re.compile(r"(?:/|-m )(?:accelerate|torchrun|torch\.distributed|deepspeed)(?:\.\w+)*(?: |$)|reaper\.py")
_COLLECTIVE = re.compile(r"torch/distributed/|deepspeed/comm/|accelerate/utils/operations|nn/parallel/distributed")
_OUTERMOST_FRAME = re.compile(r"(?: in <module>| in _run_module_as_main|  \.\.\.)\n\Z")  # a deep stack is cut
_FRAMES_THAT_WAIT = 6  # how near the top of the stack a collective must be


def diagnose(folder: Path, trees: Sequence[Tree], heartbeats: Mapping[int, Heartbeat], seconds: float) -> Finding:
    """Saves every rank's stack in `folder`."""
    stopped = stopped_processes(trees)
    alive = {process.pid for tree in trees for process in tree.processes()}
    # Ranks may have ended or been restarted. In a container of their own, none has an id that we know.
    ranks = of_ranks({pid: heartbeat for pid, heartbeat in heartbeats.items() if pid in alive} or dict(heartbeats))
    ranks = sorted([*ranks, *_unreported(trees[-1], ranks)], key=lambda heartbeat: heartbeat.rank or 0)
    dumps = {
        heartbeat.pid: _ask(folder, trees[-1], heartbeat.pid)
        for heartbeat in ranks
        if heartbeat.pid in alive - set(stopped)
    }
    ranks = [
        replace(heartbeat, stack=heartbeat.stack or _main_thread(dumps.get(heartbeat.pid, ""))) for heartbeat in ranks
    ]
    notes = [
        f"{_name(heartbeat)}: {_position(heartbeat)}, at{_innermost(heartbeat)}" for heartbeat in _one_of_each(ranks)
    ]
    path = next(path for number in range(1, 10**6) if not (path := folder / f"stacks-{number}.txt").exists())
    with suppress(OSError):
        write_atomically(path, redact(_stacks(ranks, dumps)))
        notes.append(f"every rank's stack is in {path}")
    return HANG.found(f"no progress for {seconds:,.0f} s: {culprit(ranks, stopped)}", notes=notes)


def culprit(ranks: Sequence[Heartbeat], stopped: Mapping[int, str]) -> str:
    """`stopped` names the processes that a signal or a debugger holds, by id."""
    if held := [heartbeat for heartbeat in ranks if heartbeat.pid in stopped]:
        return f"{_are(held)} stopped by a signal, {_position(held[0])}"
    if stopped:
        return f"{', '.join(stopped.values())} {'is' if len(stopped) == 1 else 'are'} stopped by a signal"
    if not ranks:
        return "the run is stuck, and none of its processes is a rank"
    # The others wait in a collective, or have gone further and wait there.
    suspects = [heartbeat for heartbeat in ranks if not _waits_for_others(heartbeat)] or ranks
    least = min(heartbeat.phases_entered for heartbeat in suspects)
    behind = [heartbeat for heartbeat in suspects if heartbeat.phases_entered == least]
    if len(behind) == len(ranks) > 1:
        return f"every rank on this machine is stuck {_position(behind[0])}"
    return f"{_are(behind)} stuck {_position(behind[0])}"


def _waits_for_others(heartbeat: Heartbeat) -> bool:
    return any(_COLLECTIVE.search(line) for line in heartbeat.stack.splitlines()[:_FRAMES_THAT_WAIT])


def _one_of_each(ranks: Sequence[Heartbeat]) -> list[Heartbeat]:
    return list(
        {
            (heartbeat.phase, heartbeat.waits_in, _innermost(heartbeat)): heartbeat for heartbeat in reversed(ranks)
        }.values()
    )[::-1]


def _name(heartbeat: Heartbeat) -> str:
    return f"rank {heartbeat.rank or 0}"


def _are(ranks: Sequence[Heartbeat]) -> str:
    return f"{', '.join(map(_name, ranks))} {'is' if len(ranks) == 1 else 'are'}"


def _position(heartbeat: Heartbeat) -> str:
    call = f"in {heartbeat.waits_in}, " if heartbeat.waits_in else ""
    return f"{call}in phase {heartbeat.phase}, after {plural(heartbeat.step, 'optimizer step')}"


def _innermost(heartbeat: Heartbeat) -> str:
    return heartbeat.stack.partition("\n")[0].removeprefix("  File") or " an unknown place"


def stopped_processes(trees: Sequence[Tree]) -> dict[int, str]:
    stopped = {}
    for process in (process for tree in trees for process in tree.processes()):
        with suppress(psutil.Error):
            if process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                rank = process.environ().get("RANK")
                stopped[process.pid] = f"{f'rank {rank}' if rank else process.name()} (process {process.pid})"
    return stopped


def _unreported(tree: Tree, reported: Sequence[Heartbeat]) -> list[Heartbeat]:
    """The ranks that have not imported TRL: the topmost Python process of each number, or else the lone script."""
    pids: dict[int | None, int] = {}
    for process in tree.processes():  # a parent comes before its children
        with suppress(psutil.Error):
            command = " ".join(process.cmdline()[:4])
            if "python" in process.exe() and (
                (rank := process.environ().get("RANK", "")) or not _LAUNCHER.search(command)
            ):
                pids.setdefault(int(rank) if rank.isdecimal() else None, process.pid)
    if reported or len(pids) > 1:
        pids.pop(None, None)
    known = {heartbeat.rank for heartbeat in reported}
    return [Heartbeat(pid, rank) for rank, pid in pids.items() if rank not in known]


def _ask(folder: Path, tree: Tree, pid: int) -> str:
    """Every thread's stack, or nothing if the process does not answer."""
    answer, dump = folder / ANSWER_NAME, ""
    with suppress(OSError):
        answer.write_bytes(b"")
        tree.signal_members([pid], STACK_SIGNAL)
        deadline = time.monotonic() + _DUMP_SECONDS
        while time.monotonic() < deadline:
            time.sleep(0.05)
            before, dump = dump, answer.read_text(errors="replace")
            if dump == before and _OUTERMOST_FRAME.search(dump):  # a process may be held up halfway
                break
    return dump


def _main_thread(dump: str) -> str:
    return dump.rpartition("(most recent call first):\n")[2].rstrip()  # faulthandler lists the oldest thread last


def _stacks(ranks: Sequence[Heartbeat], dumps: Mapping[int, str]) -> str:
    sections = (
        f"{_name(heartbeat)} (process {heartbeat.pid}), {_position(heartbeat)}\n"
        + (dumps.get(heartbeat.pid) or f"It cannot answer. Its main thread was last seen here:\n{heartbeat.stack}\n")
        for heartbeat in ranks
    )
    return "\n".join(sections) or "None of the run's processes is a rank, so none can tell its stack.\n"
