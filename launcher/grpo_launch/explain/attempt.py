"""An attempt of our own, whose record says how it ended where its log may not."""

import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from grpo_launch.checks.host import HOST_MEMORY
from grpo_launch.errors import SIGNAL_BASE
from grpo_launch.explain.rules import (
    COLLECTIVE_TIMEOUT,
    KILLED,
    NCCL_FAILURE,
    NO_FAILURE_SHOWN,
    TRAINER_FAILED,
    UNKNOWN_FAILURE,
)
from grpo_launch.findings import Finding, Place
from grpo_launch.learning.rules import RULES as LEARNING_RULES
from grpo_launch.run.record import RECORD_NAME, Ending, Record

_STOPPED_ON_REQUEST = (Ending.SIGNALLED, Ending.TIME_LIMIT)
_ENDED_BY_THE_LAUNCHER = (
    *_STOPPED_ON_REQUEST,
    Ending.HUNG,
    Ending.REFUSED,
    Ending.OTHER_MACHINE_ENDED,
    Ending.NO_LEARNING,
    Ending.DIVERGED,
)
# What ranks print as they are killed. A SIGKILL reads as host-memory.
_EFFECTS_OF_BEING_ENDED = {
    rule.code for rule in (COLLECTIVE_TIMEOUT, HOST_MEMORY, KILLED, NCCL_FAILURE, TRAINER_FAILED, UNKNOWN_FAILURE)
}


def without_judging_the_steps(of_the_log: Sequence[Finding], record: Record) -> list[Finding]:
    """Where the launcher has done so, which saw every step and the settings."""
    return [each for each in of_the_log if each.blocks or not (record.training and each.rule in LEARNING_RULES)]


def with_the_record(of_the_log: Sequence[Finding], record: Record, folder: Path) -> list[Finding]:
    place = Place(str(folder / RECORD_NAME))
    recorded = [each.as_finding(place) for each in record.findings]
    of_the_log = without_judging_the_steps(of_the_log, record)
    if record.ending is Ending.RUNNING:
        known = {each.code for each in of_the_log}
        going = [_still_running(place) if each.rule is NO_FAILURE_SHOWN else each for each in of_the_log]
        return [*(each for each in recorded if each.code not in known), *going]
    shown = [each for each in of_the_log if each.rule is not NO_FAILURE_SHOWN]
    if record.ending in _STOPPED_ON_REQUEST:
        recorded.insert(0, _stopped(record, place))
    if record.ending in _ENDED_BY_THE_LAUNCHER:
        first, then = recorded, [each for each in shown if each.code not in _EFFECTS_OF_BEING_ENDED]
    else:
        first, then = shown, recorded
    codes = {each.code for each in first}
    findings = [*first, *(each for each in then if each.code not in codes)]
    if record.ending not in (Ending.FINISHED, Ending.NO_LEARNING) and not any(each.blocks for each in findings):
        message = f"the run ended ({record.ending.value}) with status {record.exit_status}{_at_step(record)}"
        findings.append(UNKNOWN_FAILURE.found(f"{message}, and its log does not show why", place=place))
    return sorted(findings, key=lambda finding: not finding.blocks)


def _stopped(record: Record, place: Place) -> Finding:
    why = "before the job's time limit"
    if record.ending is Ending.SIGNALLED:
        why = "by a signal"
        with suppress(ValueError):
            why = f"by {signal.Signals((record.exit_status or 0) - SIGNAL_BASE).name}"
    return KILLED.found(f"the run was stopped {why}{_at_step(record)}", place=place)


def _still_running(place: Place) -> Finding:
    return NO_FAILURE_SHOWN.found(
        "the run has not recorded an end, and its log shows no failure",
        help="It is still going, or the launcher itself was killed, as by SIGKILL or the loss of its machine.",
        place=place,
    )


def _at_step(record: Record) -> str:
    return f" at step {max(rank.step for rank in record.ranks):,}" if record.ranks else ""
