"""An attempt of our own, whose record says how it ended where its log may not."""

import signal
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from grpo_launch.checks.host import HOST_MEMORY
from grpo_launch.errors import SIGNAL_BASE, InputError
from grpo_launch.explain.rules import (
    COLLECTIVE_TIMEOUT,
    KILLED,
    NCCL_FAILURE,
    NO_FAILURE_SHOWN,
    TRAINER_FAILED,
    UNKNOWN_FAILURE,
)
from grpo_launch.findings import Finding, Place, Rule, Severity
from grpo_launch.protocol.output_lock import launch_root
from grpo_launch.run.record import RECORD_NAME, Ending, FindingRecord, Record

_STOPPED_ON_REQUEST = (Ending.SIGNALLED, Ending.TIME_LIMIT)
_ENDED_BY_THE_LAUNCHER = (*_STOPPED_ON_REQUEST, Ending.HUNG, Ending.REFUSED, Ending.OTHER_MACHINE_ENDED)
# What ranks print as they are killed. A SIGKILL reads as host-memory.
_EFFECTS_OF_BEING_ENDED = {
    rule.code for rule in (COLLECTIVE_TIMEOUT, HOST_MEMORY, KILLED, NCCL_FAILURE, TRAINER_FAILED, UNKNOWN_FAILURE)
}


def attempt_in(folder: Path) -> Path:
    """The folder itself, or the latest attempt of a run that has it as its output_dir."""
    if (folder / RECORD_NAME).is_file():
        return folder
    roots = (folder, launch_root(folder, beside=False), launch_root(folder, beside=True))
    records = [record for root in roots for record in root.glob(f"*/{RECORD_NAME}")]
    if not records:
        help = "Name a log, a run's output_dir, or an attempt's folder such as OUTPUT_DIR/_launch/001."
        raise InputError(f"the folder {folder} holds no run of grpo-launch", help=help)
    return max(records, key=lambda record: (len(record.parent.name), record.parent.name)).parent


def with_the_record(of_the_log: Sequence[Finding], record: Record, folder: Path) -> list[Finding]:
    place = Place(str(folder / RECORD_NAME))
    if record.ending is Ending.RUNNING:
        return [_still_running(place) if each.rule is NO_FAILURE_SHOWN else each for each in of_the_log]
    shown = [each for each in of_the_log if each.rule is not NO_FAILURE_SHOWN]
    recorded = [_finding(each, place) for each in record.findings]
    if record.ending in _STOPPED_ON_REQUEST:
        recorded.insert(0, _stopped(record, place))
    if record.ending in _ENDED_BY_THE_LAUNCHER:
        first, then = recorded, [each for each in shown if each.code not in _EFFECTS_OF_BEING_ENDED]
    else:
        first, then = shown, recorded
    codes = {each.code for each in first}
    findings = [*first, *(each for each in then if each.code not in codes)]
    if record.ending is not Ending.FINISHED and not any(each.blocks for each in findings):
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


def _finding(recorded: FindingRecord, place: Place) -> Finding:
    severity = next((each for each in Severity if each.value == recorded.severity), Severity.WARNING)
    return Rule(recorded.code, severity, cause=recorded.message, fix=recorded.help).found(recorded.message, place=place)
